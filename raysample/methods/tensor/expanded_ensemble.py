"""An expanded ensemble of biases, between which a walker switches so that its samples can be reweighted.

Under the complete fitted surface A, walkers diffuse freely, but in many dimensions their samples do not overlap the
unbiased distribution. Each walker is therefore in one ensemble state: either the bias s A for a strength s from 0 to 1,
or a single-CV bias, which flattens one CV's profile and leaves the other CVs in equilibrium. After each sweep a Gibbs
step draws a new state, conditional on the position. The probability of drawing s = 0 is exactly the weight that removes
all the biases, whatever their values.

While A changes quickly, the log odds of the states lag behind it, and all walkers would collect at s = 0 or s = 1.
Initially each walker is therefore pinned to a fixed strength. The fit then has samples at every strength, and
thermodynamic integration gives the initial log odds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import isotonic_regression
from scipy.special import logsumexp, softmax

from raysample.arrays import Array, Arrays, create_golden_sequence
from raysample.lanes import Kind, Local, PerWalker, RandomStreams, Table, Value, each, exp, log, maximum, where
from raysample.methods.tensor.lookup import MeshPoint
from raysample.methods.tensor.splines import ORDER, create_design_matrix

_STATE_COUNT = 16
# Target fractions of a walker's time; the intermediate strengths divide the remainder equally.
_UNBIASED_FRACTION, _FULL_BIAS_FRACTION, _SINGLE_CV_FRACTION = 0.1, 0.05, 0.15
_MAX_IMBALANCE = 1.6
_TRIAL_STRENGTHS = np.linspace(0, 1, 33)
_PRIOR_SAMPLE_COUNT = 4.0
_MAX_SINGLE_CV_BIAS = 50.0  # kT. Weights must stay within single precision.
_MAX_SLOPE = 25.0  # kT per interval


class EnsembleState(NamedTuple):
    strength: Value
    cv_index: Value  # the CV of the single-CV bias, or -1

    @classmethod
    def load_current(cls) -> EnsembleState:
        strength, cv_index = PerWalker("rung", 2, in_place=True)
        return cls(strength, cv_index)


class GibbsSample(NamedTuple):
    log_weight: Value
    surface_value: Value  # the value of the fitted surface A
    single_cv_probabilities: Local


def create_initial_states(walker_count: int) -> Arrays:
    """Pin half of the walkers to s = 1. The other strengths are denser toward s = 1, where A varies most."""
    offsets = np.maximum(2 * create_golden_sequence(walker_count) - 1, 0)
    return {"rung": np.tile([0.0, -1.0], (walker_count, 1)), "pin": 1 - offsets[:, None] ** 2}


def draw_ensemble_state(point: MeshPoint, cv_count: int, random: RandomStreams) -> GibbsSample:
    """Kernel code: a Gibbs step."""
    ensemble, surface_value = Table("ladder", 3), point.evaluate_surface()
    odds, max_log_odds, norm = Local(_STATE_COUNT + cv_count), Local.from_value(0.0), Local.from_value(0.0)
    for index in each(_STATE_COUNT):
        strength, _, offset = ensemble.read_row(index)
        odds[index] = strength * surface_value + offset
    for cv in each(cv_count):
        odds[_STATE_COUNT + cv] = point.evaluate_single_cv_bias(cv) + ensemble.read_row(_STATE_COUNT + cv)[2]
    for index in each(len(odds)):
        max_log_odds.value = maximum(max_log_odds.value, odds[index])
    for index in each(len(odds)):
        odds[index] = exp(odds[index] - max_log_odds.value)
        norm.value += odds[index]
    state, remainder, probabilities = (
        PerWalker("rung", 2, in_place=True),
        Local.from_value(random.draw_uniform() * norm.value),
        Local(cv_count),
    )
    for index in each(len(odds)):
        for column, value in enumerate(ensemble.read_row(index)[:2]):
            state[column] = where((remainder.value > 0) & (odds[index] > 1e-30), value, state[column])
        remainder.value -= odds[index]
    is_pinned = Table("pinned", kind=Kind.INT)[0] > 0
    state[0], state[1] = (
        where(is_pinned, PerWalker("pin", in_place=True).value, state[0]),
        where(is_pinned, -1.0, state[1]),
    )
    inverse_norm = where(is_pinned, 0.0, 1.0 / norm.value)
    for cv in each(cv_count):
        probabilities[cv] = odds[_STATE_COUNT + cv] * inverse_norm
    return GibbsSample(-max_log_odds.value - log(norm.value), surface_value, probabilities)


def create_initial_ensemble(surface_values: Array, strengths: Array, cv_count: int) -> Array:
    """Integrate d ln Z / ds = ⟨A⟩ over the pinned walkers' `strengths`. No single-CV bias is in use yet."""
    levels, level_indices, counts = np.unique(strengths, return_inverse=True, return_counts=True)
    means = isotonic_regression(np.bincount(level_indices, surface_values) / counts, weights=counts).x
    log_volumes = cumulative_trapezoid(np.interp(_TRIAL_STRENGTHS, levels, means), _TRIAL_STRENGTHS, initial=0)
    variances = gaussian_filter1d(np.gradient(np.interp(_TRIAL_STRENGTHS, levels, means), _TRIAL_STRENGTHS), 2)
    state_strengths = _select_strengths(variances)
    return _create_ensemble_table(
        state_strengths, [*CubicSpline(_TRIAL_STRENGTHS, log_volumes)(state_strengths), *[0.0] * cv_count]
    )


