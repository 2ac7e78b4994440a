"""An energy function that lets an unconstrained minimiser satisfy the bond constraints."""

from collections.abc import Callable

import numpy as np

from raysample.arrays import Array
from raysample.models.molecule.parameters import Parameters, split_entries

_FORCE_CONSTANT = 1e5  # kJ/mol/nm². Any value is correct; one similar to the other terms' converges fastest.
EnergyFunction = Callable[[Array], tuple[Array, Array]]  # the energy and its gradient at each row of coordinates


def create_unconstrained_energy(energy_function: EnergyFunction, parameters: Parameters) -> EnergyFunction:
    """Create the energy with each constrained bond projected to its length, plus a harmonic penalty on the projection.

    No other term depends on those bond lengths, so the constraints hold exactly at every minimum.
    """
    atoms, lengths = split_entries(parameters.list_constrained_bonds(), 2, 1)
    centres, ends = atoms.T

    def compute_energy(points: Array) -> tuple[Array, Array]:
        positions = points.reshape(len(points), -1, 3).copy()
        bonds = positions[:, ends] - positions[:, centres]
        norms = np.linalg.norm(bonds, axis=2, keepdims=True)
        directions, stretches = bonds / norms, norms - lengths
        positions[:, ends] -= stretches * directions
        energy, gradients = energy_function(positions.reshape(points.shape))
        gradients = gradients.reshape(positions.shape)
        end_gradients = gradients[:, ends]
        transverse = end_gradients - directions * (directions * end_gradients).sum(2, keepdims=True)
        gradients[:, ends] = bond_gradients = transverse * lengths / norms + _FORCE_CONSTANT * stretches * directions
        np.add.at(gradients.swapaxes(0, 1), centres, (end_gradients - bond_gradients).swapaxes(0, 1))
        return energy + 0.5 * _FORCE_CONSTANT * (stretches**2).sum((1, 2)), gradients.reshape(points.shape)

    return compute_energy
