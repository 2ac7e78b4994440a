"""Models of discrete spins."""
