"""The bias server and its state."""
