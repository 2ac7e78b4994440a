"""The greedy step: new terms, seeded from the correlations of the residual forces with products of smooth modes.

Fits from random initial terms stall, because noise dominates their first iterations. Instead, one matrix product tests
a set of CVs against every additional CV, and the largest rank-one component of each test becomes a seed.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.methods.tensor.least_squares import Fit
from raysample.methods.tensor.terms import Term, group_by_cvs

_MODES_BY_ORDER = {2: 12, 3: 4, 4: 4}  # modes per CV in a seed
_PARENTS_BY_ORDER = {3: 24, 4: 3}  # the number of CV sets that one search extends
_MAX_SEEDS_PER_SET = 4
# Relative to the best gain. With correlated samples, weaker seeds are often artefacts of the best seed.
_MIN_GAIN_FRACTION = 0.3
_GAIN_FACTOR_PER_CV = 0.25  # penalizes the gain per CV, because spurious correlations increase with the order
_NOISE_THRESHOLD_FACTOR = 1.5  # times the gain of the best rank-one component of pure noise


class Seed(NamedTuple):
    gain: float  # the expected decrease of the squared residual
    term: Term


def create_seed_terms(fit: Fit, rng: np.random.Generator, noise: float) -> list[Term]:
    """Return seed terms in order of decreasing gain. `noise` is the RMS of the residuals."""
    cv_count = len(fit.residual)
    min_mode_count = min(len(modes.stiffness) for modes in fit.batch.modes)
    values, weighted_slopes = np.empty(
        (2, cv_count, min(min_mode_count, _MODES_BY_ORDER[2]), fit.batch.sample_count), np.float32
    )
    for cv, residual in enumerate(fit.residual):
        values[cv], weighted_slopes[cv] = fit.batch.evaluate_splines(
            cv, fit.batch.modes[cv].coefficients[: len(values[cv])]
        )
        weighted_slopes[cv] *= residual
    seeds_by_cvs: dict[tuple[int, ...], list[Seed]] = {}
    for order, mode_count in _MODES_BY_ORDER.items():
        mode_values, mode_slopes = (
            np.ascontiguousarray(values[:, :mode_count]),
            np.ascontiguousarray(weighted_slopes[:, :mode_count]),
        )
        for cvs, correlations in _compute_correlations(_select_parent_sets(fit, order, rng), mode_values, mode_slopes):
            if cvs not in seeds_by_cvs:
                seeds_by_cvs[cvs] = list(_extract_seeds(fit, cvs, correlations, noise))
    ranked = sorted(itertools.chain(*seeds_by_cvs.values()), key=lambda seed: -seed.gain)
    return [seed.term for seed in ranked if seed.gain > _MIN_GAIN_FRACTION * ranked[0].gain]


def _select_parent_sets(fit: Fit, order: int, rng: np.random.Generator) -> list[tuple[int, ...]]:
    """Prefer coupled CV sets, but add random sets, because a three-CV coupling may have no two-CV coupling."""
    cv_count = len(fit.residual)
    if order > cv_count:
        return []
    if order == 2:
        return [(cv,) for cv in range(cv_count)]
    coupled = [cvs for cvs in group_by_cvs(fit.terms) if len(cvs) == order - 1]
    existing_sets = [coupled[index] for index in rng.permutation(len(coupled))[: 2 * _PARENTS_BY_ORDER[order] // 3]]
    random_count = _PARENTS_BY_ORDER[order] - len(existing_sets)
    random_sets = [tuple(sorted(rng.choice(cv_count, order - 1, replace=False).tolist())) for _ in range(random_count)]
    return list(dict.fromkeys(existing_sets + random_sets))


def _compute_correlations(
    parents: Sequence[tuple[int, ...]], values: Array, slopes: Array
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield the residual's inner product with the gradient of each mode product, on a parent's CVs and one more.

    `slopes` are the slopes of the modes, multiplied by the residual.
    """
    cv_count, mode_count, sample_count = values.shape
    if parents and len(parents[0]) == 1:
        products = (slopes.reshape(-1, sample_count) @ values.reshape(-1, sample_count).T).reshape(
            cv_count, mode_count, cv_count, mode_count
        )
        for first, second in itertools.combinations(range(cv_count), 2):
            yield (first, second), products[first, :, second] + products[second, :, first].T
        return
    for parent in parents:
        value, slope = values[parent[0]], slopes[parent[0]]
        for cv in parent[1:]:
            slope = (slope[:, None] * values[cv] + value[:, None] * slopes[cv]).reshape(-1, sample_count)
            value = (value[:, None] * values[cv]).reshape(-1, sample_count)
        sums = values.reshape(-1, sample_count) @ slope.T + slopes.reshape(-1, sample_count) @ value.T
        for cv, block in enumerate(sums.reshape(cv_count, *[mode_count] * (len(parent) + 1))):
            if cv not in parent:
                yield tuple(sorted((cv, *parent))), block.transpose(np.argsort((cv, *parent)))


def _extract_seeds(fit: Fit, cvs: tuple[int, ...], correlations: Array, noise: float) -> Iterator[Seed]:
    """Yield rank-one components of `correlations` while their gain exceeds the threshold set by `noise`."""
    batch, mode_count = fit.batch, len(correlations)
    threshold = _NOISE_THRESHOLD_FACTOR * (len(cvs) + 2) * mode_count * noise**2
    stiffnesses = [batch.modes[cv].stiffness[:mode_count] / batch.noise[cv] ** 2 for cv in cvs]
    curvature = batch.sample_count * reduce(np.add.outer, stiffnesses)
    amplitudes = correlations / curvature
    for _ in range(_MAX_SEEDS_PER_SET):
        if (amplitudes**2 * curvature).sum() < threshold / 2 + amplitudes.size * noise**2:
            return
        vectors = _compute_leading_vectors(amplitudes * np.sqrt(curvature))
        rank_one = reduce(np.multiply.outer, vectors)
        overlap = (rank_one * amplitudes * curvature).sum()
        scale = overlap / (rank_one**2 * curvature).sum()
        if scale * overlap < threshold:
            return
        amplitudes = amplitudes - scale * rank_one
        factors = np.array([v @ batch.modes[cv].coefficients[:mode_count] for cv, v in zip(cvs, vectors, strict=True)])
        factors[0] *= scale
        yield Seed(scale * overlap * _GAIN_FACTOR_PER_CV ** len(cvs), Term(cvs, factors))


def _compute_leading_vectors(tensor: Array) -> list[Array]:
    """Approximate `tensor` at rank one: return each axis's leading singular vector, given the preceding axes'."""
    vectors = []
    while tensor.ndim > 1:
        left, _, right = np.linalg.svd(tensor.reshape(len(tensor), -1), full_matrices=False)
        vectors.append(left[:, 0])
        tensor = right[0].reshape(tensor.shape[1:])
    return [*vectors, tensor]
