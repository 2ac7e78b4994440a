"""Shared helpers of the random problem generators."""

from typing import NamedTuple

import numpy as np


class GeneratedProblem(NamedTuple):
    description: str
    config: dict
    log_weight: np.ndarray  # exact, on the grid of the CVs: ln of each bin's probability or states, -inf for none
    files: dict[str, str] = {}


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_scale(rng):
    """Draw an energy or length unit, which is 1 in half of all draws."""
    return draw_log_uniform(rng, 1e-6, 1e6) if rng.random() < 0.5 else 1.0


def draw_offset(rng):
    """Draw a constant or an origin in units of the scale, which is 0 in most draws."""
    return choose_item(rng, [-1, 1]) * draw_log_uniform(rng, 1, 1e6) if rng.random() < 0.3 else 0.0


def compute_quadrature(breakpoints, order=6):
    """Return Gauss nodes and weights on each interval between the breakpoints."""
    breakpoints = np.unique(breakpoints)
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half_widths = np.diff(breakpoints)[:, None] / 2
    return (breakpoints[:-1, None] + half_widths * (nodes + 1)).ravel(), (half_widths * weights).ravel()


def compute_logarithm(weights):
    return np.log(weights, out=np.full(np.shape(weights), -np.inf), where=weights > 0)
