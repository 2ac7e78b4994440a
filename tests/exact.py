"""Exact reference values, and assertions that compare results with them."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp

DATA_DIRECTORY = Path(__file__).parent / "data"


def load_reference(name):
    return pd.read_csv(DATA_DIRECTORY / f"{name}.csv")


def compute_residuals(actual, errors, expected, window=np.inf):
    """Return the zero-mean residuals and their errors, for the bins within `window` of the minimum of `expected`."""
    actual, errors, expected = (np.asarray(array, float).ravel() for array in (actual, errors, expected))
    in_window = np.isfinite(expected) & (expected <= np.nanmin(expected) + window)
    residuals = (actual - expected)[in_window]
    return residuals - residuals.mean(), errors[in_window]


def assert_within_errors(actual, errors, expected, max_error, window=np.inf):
    """Assert an RMS residual within four RMS errors. `max_error` bounds the latter, so large errors cannot pass."""
    residuals, errors = compute_residuals(actual, errors, expected, window)
    rms_error = np.sqrt(np.mean(errors**2))
    assert rms_error <= max_error
    assert np.sqrt(np.mean(residuals**2)) <= 4 * rms_error


def assert_free_energy(surface, expected, max_error, window=10.0):
    kT = surface.attrs["temperature"]
    assert_within_errors(surface.free_energy, surface.error, expected, max_error * kT, window * kT)


def integrate_bins(function, ranges, bin_counts, order=8):
    """Integrate `function` over each bin of a grid by Gauss-Legendre quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    points = [
        low + (np.arange(n)[:, None] + (nodes + 1) / 2).ravel() * (high - low) / n
        for (low, high), n in zip(ranges, bin_counts, strict=True)
    ]
    values = function(*np.meshgrid(*points, indexing="ij")).reshape([size for n in bin_counts for size in (n, order)])
    for axis in range(len(bin_counts)):
        values = np.tensordot(values, weights, (axis + 1, 0))
    return values


def compute_bin_free_energies(energy, ranges, bin_counts, kT=1.0):
    return -kT * np.log(integrate_bins(lambda *x: np.exp(-energy(*x) / kT), ranges, bin_counts))


def enumerate_states(site_count, state_count):
    return np.array(list(itertools.product(range(state_count), repeat=site_count)), np.int8)


def create_square_bonds(*shape):
    index = np.arange(np.prod(shape)).reshape(shape)
    return [
        (int(a), int(b))
        for axis in range(len(shape))
        for a, b in zip(index.flat, np.roll(index, 1, axis).flat, strict=True)
    ]


def compute_log_counts(values, centres):
    """Return the log histogram of `values` on the equally spaced `centres`, with NaN for empty bins."""
    indices = np.rint((values - centres[0]) / (centres[1] - centres[0])).astype(int)
    counts = np.bincount(indices[(indices >= 0) & (indices < len(centres))], minlength=len(centres))
    return np.log(np.where(counts > 0, counts, np.nan))


def compute_canonical_mean(energies, temperature, values):
    return float(np.exp(-energies / temperature - logsumexp(-energies / temperature)) @ values)
