"""A ring of monomers with double-well bonds, among repulsive particles in a periodic square."""

from itertools import combinations

import numpy as np

from raysample.maths import minimum

SIDE = 7.0  # the period of the coordinates in polymer.toml
CONTACT = 2 ** (1 / 6)
STRETCH = 1.0


def squared_distance(first, second):
    gap = first - second
    return np.sum((gap - SIDE * np.rint(gap / SIDE)) ** 2)


def repulsion(first, second):
    """Weeks, Chandler and Andersen's: Lennard-Jones, cut off at its minimum."""
    return (2 * minimum(squared_distance(first, second), CONTACT**2) ** -3 - 1) ** 2


def bond(ring, index):
    return np.sqrt(squared_distance(ring[index], ring[(index + 1) % len(ring)]))


def energy(ring, solvent, barrier):
    total = 0.0
    for index in range(len(ring)):
        total += barrier * (1 - ((bond(ring, index) - CONTACT) / (STRETCH / 2) - 1) ** 2) ** 2
    particles = [*ring, *solvent]
    for i, j in combinations(range(len(particles)), 2):
        bonded = j < len(ring) and j - i in (1, len(ring) - 1)
        if not bonded:
            total += repulsion(particles[i], particles[j])
    return total


def first_bond(ring):
    return bond(ring, 0)


def second_bond(ring):
    return bond(ring, 1)


def gyration(ring):
    return np.sqrt(sum(squared_distance(first, second) for first, second in combinations(ring, 2))) / len(ring)
