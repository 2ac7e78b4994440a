"""Simulated annealing, as described in docs/anneal.md."""
