"""The step size of molecular dynamics, and its discretisation error in free energies."""

import math
from typing import NamedTuple

import numpy as np

from raysample.errors import InputError
from raysample.models.molecule.parameters import Parameters, split_entries

_MAX_STANDARD_STEP = 0.002  # ps
_SAFE_PHASE, _MAX_PHASE = 0.7, 1.4  # radians of the fastest bond's oscillation in a step; at 2 it would diverge
_STANDARD_STEP_ERROR = 0.01  # kT. `benchmarks/molecules.py steps` measures the RMS errors below it.
# The error grows as step**2, and the time to a target as 1 / (step * (target**2 - error**2)), which this minimises.
_OPTIMAL_ERROR_FRACTION = 5**-0.5
_MAX_ERROR_FRACTION = 0.9  # of the target; the time is then five times that without a step error


class MolecularStep(NamedTuple):
    size: float  # ps
    error: float  # kT


def select_step(parameters: Parameters, requested_step: float | None, target_error: float, kT: float) -> MolecularStep:
    """`target_error` is in kT, or zero if there is none."""
    atoms, coefficients = split_entries(parameters.bonds, 2, 2)
    max_frequency = math.sqrt(np.max(coefficients[:, 1] * (1 / parameters.masses[atoms]).sum(1), initial=1e-6))
    standard_step = min(_MAX_STANDARD_STEP, float(f"{_SAFE_PHASE / max_frequency:.1g}"))
    error_ratio = min(_OPTIMAL_ERROR_FRACTION * target_error / _STANDARD_STEP_ERROR, 1.0) or 1.0
    default_step = float(f"{standard_step * math.sqrt(error_ratio):.2g}")
    size = requested_step or default_step
    if size * max_frequency > _MAX_PHASE:
        raise InputError(f"dynamics.step: {size:g} ps is too long for this molecule's bonds; use {default_step:g}")
    error = _STANDARD_STEP_ERROR * (size / standard_step) ** 2
    if error > _MAX_ERROR_FRACTION * target_error > 0:
        raise InputError(
            f"dynamics.step: {size:g} ps may leave an error of {error * kT:.2g} kJ/mol, too large for stop.error = "
            f"{target_error * kT:g}. Omit the step, which selects {default_step:g} ps, or raise stop.error"
        )
    return MolecularStep(size, error)
