"""Expressions, collective variables and grids. Only this package implements binning and periodicity."""
