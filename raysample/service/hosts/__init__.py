"""Actors on Ray or on threads, behind one interface."""
