"""Monitoring of a run: Prometheus metrics, a live page, a terminal view and an HTML report."""
