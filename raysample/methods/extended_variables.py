"""The extended system (eABF): a spring couples each CV to an extended variable, on which the bias acts."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.lanes import Value, gradient, parameter, sum_terms
from raysample.models.base import ContinuousModel
from raysample.models.mean_force import MeanForce
from raysample.space.coordinates import Coordinate
from raysample.space.expressions import Quantities
from raysample.space.variables import Variable

_COUPLING_WIDTH = 0.7  # bins: the thermal RMS distance between a CV and its extended variable


def needs_extended_variables(mean_force: MeanForce, is_requested: bool | None) -> bool:
    """`is_requested` is the setting `method.extended`."""
    if mean_force.failure_reason and is_requested is False:
        raise InputError(f"method.extended: the mean force cannot be had directly, because {mean_force.failure_reason}")
    return bool(mean_force.failure_reason or is_requested)


class ExtendedVariables:
    def __init__(self, model: ContinuousModel, variables: Sequence[Variable], min_width: float = 1.0) -> None:
        """`min_width` is in bins, and applies to the CVs whose springs are limited by a fixed step."""
        self._model, self._variables = model, variables
        points = model.create_initial_states(64, np.random.default_rng(0))
        points += 1e-3 * np.random.default_rng(1).normal(size=points.shape)  # initial states are often symmetric
        self.coordinates, self.coupling_widths = (
            {},
            [_COUPLING_WIDTH * variable.compute_coupling_width(min_width) for variable in variables],
        )
        for variable in variables:
            slopes = gradient(variable.compute_value(model.formulae), model.symbols)
            inverse_mass = sum_terms(
                slope**2 / coordinate.mass for slope, coordinate in zip(slopes, model.coordinates, strict=True)
            )
            axis, mass = (
                variable.axis,
                1 / float(np.clip(np.nanmedian(model.evaluate_formula(inverse_mass, points)), 1e-4, 1e8)),
            )
            mass = 1 / variable.kinetics.inverse_mass if variable.kinetics else mass
            periodic_coordinate = Coordinate(axis.low, axis.high, True, mass)
            self.coordinates[f"anchor of {axis.name}"] = (
                periodic_coordinate if axis.is_periodic else Coordinate(mass=mass)
            )

    def compute_initial_values(self, positions: Array) -> list[Array]:
        return [
            self._model.evaluate_formula(variable.compute_value(self._model.formulae), positions)
            for variable in self._variables
        ]

    def get_values(self, quantities: Quantities) -> list[Value]:
        return [quantities[name] for name in self.coordinates]

    def compute_displacements(self, quantities: Quantities) -> list[Value]:
        """Return the displacement of each extended variable from its CV, in bins."""
        pairs = zip(self.get_values(quantities), self._variables, strict=True)
        return [
            variable.axis.compute_separation(extended_value, variable.compute_value(quantities))
            for extended_value, variable in pairs
        ]

    def compute_spring_energy(self, quantities: Quantities) -> Value:
        """Return the total energy of the springs, in kT."""
        return 0.5 * sum_terms(
            displacement * force
            for displacement, force in zip(
                self.compute_displacements(quantities), self.compute_forces(quantities), strict=True
            )
        )

    def compute_forces(self, quantities: Quantities) -> list[Value]:
        """Return the spring forces in kT per bin. Their means are the free-energy slopes of the extended variables."""
        return [
            displacement * parameter(width**-2)
            for displacement, width in zip(self.compute_displacements(quantities), self.coupling_widths, strict=True)
        ]
