"""Batched local minimisation by L-BFGS with box constraints.

scipy's minimisers take one starting point at a time, but a recorded energy costs the same at one point as at hundreds.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from raysample.arrays import Array
from raysample.lanes import Value, evaluate_values, gradient, list_ancestors
from raysample.space.coordinates import Coordinate

_MAX_EVALUATIONS = 2000
_MAX_OPERATIONS = 3e6  # summed over all evaluations, since minimisation blocks a checkpoint
_HISTORY_LENGTH = 12
_INITIAL_STEP = 1e-3  # relative to the point's norm; later steps grow gradually, so that none crosses a barrier
_STEP_GROWTH = 3.0
_TOLERANCE = 1e-13  # for the predicted energy decrease, relative to the energy
_MAX_DISTANCE = 1e6  # from the start, relative to the point's norm; a point beyond it has diverged


def find_local_minima(energy: Value, symbols: Sequence[Value], axes: Sequence[Coordinate], starts: Array) -> Array:
    """Minimise `energy` from each row of `starts`. Each result row is the minimum's energy, then its coordinates."""
    outputs = [energy, *gradient(energy, symbols)]

    def evaluate_energy(points: Array) -> Array:
        return np.stack(evaluate_values(outputs, dict(zip(symbols, points.T.copy(), strict=True))), 1)

    low, high = np.array([(-np.inf, np.inf) if axis.is_periodic else (axis.low, axis.high) for axis in axes]).T
    max_evaluations = min(int(_MAX_OPERATIONS / len(list_ancestors(outputs))), _MAX_EVALUATIONS)
    minima = minimize_lbfgs(evaluate_energy, np.clip(starts.astype(float), low, high), low, high, max_evaluations)
    for column, axis in enumerate(axes, 1):
        if axis.is_periodic:
            minima[:, column] = axis.low + (minima[:, column] - axis.low) % axis.span
    return minima


def _dot_rows(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", first, second)[:, None])


def _compute_newton_step(gradients: Array, history: deque[tuple[Array, Array, Array]], hessian_scale: Array) -> Array:
    step, alphas = -gradients, []
    for delta_x, delta_grad, rho in reversed(history):
        alphas.append(rho * _dot_rows(delta_x, step))
        step = step - alphas[-1] * delta_grad
    step = step * hessian_scale
    for (delta_x, delta_grad, rho), alpha in zip(history, reversed(alphas), strict=True):
        step = step + (alpha - rho * _dot_rows(delta_grad, step)) * delta_x
    return np.asarray(step)


def minimize_lbfgs(
    energy_function: Callable[[Array], Array], starts: Array, low: Array, high: Array, max_evaluations: int
) -> Array:
    """Return a row of the minimum's energy and coordinates for each row of `starts`.

    `energy_function` returns a row of the energy and its gradient per point. A point that diverges is left at its
    start.
    """
    x, initial = starts, energy_function(starts)
    energy, gradients = initial[:, :1], np.nan_to_num(initial[:, 1:])
    scale = np.linalg.norm(starts, axis=1, keepdims=True) + 1e-30 + ~starts.any(1, keepdims=True)
    max_step, hessian_scale = _INITIAL_STEP * scale, scale / (np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-150)
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=_HISTORY_LENGTH)
    is_bounded = np.ones(energy.shape, bool)
    with np.errstate(all="ignore"):
        for _ in range(max_evaluations):
            is_free = ~(((x <= low) & (gradients > 0)) | ((x >= high) & (gradients < 0)))
            step = _compute_newton_step(gradients * is_free, history, hessian_scale) * is_free
            step *= np.fmin(max_step / np.linalg.norm(step, axis=1, keepdims=True), 1.0)
            is_active = is_bounded & (
                -_dot_rows(gradients, step) > _TOLERANCE * (abs(energy) + initial[:, :1] - energy)
            )
            if not is_active.any():
                break
            trial = np.clip(x + step, low, high)
            trial_result = energy_function(trial)
            is_better = is_active & (trial_result[:, :1] < energy) & np.isfinite(trial_result).all(1, keepdims=True)
            delta_x, delta_grad = (
                np.where(is_better, change, 0.0) for change in (trial - x, (trial_result[:, 1:] - gradients) * is_free)
            )
            curvature, step_length = _dot_rows(delta_x, delta_grad), np.linalg.norm(step, axis=1, keepdims=True)
            is_convex = curvature > 0
            history.append((delta_x, delta_grad, np.where(is_convex, 1 / curvature, 0.0)))
            hessian_scale = np.where(
                is_convex,
                curvature / _dot_rows(delta_grad, delta_grad),
                np.where(is_better, _STEP_GROWTH, 1.0) * hessian_scale,
            )
            max_step = np.where(is_active, np.where(is_better, _STEP_GROWTH, 0.25) * step_length, max_step)
            x, energy = np.where(is_better, trial, x), np.where(is_better, trial_result[:, :1], energy)
            gradients = np.where(is_better, trial_result[:, 1:], gradients)
            is_bounded = np.linalg.norm(x - starts, axis=1, keepdims=True) < _MAX_DISTANCE * np.maximum(scale, 1.0)
    return np.where(is_bounded, np.hstack([energy, x]), np.hstack([initial[:, :1], starts]))