def reweight_ensemble(surface_values: Array, single_cv_biases: Array, positions: Array, log_weights: Array) -> Array:
    weights = softmax(log_weights + _TRIAL_STRENGTHS[:, None] * surface_values, 1)
    state_strengths = _select_strengths(
        np.einsum("sn,sn->s", weights, (surface_values - (weights @ surface_values)[:, None]) ** 2)
    )
    single_cv_values = (
        create_design_matrix(u, len(spline) - ORDER + 1) @ spline
        for u, spline in zip(positions.T, single_cv_biases, strict=True)
    )
    return _create_ensemble_table(
        state_strengths,
        [logsumexp(log_weights + bias) for bias in (*(s * surface_values for s in state_strengths), *single_cv_values)],
    )


def is_balanced(log_weights: Array, strengths: Array) -> bool:
    """Return whether the time fractions at s = 0 and s = 1 are within a factor `_MAX_IMBALANCE` of their targets."""
    ratios = np.exp(log_weights).mean() / _UNBIASED_FRACTION, (strengths == 1).mean() / _FULL_BIAS_FRACTION
    return all(1 / _MAX_IMBALANCE < ratio < _MAX_IMBALANCE for ratio in ratios)


def _select_strengths(variances: Array) -> Array:
    """Return strengths evenly spaced in ∫ sd(A) ds, so that adjacent states overlap equally."""
    lengths = cumulative_trapezoid(np.sqrt(1 + variances), initial=0)
    return np.asarray(np.interp(np.linspace(0, lengths[-1], _STATE_COUNT), lengths, _TRIAL_STRENGTHS))


def _create_ensemble_table(strengths: Array, log_volumes: Sequence[float]) -> Array:
    """Return rows of strength, CV index and log odds. The odds give each state its target time fraction."""
    cv_count, inner_fraction = (
        len(log_volumes) - _STATE_COUNT,
        (1 - _UNBIASED_FRACTION - _FULL_BIAS_FRACTION - _SINGLE_CV_FRACTION) / (_STATE_COUNT - 2),
    )
    log_odds = (
        np.log(
            [
                _UNBIASED_FRACTION,
                *[inner_fraction] * (_STATE_COUNT - 2),
                _FULL_BIAS_FRACTION,
                *[_SINGLE_CV_FRACTION / cv_count] * cv_count,
            ]
        )
        - log_volumes
    )
    return np.column_stack(
        [[*strengths, *[0] * cv_count], [*[-1] * _STATE_COUNT, *range(cv_count)], log_odds - log_odds[0]]
    )


def fit_single_cv_bias(weight_sums: Array, force_sums: Array, is_periodic: bool) -> Array:
    """Fit one CV's free energy to the mean force in each interval under its single-CV bias, as in standard ABF."""
    weights = weight_sums + _PRIOR_SAMPLE_COUNT
    slopes = np.clip(force_sums / weights, -_MAX_SLOPE, _MAX_SLOPE)
    if is_periodic:
        slopes -= slopes.sum() / weights / (1 / weights).sum()
    slopes = np.pad(slopes, 2, "wrap" if is_periodic else "edge")
    # A B-spline smooths its coefficients, so sharpen them first.
    coefficients = np.cumsum([0, *(slopes[1:-1] - np.diff(slopes, 2) / 6)])
    return np.asarray(np.minimum(coefficients - coefficients.min(), _MAX_SINGLE_CV_BIAS))
