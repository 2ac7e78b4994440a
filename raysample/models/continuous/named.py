"""Base classes of the models with user-named coordinates."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raysample.errors import InputError
from raysample.lanes import Local, Value, parameter
from raysample.lanes.numpy_support import wrap_object_array
from raysample.limits import MAX_COORDINATES
from raysample.models.base import ContinuousModel, ModelSettings, Move
from raysample.models.continuous.energy import Energy
from raysample.models.lazy import LazyQuantities, QuantityFactory
from raysample.space.coordinates import CoordinateSettings
from raysample.space.expressions import Quantities
from raysample.space.settings import Name, Number


class NamedSettings(ModelSettings):
    coordinates: dict[Name, CoordinateSettings] = {}
    parameters: dict[Name, Number] = {}


class NamedModel(ContinuousModel):
    """Its `factories` compute the energy and any other quantities from the coordinates and the parameters."""

    def __init__(self, settings: NamedSettings, factories: Mapping[str, QuantityFactory]) -> None:
        count = sum(math.prod(group.shape) for group in settings.coordinates.values())
        if not 1 <= count <= MAX_COORDINATES:
            raise InputError(f"model.coordinates: give at least 1 and at most {MAX_COORDINATES:,}, not {count:,}")
        labels = [
            f"{name}{list(index) or ''}"
            for name, group in settings.coordinates.items()
            for index in np.ndindex(*group.shape)
        ]
        super().__init__(
            [axis for group in settings.coordinates.values() for axis in group.create_coordinates()], labels
        )
        if duplicates := settings.coordinates.keys() & settings.parameters.keys():
            raise InputError(f"model: {duplicates.pop()!r} is both a coordinate and a parameter")
        self._shapes = {name: group.shape for name, group in settings.coordinates.items()}
        self.parameters = {name: parameter(number) for name, number in settings.parameters.items()}
        self._factories, arguments = factories, self.bind_names(self.symbols, self.parameters)
        self._energy = Energy(factories["energy"](arguments), self.symbols)
        self.formulae = LazyQuantities(arguments | {"energy": self._energy.formula}, factories)
        self.has_second_derivatives = not self._energy.term_sums
        self._check_periods()

    def bind_names(self, x: Sequence[Value] | Sequence[float], parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Map names to the `parameters` and to the coordinate groups of `x`, each in its declared shape."""
        names, offset = dict(parameters), 0
        for name, shape in self._shapes.items():
            count = math.prod(shape)
            names[name] = wrap_object_array(np.array(x[offset : offset + count]).reshape(shape)) if shape else x[offset]
            offset += count
        return names

    def compute_quantities(self, x: Sequence[Value]) -> Quantities:
        return LazyQuantities(
            self.bind_names(x, self.parameters), {**self._factories, "energy": lambda _: self._energy.record_energy(x)}
        )

    def find_operations(self, formula: Value) -> set[str]:
        operations = super().find_operations(formula)
        return operations | self._energy.operations if "call" in operations else operations

    def create_move_evaluator(self, x: Local) -> Callable[[Value | int, Value], Move]:
        if not self._energy.has_local_moves:
            return super().create_move_evaluator(x)
        evaluate_energy = self._energy.create_move_evaluator(x)

        def evaluate_move(site: Value | int, old_value: Value) -> Move:
            energy, commit = evaluate_energy(site, old_value)
            arguments = self.bind_names(list(x.get_prefix(len(self.coordinates))), self.parameters) | {"energy": energy}
            return Move(LazyQuantities(arguments, self._factories), commit)

        return evaluate_move

    def _check_periods(self) -> None:
        """Reject an energy that is discontinuous at a periodic boundary: the forces would omit that jump."""
        periodic_axes = [(column, axis) for column, axis in enumerate(self.coordinates) if axis.is_periodic]
        if not periodic_axes:
            return
        endpoints = np.tile(self.create_initial_states(4, np.random.default_rng(0)), (len(periodic_axes), 2, 1, 1))
        for pair, (column, axis) in zip(endpoints, periodic_axes, strict=True):
            pair[0, :, column], pair[1, :, column] = axis.low, axis.high
        energies = self.evaluate_formula(self.formulae["energy"], endpoints.reshape(-1, len(self.coordinates))).reshape(
            endpoints.shape[:3]
        )
        for (low, high), (column, axis) in zip(energies, periodic_axes, strict=True):
            if (abs(high - low) > 1e-3 * (1 + abs(low))).any():
                raise InputError(
                    f"model.coordinates.{self.labels[column]}: it is periodic, but the energy differs between "
                    f"{axis.low:g} and {axis.high:g}"
                )
