"""Functions of one CV, as cubic B-splines on a mesh of equal intervals. Positions count intervals from the low end."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csr_array

from raysample.arrays import Array

ORDER = 4  # the number of nonzero B-splines in an interval
# Row p: the coefficient of fraction**p in each of those four B-splines.
_BASIS_MATRIX = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


def convert_to_polynomials(coefficients: Array) -> Array:
    """Convert `coefficients` from (..., coefficient) to (..., interval, power of the fraction of the interval)."""
    return np.asarray(np.lib.stride_tricks.sliding_window_view(coefficients, ORDER, -1) @ _BASIS_MATRIX.T)


def create_design_matrix(positions: Array, interval_count: int, derivative: int = 0) -> csr_array:
    """Return the matrix from coefficients to values or a `derivative`. Functions are constant outside the mesh."""
    clipped = np.clip(positions, 0, interval_count)
    interval = np.minimum(clipped.astype(np.int32), interval_count - 1)
    x = clipped - interval.astype(clipped.dtype)
    powers = np.stack([np.ones_like(x), x, x * x, x * x * x][: ORDER - derivative], 1)
    weights = powers @ np.polynomial.polynomial.polyder(_BASIS_MATRIX, derivative).astype(x.dtype)
    if derivative:
        weights[clipped != positions] = 0
    columns = interval[:, None] + np.arange(ORDER, dtype=np.int32)
    row_offsets = np.arange(0, weights.size + 1, ORDER, dtype=np.int32)
    return csr_array((weights.ravel(), columns.ravel(), row_offsets), (len(x), interval_count + ORDER - 1))


@cache
def compute_interval_products(interval_count: int, derivative: int = 0) -> Array:
    """Return (interval, coefficient, coefficient): the mean product of two B-splines' `derivative` by interval."""
    nodes, weights = np.polynomial.legendre.leggauss(ORDER)
    values = create_design_matrix(
        (np.arange(interval_count)[:, None] + (nodes + 1) / 2).ravel(), interval_count, derivative
    ).toarray()
    by_interval = values.reshape(interval_count, ORDER, -1)
    return np.asarray(np.einsum("q,iqa,iqb->iab", weights / 2, by_interval, by_interval))


def compute_inner_products(first: Array, second: Array) -> Array:
    """Return the mean over the mesh of the product of each row of `first` with each row of `second`."""
    return np.asarray(first @ compute_interval_products(first.shape[-1] - ORDER + 1).mean(0) @ second.T)


class Modes(NamedTuple):
    """Orthonormal functions with mean zero, the smoothest first: close to sines and cosines."""

    coefficients: Array  # (mode, coefficient)
    stiffness: Array  # the mean squared slope of each mode
    value_products: Array  # `compute_interval_products` in the basis of the modes
    slope_products: Array

    def compute_amplitudes(self, splines: Array) -> Array:
        return compute_inner_products(splines, self.coefficients)


@cache
def compute_modes(interval_count: int, is_periodic: bool) -> Modes:
    expansion = np.eye(interval_count + ORDER - 1)
    if is_periodic:
        expansion = np.eye(interval_count)[:, np.arange(len(expansion)) % interval_count]
    values, slopes = compute_interval_products(interval_count), compute_interval_products(interval_count, 1)
    stiffness, vectors = eigh(expansion @ slopes.mean(0) @ expansion.T, expansion @ values.mean(0) @ expansion.T)
    basis = vectors[:, 1:].T @ expansion
    return Modes(basis, stiffness[1:], basis @ values @ basis.T, basis @ slopes @ basis.T)
