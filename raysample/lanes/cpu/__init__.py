"""The CPU backend: vector instructions, compiled by numba."""
