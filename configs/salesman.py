"""A round trip through ten cities: s[k] is the city at the k-th stop, and the energy is the length."""

import numpy as np

from raysample.maths import lookup

CITIES = np.array([(63, 90), (78, 23), (30, 87), (1, 82), (80, 47), (30, 28), (25, 45), (50, 55), (99, 79), (62, 60)])
DISTANCES = np.linalg.norm(CITIES[:, None] - CITIES, axis=-1)


def road(first, second):
    return lookup(DISTANCES, first, second)


def start(random, sites):
    return np.append(0, 1 + random.permutation(sites - 1))


def energy(s):
    return sum(road(s[k - 1], s[k]) for k in range(len(s)))


def move(s, pick):
    """Reverse the stops from i to j, which replaces two roads (2-opt). The trip always starts from city 0."""
    ends = 1 + pick(len(s) - 1), 1 + pick(len(s) - 1)
    i, j = np.minimum(*ends), np.maximum(*ends)
    before, after = s[i - 1], s[j + 1 - len(s)]
    change = road(before, s[j]) + road(s[i], after) - road(before, s[i]) - road(s[j], after)
    return [(k, s[np.where((i <= k) & (k <= j), i + j - k, k)]) for k in range(1, len(s))], change
