"""Walkers, the bias server and the supervisor: plain classes, hosted on Ray or on threads."""
