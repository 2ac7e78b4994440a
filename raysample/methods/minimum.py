"""Tracking of the minimum-energy state that the walkers have sampled, for all methods."""

from collections.abc import Iterator

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.lanes import Local, PerWalker, is_any_lane_set, parallel, when, where
from raysample.models.base import DiscreteModel, Model
from raysample.space.expressions import COORDINATES_KEY, Quantities

MIN_ENERGY_KEY, MIN_STATE_KEY = "lowest_energy", "lowest_state"
_MAX_COPIED_COORDINATES = 8  # more do not fit in registers, and a local copy would only occupy the cache


def track_minimum(sweeps: Iterator[Quantities], model: Model) -> Iterator[Quantities]:
    """Kernel code: store a walker's energy and state if it ends a sweep below its `MIN_ENERGY_KEY` value.

    The actor sets `MIN_ENERGY_KEY` to the minimum over all its walkers, so such an update is rare.
    """
    min_energy = PerWalker(MIN_ENERGY_KEY)
    if isinstance(model, DiscreteModel):
        sites, min_state = model.declare_sites(), model.declare_sites(MIN_STATE_KEY)
    else:
        min_state = PerWalker(MIN_STATE_KEY, len(model.labels), in_place=len(model.labels) > _MAX_COPIED_COORDINATES)
    for quantities in sweeps:
        is_lower = quantities["energy"] < min_energy.value
        min_energy.value = where(is_lower, quantities["energy"], min_energy.value)
        state = sites if isinstance(model, DiscreteModel) else quantities[COORDINATES_KEY]
        if isinstance(state, Local):
            with when(is_any_lane_set(is_lower)):
                for index in parallel(len(state)):
                    min_state[index] = where(is_lower, state[index], min_state[index])
        else:  # the values are in registers, so a branch would cost more than it saves
            for column, value in enumerate(state):
                min_state[column] = where(is_lower, value, min_state[column])
        yield quantities


def select_min_energy_state(first: Array | None, second: Array | None) -> Array | None:
    """Return the row, an energy followed by a state, that has the lower energy. A tie returns `first`."""
    return first if second is None or (first is not None and first[0] <= second[0]) else second


class EnergyMinimizer:
    """Minimizes the energy of a state locally. The result is cached, because most checkpoints repeat the state."""

    def __init__(self) -> None:
        self._cached_result: tuple[Model, Array, Array] | None = None

    def __call__(self, model: Model, row: Array) -> Array:
        cached = self._cached_result
        if cached is None or cached[0] is not model or cached[1] is not row:
            cached = self._cached_result = model, row, model.minimize_energy(row[None, 1:])[0]
        return cached[2]


def create_minimum_table(model: Model, row: Array) -> Arrays:
    """Return the columns of `export minimum` for `row`, an energy followed by a state."""
    if isinstance(model, DiscreteModel):
        return {"energy": row[:1], "s": row[1:].astype(np.int32)}
    return dict(zip(["energy", *model.labels], row[:, None], strict=True))
