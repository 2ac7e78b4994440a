"""Compares the kernels' energy and forces with those of OpenMM's Reference platform."""

from typing import Any

import numpy as np
import openmm

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.models.molecule.atoms import Atoms
from raysample.models.molecule.unconstrained_energy import EnergyFunction

_POINT_COUNT = 2
_MAX_DISPLACEMENT = 0.003  # nm; a term that is zero in a symmetric or minimised structure must contribute
_RELATIVE_TOLERANCE = 1e-6  # in double precision the two agree to about 1e-9
_ABSOLUTE_TOLERANCE = 1e-3  # kJ/mol, and kJ/mol/nm


def _compute_reference(context: Any, positions: Array) -> tuple[float, Array]:
    context.setPositions(positions)
    state, units = context.getState(getEnergy=True, getForces=True), openmm.unit.md_unit_system
    energy, forces = state.getPotentialEnergy(), state.getForces(asNumpy=True)
    return energy.value_in_unit_system(units), forces.value_in_unit_system(units)


def compare_with_openmm(system: Any, compute_energies: EnergyFunction, structures: Array, atoms: Atoms) -> None:
    """Raise InputError unless `compute_energies` agrees with `system` near the first and last of `structures`."""
    points = structures[np.linspace(0, len(structures) - 1, _POINT_COUNT).astype(int)]
    points = points + np.random.default_rng(0).uniform(-_MAX_DISPLACEMENT, _MAX_DISPLACEMENT, points.shape)
    energies, gradients = compute_energies(points.reshape(_POINT_COUNT, -1))
    try:
        platform = openmm.Platform.getPlatformByName("Reference")
        context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
        references = [_compute_reference(context, positions) for positions in points]
    except openmm.OpenMMException as error:
        raise InputError(f"model: OpenMM cannot compute the energy of this System: {error}") from None
    for energy, gradient, (expected_energy, expected_forces) in zip(energies, gradients, references, strict=True):
        magnitudes = np.linalg.norm(expected_forces, axis=1)
        residuals = np.linalg.norm(gradient.reshape(-1, 3) + expected_forces, axis=1)
        ratios = residuals / (_ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * (magnitudes + np.median(magnitudes)))
        energy_tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(expected_energy)
        if not (abs(energy - expected_energy) <= energy_tolerance and ratios.max() <= 1):
            atom = int(ratios.argmax())
            raise InputError(
                f"model: near the starting structure, raysample computes an energy of {energy:.4f} kJ/mol and OpenMM "
                f"{expected_energy:.4f}; the forces on {atoms.labels[atom]} differ by {residuals[atom]:.3g} kJ/mol/nm. "
                "The System uses a force in a way that raysample does not support"
            )
