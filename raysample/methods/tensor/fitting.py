"""One update of the terms from a batch of forces: refit, add terms, prune on held-out samples, and average."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.methods.tensor.growth import create_seed_terms
from raysample.methods.tensor.least_squares import Batch, Fit
from raysample.methods.tensor.splines import Modes
from raysample.methods.tensor.terms import Term, compute_rank, evaluate_terms, group_by_cvs

_MIN_TERM_RMS = 0.015  # kT
_ADD_THRESHOLD, _RETAIN_THRESHOLD = 1.5, -0.5  # standard errors
_MAX_NEW_TERMS = 96
_MIN_NOISE = 0.02  # kT per interval. Forces may be noiseless, but the fit is never exact.
_MAX_BATCH_COUNT = 64  # in the running average
_COMPARISON_POINT_COUNT = 2048


class FittedSurface(NamedTuple):
    terms: list[Term]
    residual_rms: Array  # the RMS residual of each CV's force on held-out samples, in kT per interval
    batch_count: float  # the effective number of batches over which the terms are averaged
    rms_change: float  # the RMS difference in kT between the last batch's fit and the previous surface, at samples


def update_surface(
    old: FittedSurface,
    positions: Array,
    forces: Array,
    is_held_out: Array,
    modes: Sequence[Modes],
    max_rank: int,
    regularization: float,
    rng: np.random.Generator,
) -> FittedSurface:
    weights = np.maximum(old.residual_rms, max(0.3 * float(np.median(old.residual_rms)), _MIN_NOISE))
    training, testing = (
        Batch(positions[mask], forces[mask], weights, modes, regularization) for mask in (~is_held_out, is_held_out)
    )
    fit = Fit(training, old.terms)
    fit.run_sweep()
    if max_rank:
        residual_rms = np.sqrt(np.mean(fit.residual**2))
        fit.add_terms(
            create_seed_terms(fit, rng, max(residual_rms, 0.1))[
                : min(max(max_rank - compute_rank(old.terms), 1), _MAX_NEW_TERMS)
            ]
        )
    for _ in range(1 + (len(fit.terms) > len(old.terms))):
        fit.run_sweep()

    test_fit = Fit(testing, fit.terms)
    noise = np.sqrt(np.mean(test_fit.residual**2, 1))
    scale = max(float(np.sqrt(np.mean(noise**2))), 1e-3)
    significance = np.array(
        [
            test_fit.compute_significance(index) / scale if len(term.cvs) > 1 else np.inf
            for index, term in enumerate(fit.terms)
        ]
    )
    thresholds = np.where(np.arange(len(significance)) < len(old.terms), _RETAIN_THRESHOLD, _ADD_THRESHOLD)
    ranked = np.argsort(-significance, kind="stable")[: len(modes) + max_rank]
    retained = sorted(int(index) for index in ranked if significance[index] > thresholds[index])

    # Averaging over batches reduces noise, but the part of a change that held-out samples confirm is applied at once.
    old_residual = Fit(testing, old.terms).residual.ravel()
    change = old_residual - test_fit.residual.ravel()
    change_norm = float(np.linalg.norm(change)) + 1e-30
    confirmed_fraction = (float(old_residual @ change) / change_norm - 2 * scale) / change_norm
    batch_count = max(min(old.batch_count + 1, _MAX_BATCH_COUNT, 1 / max(confirmed_fraction, 1e-9)), 1.0)
    points = positions[is_held_out][:_COMPARISON_POINT_COUNT]
    rms_change = float(
        np.std(evaluate_terms([fit.terms[index] for index in retained], points) - evaluate_terms(old.terms, points))
    )
    terms = [
        _interpolate_term(old.terms[i], fit.terms[i], 1 / batch_count) if i < len(old.terms) else fit.terms[i]
        for i in retained
    ]
    return FittedSurface(_compress_terms(terms, modes), noise * weights, batch_count, rms_change)


def _interpolate_term(old: Term, new: Term, fraction: float) -> Term:
    return Term(old.cvs, old.factors + fraction * (new.factors - old.factors))


def _compress_terms(terms: Sequence[Term], modes: Sequence[Modes]) -> list[Term]:
    """Drop negligible terms, and replace each CV pair's terms by their singular vectors, which are independent."""
    compressed = []
    for cvs, group in sorted(group_by_cvs(terms).items(), key=lambda item: (len(item[0]), item[0])):
        if len(cvs) == 2:
            first, second = (
                modes[cv].compute_amplitudes(np.array([term.get_factor(cv) for term in group])) for cv in cvs
            )
            left, singular_values, right = np.linalg.svd(first.T @ second)
            left_factors, right_factors = left.T @ modes[cvs[0]].coefficients, right @ modes[cvs[1]].coefficients
            group = [
                Term(cvs, np.array([singular_values[k] * left_factors[k], right_factors[k]]))
                for k in range(min(len(group), len(singular_values)))
            ]
        compressed += [term for term in group if len(cvs) == 1 or term.rms > _MIN_TERM_RMS]
    return compressed
