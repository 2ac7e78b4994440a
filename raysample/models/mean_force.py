"""The instantaneous force along CVs, whose conditional mean is the gradient of the free energy."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raysample.lanes import Value, gradient, parameter, sum_terms
from raysample.space.exponentials import list_effective_nodes
from raysample.space.expressions import COORDINATES_KEY, Quantities
from raysample.space.variables import Variable

if TYPE_CHECKING:
    from raysample.models.base import ContinuousModel

# The geometric term needs one derivative per coordinate that a nonlinear CV depends on, and a matrix inversion.
_MAX_NONLINEAR_COORDINATES, _MAX_NONLINEAR_CVS = 12, 6
_DISCONTINUOUS_OPS = {"where", "floor", "rint", "atan2", "convert"}
_NONSMOOTH_OPS = {"where", "floor", "rint", "convert", "abs", "min", "max"}


class MeanForce(ABC):
    """A model's estimator of the force along a set of CVs."""

    failure_reason: str | None  # why `record_forces` would be incorrect or too expensive
    is_complete: bool  # whether the force determines the CVs' density, with no discontinuity inside a bin
    is_resolved = False  # whether the bins are also narrow enough to resolve every steep increase in energy
    max_safe_bias = math.inf  # in energy units; a larger bias would distort the model

    @abstractmethod
    def record_forces(self, quantities: Quantities, kT: float) -> list[Value]:
        """Kernel code: the force along each CV, in kT per bin."""


class DerivedMeanForce(MeanForce):
    """Computes the force from the gradients of the energy and of the CVs."""

    def __init__(self, model: ContinuousModel, variables: Sequence[Variable]) -> None:
        self._variables = variables
        nonlinear = [variable for variable in variables if variable.coordinate_index is None]
        if len(nonlinear) > _MAX_NONLINEAR_CVS:
            self.failure_reason = f"more than {_MAX_NONLINEAR_CVS} CVs are not plain coordinates"
        else:
            self.failure_reason = next(
                filter(None, (_find_failure_reason(model, variable) for variable in nonlinear)), None
            )
        jump_ops = _DISCONTINUOUS_OPS & model.find_operations(model.formulae["energy"])
        self.is_complete = not jump_ops and all(_has_continuous_density(model, variable) for variable in variables)

    def record_forces(self, quantities: Quantities, kT: float) -> list[Value]:
        variables, x = self._variables, list(quantities[COORDINATES_KEY])
        cv_inputs = [x[variable.coordinate_index] for variable in variables if variable.coordinate_index is not None]
        if len(cv_inputs) == len(variables):  # the recording time of the general form is cubic in the CV count
            derivatives = zip(gradient(quantities["energy"], cv_inputs), variables, strict=True)
            return [derivative * parameter(variable.axis.bin_width / kT) for derivative, variable in derivatives]
        values_in_bins = [
            variable.compute_value(quantities) * parameter(1 / variable.axis.bin_width) for variable in variables
        ]
        return _compute_local_mean_force(quantities["energy"] * parameter(1 / kT), values_in_bins, x)


def _compute_local_mean_force(potential: Value, values: Sequence[Value], x: Sequence[Value]) -> list[Value]:
    """Compute v·∇U - ∇·v for each CV, where the field v increases only that CV, at unit rate."""
    fields = [gradient(value, x) for value in values]
    gram = [[sum_terms(p * q for p, q in zip(a, b, strict=True)) for b in fields] for a in fields]
    rows = [[*products, *field] for products, field in zip(gram, fields, strict=True)]
    for pivot in range(len(rows)):  # Gauss-Jordan elimination; the Gram matrix is positive definite
        inverse = 1.0 / rows[pivot][pivot]
        pivot_row = [entry * inverse for entry in rows[pivot]]
        rows = [[entry - row[pivot] * element for entry, element in zip(row, pivot_row, strict=True)] for row in rows]
        rows[pivot] = pivot_row
    potential_gradient = gradient(potential, x)
    return [
        sum_terms(
            v * element - gradient(v, [coordinate])[0]
            for v, element, coordinate in zip(row[len(rows) :], potential_gradient, x, strict=True)
        )
        for row in rows
    ]


def _find_failure_reason(model: ContinuousModel, variable: Variable) -> str | None:
    nodes = set(list_effective_nodes(variable.compute_value(model.formulae)))
    inputs = [axis for axis, symbol in zip(model.coordinates, model.symbols, strict=True) if symbol in nodes]
    conditions = {
        "depends on coordinates with walls": any(axis.boundary == "walls" for axis in inputs),
        "is not smooth": any(node.op in _NONSMOOTH_OPS for node in nodes),
        "depends on an energy of many terms": model.formulae["energy"] in nodes and not model.has_second_derivatives,
        f"depends on more than {_MAX_NONLINEAR_COORDINATES} coordinates": len(inputs) > _MAX_NONLINEAR_COORDINATES,
    }
    return next((f"{variable.axis.name} {reason}" for reason, is_true in conditions.items() if is_true), None)


def _has_continuous_density(model: ContinuousModel, variable: Variable) -> bool:
    """Whether `variable` is a coordinate whose density has no wall or artificial periodic boundary inside a bin."""
    if variable.coordinate_index is None:
        return False
    if (axis := variable.axis).is_periodic:
        return model.coordinates[variable.coordinate_index].is_periodic
    (low, high), tolerance = variable.value_bounds, 1e-6 * axis.bin_width
    return low - tolerance <= axis.low and axis.high <= high + tolerance
