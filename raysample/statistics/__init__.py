"""Accumulators, jackknife estimates and solvers that every method shares."""
