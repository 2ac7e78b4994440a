"""Entropic (multicanonical) sampling."""
