"""Tunes the step size of a continuous dynamics from its acceptance rate."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.dynamics.base import AdaptiveComponent
from raysample.errors import RunError
from raysample.lanes import Kind, Local, RandomStreams, Sums, Table, Value, as_value, each, exp, minimum, where
from raysample.space.expressions import Quantities
from raysample.space.grid import Grid
from raysample.space.variables import Variable

_JITTER = 0.5  # the standard deviation of ln(step) between sweeps
# The fraction of sweeps with much shorter steps, which let a walker leave a stiff region such as a poor initial state.
_INITIAL_SHORT_FRACTION, _MIN_SHORT_FRACTION = 0.6, 1 / 32
_MAX_BINNED_ACCEPTANCE = 0.4  # below 0.5, since half of all steps at a range's end leave it at any step size
_MAX_LOG_SCALE = 16.0  # ln of the ratio of the longest step to the shortest
_SHRINKAGE_MOVES = 100
_MIN_CHECK_MOVES, _MIN_COORDINATE_MOVES = 5e5, 2000
_ATTEMPTED, _SMOOTH, _ACCEPTED, _UNDEFINED = range(4)


def compute_step_correction(successes: Array, attempts: Array, target_rate: float) -> Array:
    """Return the log-odds of success minus those of `target_rate`, shrunk toward 0 when `attempts` is small."""
    log_odds = np.log((successes + 0.5) / (attempts - successes + 0.5)) - math.log(target_rate / (1 - target_rate))
    return np.asarray(np.clip(log_odds, -4, 4) * attempts / (attempts + _SHRINKAGE_MOVES))


class SweepStep(NamedTuple):
    """One sweep's step, drawn for each walker.

    If the median step depends on the state, the drawn step is an auxiliary variable of the walker, and
    `compute_penalty` returns minus the log of its density. Adding that to the potential keeps the sampling exact.
    """

    size: Value
    compute_penalty: Callable[[Quantities], Value]
    record_counts: Callable[[int, Value, Value, Value], None]  # attempted, smooth, accepted and NaN-energy moves


@dataclass(frozen=True)
class StepTuner(AdaptiveComponent):
    """Targets a fraction `target_acceptance` of smooth steps: accepted without the penalty, and with no reversal."""

    fixed_step: float | None
    initial_step: float
    max_step: float
    target_acceptance: float
    error_order: float  # the odds against a smooth step grow as this power of the step size
    step_variable: Variable | None
    coordinate_count: int
    uses_jitter: bool = False

    @abstractmethod
    def compute_scale_correction(self, attempts: Array, sums: Array, log_scale: Array, log_step: float) -> Array:
        """Return the change in ln of each coordinate's step scale, from the sums of `record_coordinate_sums`."""

    @abstractmethod
    def is_stalled(self, means: Array) -> Array:
        """Return a mask of coordinates for which the step is too long, from the means of `record_coordinate_sums`."""

    def get_scale(self, coordinate: Value | int) -> Value:
        return Table("step_scale")[coordinate] if self.fixed_step is None else as_value(1.0)

    def record_coordinate_sums(self, attempts: Value, sums: Local) -> None:
        for i in each(self.coordinate_count):
            Sums("moves_by_coordinate", 2).add_terms(i, [attempts, sums[i]])

    @property
    def _grid(self) -> Grid:
        return Grid((self.step_variable.axis,) if self.step_variable and self.fixed_step is None else ())

    def _locate_bin(self, quantities: Quantities) -> Value:
        if self.step_variable and self._grid.axes:
            return self.step_variable.axis.locate_bin(self.step_variable.compute_value(quantities)).bin_index
        return as_value(0, Kind.INT)

    def draw_step(self, quantities: Quantities, random: RandomStreams) -> SweepStep:
        log_steps, bin_index = Table("log_step"), self._locate_bin(quantities)
        log_size, weight = log_steps[bin_index], as_value(1.0)
        if self.fixed_step is None:
            log_size += _JITTER * random.draw_normal_pair()[0]
            reduction = minimum(random.draw_uniform() / Table("short_sweeps")[0], 1.0)
            size, weight = exp(log_size) * reduction**4, where(reduction < 1, 0.0, 1.0)
        else:
            size = exp(log_size + 0.25 * random.draw_symmetric() if self.uses_jitter else log_size)

        def compute_penalty(proposed: Quantities) -> Value:
            return (log_size - log_steps[self._locate_bin(proposed)]) ** 2 * (
                0.5 / _JITTER**2 if self._grid.axes else 0.0
            )

        return SweepStep(
            size,
            compute_penalty,
            lambda *counts: Sums("moves", 4).add_terms(bin_index, [count * weight for count in counts]),
        )

    def create_initial_bias(self) -> Arrays:
        log_step = np.full(self._grid.size, math.log(self.fixed_step or self.initial_step))
        return {
            "log_step": log_step,
            "short_sweeps": np.array([_INITIAL_SHORT_FRACTION]),
            "step_scale": np.ones(self.coordinate_count),
        }

    def build_tables(self, bias: Arrays) -> Arrays:
        return {name: bias[name] for name in ("log_step", "short_sweeps", "step_scale")}

    def get_sum_row_counts(self) -> dict[str, int]:
        return {"moves": self._grid.size, "moves_by_coordinate": self.coordinate_count}

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        return {name: sums[name].copy() for name in self.get_sum_row_counts()} | {
            "steps_used": sums["moves"][:, _ATTEMPTED] * bias["log_step"]
        }

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, weighted_sums: Arrays) -> Arrays:
        if self.fixed_step is not None:
            return {}
        counts, smooth = sums_since_refit["moves"][:, _ATTEMPTED], sums_since_refit["moves"][:, _SMOOTH]
        # Start from the step that the tallies used, so that stale tallies do not cause an overshoot.
        mean_log_step = np.divide(sums_since_refit["steps_used"], counts, out=bias["log_step"].copy(), where=counts > 0)
        target_rate = min(self.target_acceptance, _MAX_BINNED_ACCEPTANCE) if self._grid.axes else self.target_acceptance
        log_step = np.minimum(
            mean_log_step + 0.5 * compute_step_correction(smooth, counts, target_rate) / self.error_order,
            math.log(self.max_step),
        )
        log_step = (
            self._grid.fill_missing_bins(log_step, weighted_sums["moves"][:, _ATTEMPTED] > 0)
            if self._grid.axes
            else log_step
        )
        # Walkers cannot cross a discontinuity in the step size, so limit the difference between adjacent bins.
        ramp = _JITTER * np.arange(len(log_step))
        forward_bound = np.maximum.accumulate(log_step + ramp) - ramp
        log_step = np.maximum(forward_bound, np.maximum.accumulate((log_step - ramp)[::-1])[::-1] + ramp)
        log_scale = np.log(bias["step_scale"])
        attempts, sums = sums_since_refit["moves_by_coordinate"].T
        log_scale += self.compute_scale_correction(attempts, sums, log_scale, float(log_step.max()))
        scale = np.exp(np.minimum(log_scale - log_scale.min(), _MAX_LOG_SCALE))
        return {
            "log_step": log_step,
            "step_scale": scale,
            "short_sweeps": np.maximum(0.8 * bias["short_sweeps"], _MIN_SHORT_FRACTION),
        }

    def check_totals(self, totals: Arrays) -> None:
        attempted, smooth, accepted, nan_count = totals["moves"].sum(0)
        effective = min(smooth, accepted)  # a velocity jump that reverses is accepted, but has no displacement
        if self.fixed_step is not None and attempted > _MIN_CHECK_MOVES and effective < 0.02 * attempted:
            raise RunError(
                f"dynamics.step is too large: only {effective / attempted:.2%} of steps displace a walker. "
                "Reduce it, or omit it to have it tuned"
            )
        attempts, sums = totals["moves_by_coordinate"].T
        stalled = (attempts > _MIN_COORDINATE_MOVES) & self.is_stalled(sums / np.maximum(attempts, 1))
        # Otherwise, the other coordinates would converge on a slice through the true surface.
        if self.fixed_step is not None and stalled.any():
            raise RunError(
                f"dynamics.step is too large for coordinate {stalled.argmax()}, counting from 0, which hardly moves. "
                "Reduce it, or omit it to have it tuned"
            )
        if nan_count > max(1e-5 * attempted, 50):
            raise RunError(
                f"the energy is NaN at {nan_count / attempted:.2%} of the proposed positions. Look for the root or "
                "logarithm of a negative number, and bound the coordinates with min and max"
            )

    def compute_metrics(self, totals: Arrays) -> dict[str, float]:
        attempted, _, accepted, _ = totals["moves"].sum(0)
        return {"acceptance": float(accepted / max(attempted, 1))}
