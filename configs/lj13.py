"""A Lennard-Jones cluster in reduced units, held in a sphere."""

from itertools import combinations

import numpy as np

from raysample.maths import maximum


def energy(x, radius):
    total = 0.0
    for first, second in combinations(x, 2):
        attraction = np.sum((first - second) ** 2) ** -3
        total += 4 * attraction * (attraction - 1)
    for atom in x:
        total += 10 * maximum(np.sum(atom**2) - radius**2, 0.0) ** 2
    return total


def gyration(x):
    return np.sqrt(np.mean(np.sum((x - np.mean(x, axis=0)) ** 2, axis=1)))
