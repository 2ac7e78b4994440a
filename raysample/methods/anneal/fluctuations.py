"""The heat capacity and the diffusion constant of the energy, measured during cooling."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.lanes import (
    Kind,
    Local,
    PerWalker,
    Sums,
    Table,
    Value,
    each,
    gradient,
    log,
    maximum,
    minimum,
    sqrt,
    sum_terms,
    where,
)
from raysample.space.expressions import COORDINATES_KEY, GRADIENT_KEY, Expression, Quantities

_SLOTS_PER_E_FOLD, _SLOT_COUNT = 12, 201
# The averaging window of the running mean is a fraction of the walker's age, with limits in sweeps.
_WINDOW_FRACTION, _MIN_WINDOW, _MAX_WINDOW = 0.1, 16.0, 2.0**16
_OUTLIER_FACTOR = 20.0  # times the median over the walker groups
_MEAN, _ENERGY, _AGE, _SWEEPS, _STAGE = range(5)  # columns of the per-walker "cooling" buffer
_COUNT, _SUM, _EXCESS, _SQUARE, _DIFFUSION, _OBSERVED = range(6)  # columns of the "grouped" sums


def _compute_squared_gradient(quantities: Quantities) -> Value:
    if GRADIENT_KEY not in quantities:
        return sum_terms(component**2 for component in gradient(quantities["energy"], quantities[COORDINATES_KEY]))
    slopes, squares = quantities[GRADIENT_KEY], Local.from_value(0.0)
    for index in each(len(slopes)):
        squares.value += slopes[index] ** 2
    return squares.value


class Fluctuations:
    """Each stage has sums by group, and deviations: the degrees of freedom, squared excesses and squared jumps."""

    def __init__(self, observables: Mapping[str, Expression], is_discrete: bool) -> None:
        self.observables, self.is_discrete = observables, is_discrete
        self.columns = [
            "count",
            "energy",
            "excess",
            "square",
            "diffusion",
            *(f"mean of {name}" for name in observables),
        ]

    def create_walker_state(self, walker_count: int) -> Arrays:
        return {"cooling": np.zeros((walker_count, 5))}

    def get_sum_row_counts(self) -> dict[str, int]:
        return {"by_time": _SLOT_COUNT}

    def tally_sweeps(self, sweeps: Iterator[Quantities], group: Value) -> None:
        """Kernel code: tally each energy's excess over the walker's running mean, which gives the heat capacity.

        Energy differences between walkers that are trapped in different basins therefore do not contribute.
        """
        state, stage = PerWalker("cooling", 5), Table("stage")[0]
        state[_SWEEPS], state[_STAGE] = where(state[_STAGE] == stage, state[_SWEEPS], 0.0), stage
        is_counted, beta = (group >= 0) & (stage > 0), Table("coldness")[0]
        for quantities in sweeps:
            energy, stage_sweeps = quantities["energy"], state[_SWEEPS] + 1.0
            # Hotter sweeps get less weight; otherwise their larger fluctuations would dominate the mean at low T.
            age = where(stage > 0, state[_AGE] / beta, 0.0) + 1.0
            window = minimum(maximum(minimum(age, _MIN_WINDOW), _WINDOW_FRACTION * age), _MAX_WINDOW)
            deviation = energy - state[_MEAN]
            excess = deviation * sqrt(1.0 - 0.5 / window)  # corrects for the variance of the running mean
            jump = (energy - state[_ENERGY]) * sqrt(0.5 * beta) if self.is_discrete else 0.0
            diffusion = jump**2 if self.is_discrete else _compute_squared_gradient(quantities)
            observed = [observable(quantities) for observable in self.observables.values()]
            terms = [1.0, energy, excess, excess**2, diffusion, *observed]
            Sums("grouped", len(terms)).add_terms(where(is_counted, 1 + group, 0), terms)
            slot = minimum(1.0 + _SLOTS_PER_E_FOLD * log(stage_sweeps), _SLOT_COUNT - 1.0).cast_to(Kind.INT)
            Sums("by_time", 5).add_terms(where(is_counted, slot, 0), [1.0, excess, jump, excess**2, jump**2])
            state[_MEAN] = where(stage > 0, state[_MEAN] + deviation / window, energy)
            state[_ENERGY], state[_AGE], state[_SWEEPS] = energy, age * beta, stage_sweeps

    def compute_squared_deviations(self, sums: Arrays) -> Array:
        """Subtract each time slot's mean, because the energy drift common to all walkers is not a fluctuation."""
        slots = sums["by_time"][1:]
        count, linear, squared = np.split(slots[slots[:, 0] > 0], [1, 3], 1)
        return np.append((count - 1).sum(), (squared - linear**2 / count).sum(0))

    def compute_relaxation_time(
        self, sums: Array, deviations: Array, temperature: float, known_capacity: float
    ) -> float:
        """Return T C / D, eqs. (24) and (25). Exclude outlier groups, which may be relaxing from a high energy."""
        sums = sums[sums[:, _COUNT] > 0]
        magnitudes = sums[:, [_SQUARE, _DIFFUSION]] / sums[:, :1]
        inlier_sums = sums[(magnitudes <= _OUTLIER_FACTOR * np.median(magnitudes, 0)).all(1)].sum(0)
        (dof, squares, jumps), means = deviations, inlier_sums / inlier_sums[_COUNT]
        variance = known_capacity * temperature**2
        if np.isnan(variance):
            variance = min(squares / dof, means[_SQUARE] - means[_EXCESS] ** 2)
        diffusion = min(means[_DIFFUSION], jumps / dof if self.is_discrete else np.inf)
        return float(variance / (temperature * diffusion)) if diffusion > 0 else 0.0

    def compute_thermo_columns(
        self, stage_sums: Array, deviations: Array, temperature: Array, use_jackknife: bool
    ) -> Arrays:
        """Return (replicate, stage) columns: from all walkers, then, if `use_jackknife`, without each group."""
        groups, (dof, squares, jumps) = stage_sums.swapaxes(0, 1), deviations.T
        sums = groups.sum(0) - np.concatenate([0 * groups[:1], groups[: len(groups) * use_jackknife]])
        with np.errstate(divide="ignore", invalid="ignore"):
            means = np.moveaxis(sums / sums[..., :1], -1, 0)
            # The group sums include the common energy drift, so only the differences between replicates are used.
            variance, diffusion = means[_SQUARE] - means[_EXCESS] ** 2, means[_DIFFUSION]
            diffusion = np.maximum(jumps / dof + diffusion - diffusion[0], 0.0) if self.is_discrete else diffusion
            capacity = np.maximum(squares / dof + variance - variance[0], 0.0) / temperature**2
            rate = np.where(diffusion * capacity > 0, diffusion / (temperature * capacity), np.nan)
        columns = {"energy": means[_SUM], "heat_capacity": capacity}
        columns |= dict(zip(self.observables, means[_OBSERVED:], strict=True))
        return columns | {"diffusion": diffusion, "cooling_rate": rate}

    def get_final_energies(self, walker_states: Sequence[Arrays]) -> tuple[Array, Array]:
        """Return the indices and energies of the walkers in the last stage. Actors that exited earlier are excluded."""
        state = np.concatenate([buffers["cooling"] for buffers in walker_states])
        final_indices = np.flatnonzero(state[:, _STAGE] == state[:, _STAGE].max())
        return final_indices, state[final_indices, _ENERGY].astype(float)
