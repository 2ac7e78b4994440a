"""Converts a stored estimate to the exported result tables."""
