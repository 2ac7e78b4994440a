"""The surface that best fits measured differences between bins: a weighted Poisson problem on a graph."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.sparse import csgraph
from scipy.sparse.linalg import LinearOperator, cg

from raysample.arrays import Array

_MAX_DIRECT_COST = 2e8  # unknowns x bandwidth², above which conjugate gradients beat a banded Cholesky factorisation
_MAX_BLOCK_COUNT = 3000
_TOLERANCE, _ROUGH_ITERATIONS = 1e-4, 12
Solver = Callable[[Array], Array]  # maps the source term of each (replicate, bin) to its surface value


class Edges(NamedTuple):
    lower: Array
    upper: Array
    weight: Array
    delta: Array  # (replicate, edge): the surface at `upper` minus that at `lower`


def fit_surface(edge_sets: Iterable[Edges], prior: Array, shape: Sequence[int], rough: bool = False) -> Array:
    """Fit a (replicate, bin) surface on a grid of the given `shape`.

    `prior` gives the values of bins without edges, and the offset of each connected component. With `rough`, a large
    grid gets only a few iterations, which improve on `prior` but need not converge.
    """
    size, sources, couplings = prior.shape[1], np.zeros(prior.shape), []
    for lower, upper, weight, delta in edge_sets:
        if not (has_weight := weight > 0).all():
            lower, upper, weight, delta = lower[has_weight], upper[has_weight], weight[has_weight], delta[:, has_weight]
        for source, prior_values, deltas in zip(sources, prior, delta, strict=True):
            weighted_residuals = weight * (deltas - prior_values[upper] + prior_values[lower])
            source += np.bincount(upper, weighted_residuals, size) - np.bincount(lower, weighted_residuals, size)
        couplings.append((lower, upper, weight))
    lower, upper, weight = map(np.concatenate, zip(*couplings, strict=True))
    if not len(weight):
        return prior
    if len(shape) == 1 or size * (size / max(shape)) ** 2 <= _MAX_DIRECT_COST:
        return np.asarray(prior + _create_direct_solver(lower, upper, weight, size)(sources))
    return np.asarray(prior + _create_iterative_solver(lower, upper, weight, shape, rough)(sources))


def _create_direct_solver(lower: Array, upper: Array, weight: Array, size: int) -> Solver:
    ends, end_weights = np.concatenate([lower, upper]), np.tile(weight, 2)
    couplings = sparse.csr_array((end_weights, (ends, np.roll(ends, len(weight)))), shape=(size, size))
    diagonal = np.bincount(ends, end_weights, size)
    # Tie each component's highest-weight bin to the prior, which makes the matrix definite and changes no difference.
    _, component = csgraph.connected_components(couplings, connection="strong")
    weight_order = np.argsort(-diagonal, kind="stable")
    diagonal[weight_order[np.unique(component[weight_order], return_index=True)[1]]] *= 2

    order = csgraph.reverse_cuthill_mckee(couplings, symmetric_mode=True)
    rank = np.argsort(order)
    first, second = rank[ends].reshape(2, -1)
    distance = abs(first - second)
    band = np.zeros((distance.max(initial=0) + 1, size), order="F")
    np.subtract.at(band.T.reshape(-1), np.minimum(first, second) * len(band) + distance, weight)
    # The factor 1 + 1e-14 keeps the matrix definite when the weights span many orders of magnitude.
    band[0, rank] = np.where(diagonal > 0, diagonal * (1 + 1e-14), 1.0)
    factor = cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False), True
    return lambda sources: cho_solve_banded(factor, sources[..., order].T, check_finite=False)[rank].T


def _create_iterative_solver(lower: Array, upper: Array, weight: Array, shape: Sequence[int], rough: bool) -> Solver:
    """Conjugate gradients converge fast at short wavelengths. A direct solve on blocks of bins handles long ones."""
    size = math.prod(shape)
    width = next(width for width in range(2, size) if math.prod(-(-n // width) for n in shape) <= _MAX_BLOCK_COUNT)
    coarse_shape = [-(-n // width) for n in shape]
    block = np.ravel_multi_index(np.ix_(*(np.arange(n) // width for n in shape)), coarse_shape).ravel()
    is_crossing = block[lower] != block[upper]
    solve_coarse = _create_direct_solver(
        block[lower[is_crossing]], block[upper[is_crossing]], weight[is_crossing], math.prod(coarse_shape)
    )

    # Scaled to a unit diagonal, so that rarely visited bins count in the tolerance. A grid's matrix has few diagonals.
    root = np.sqrt(np.bincount(lower, weight, size) + np.bincount(upper, weight, size))
    scale = np.divide(1.0, root, out=np.zeros(size), where=root > 0)
    distance = abs(upper - lower)
    offsets = np.flatnonzero(np.bincount(distance))
    indices = np.searchsorted(offsets, distance) * size + np.minimum(lower, upper)
    bands = np.bincount(indices, -weight * scale[lower] * scale[upper], len(offsets) * size).reshape(-1, size)
    matrix = sparse.diags_array([np.ones(size), *bands, *bands], offsets=[0, *offsets, *-offsets], shape=(size, size))

    def apply_preconditioner(residual: Array) -> Array:
        return np.asarray(residual + root * solve_coarse(np.bincount(block, root * residual))[block])

    preconditioner, max_iterations = (
        LinearOperator((size, size), apply_preconditioner, dtype=float),
        _ROUGH_ITERATIONS if rough else None,
    )
    return lambda sources: (
        scale
        * np.stack(
            [
                cg(matrix, scale * source, rtol=_TOLERANCE, maxiter=max_iterations, M=preconditioner)[0]
                for source in sources
            ]
        )
    )
