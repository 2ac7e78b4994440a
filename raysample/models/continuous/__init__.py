"""Models whose energy is a formula of continuous coordinates."""
