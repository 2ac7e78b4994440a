"""Detects persistent differences between walkers, which indicate a barrier or slow coordinate that no CV resolves.

Each walker averages some quantities over time windows that double in length. If the walkers mix, a walker's means in
consecutive windows are uncorrelated.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.lanes import Local, Operand, PerWalker, Sums, Value, cos, get_sum_weight, parameter, sin, where
from raysample.space.grid import Axis, AxisPosition

_FIRST_WINDOW_LENGTH = 16.0  # sweeps
_MAX_CORRELATION = 0.1  # adjacent windows are slightly correlated even when walkers mix well
_EPSILON = 1e-6
_MIN_Z_SCORE = 3.5  # standard errors


def create_window_state(quantity_count: int, walker_count: int) -> Array:
    return np.zeros((walker_count, 2 + 2 * quantity_count))


def reset_current_window(window_state: Array) -> Array:
    """Reset the current window for copied walkers, which would otherwise each count the samples that they share."""
    new_state = window_state.copy()
    new_state[:, 1::2] = 0
    return new_state


def compute_cv_features(axes: Sequence[Axis], positions: Sequence[AxisPosition]) -> Iterator[Value]:
    """Yield two smooth functions of each CV, whose means distinguish most pairs of distributions."""
    for axis, position in zip(axes, positions, strict=True):
        angle = (position.bin_index + 0.5) * parameter((1 + axis.is_periodic) * np.pi / axis.bin_count)
        yield from (cos(angle), sin(angle))


class MixingCounter:
    """Kernel code. A walker stores the lengths of its previous and current windows, then each quantity's two means."""

    def __init__(self, quantity_count: int) -> None:
        self._sweep_count, self._sums = Local.from_value(0.0), [Local.from_value(0.0) for _ in range(quantity_count)]

    def record_sample(self, values: Sequence[Operand]) -> None:
        sweep_count = get_sum_weight()  # the number of sweeps that this sample represents
        self._sweep_count.value += sweep_count
        for running_sum, value in zip(self._sums, values, strict=True):
            running_sum.value += value * sweep_count

    def flush_sums(self, is_counted: Value) -> None:
        state = PerWalker("memory", 2 + 2 * len(self._sums), in_place=True)
        last_length, length = state[0], state[1] + self._sweep_count.value
        is_complete = length >= 2.0 * last_length + _FIRST_WINDOW_LENGTH
        state[0], state[1] = where(is_complete, length, last_length), where(is_complete, 0.0, length)
        for row, running_sum in enumerate(self._sums):
            last, mean = state[2 + 2 * row], state[3 + 2 * row]
            mean += (running_sum.value - self._sweep_count.value * mean) / length
            state[2 + 2 * row], state[3 + 2 * row] = where(is_complete, mean, last), where(is_complete, 0.0, mean)
            has_pair = is_counted & is_complete & (last_length > 0)
            terms = [where(has_pair, term, 0.0) for term in (1.0, last, mean, last * last, mean * mean, last * mean)]
            Sums("memory_moments", 6).add_terms(row, terms)


def reduce_window_moments(moments: Array) -> Array:
    """Return for each quantity the count of completed windows, and count x correlation with the previous window."""
    count, a, b, aa, bb, ab = moments.T
    # A variance below the rounding error of the squares must not produce a correlation.
    variance_a, variance_b = (count * aa * (1 + _EPSILON) - a * a, count * bb * (1 + _EPSILON) - b * b)
    denominator = np.sqrt(abs(variance_a * variance_b))
    correlation = np.divide(count * ab - a * b, denominator, out=np.zeros(len(count)), where=denominator > 0)
    return np.column_stack([count, count * correlation])


def find_unmixed_observable(names: Sequence[str], totals: Arrays) -> str | None:
    """Return the observable whose window autocorrelation most exceeds its threshold, or None if none does."""
    count, correlation_sums = totals["memory"].T
    excess = [
        r / n - max(_MAX_CORRELATION, _MIN_Z_SCORE / math.sqrt(n)) if n else -1
        for n, r in zip(count, correlation_sums, strict=True)
    ]
    return names[int(np.argmax(excess))] if max(excess, default=-1) > 0 else None
