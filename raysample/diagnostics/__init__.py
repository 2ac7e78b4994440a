"""Evidence that the walkers have mixed."""
