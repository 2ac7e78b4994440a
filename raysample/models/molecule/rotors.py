"""The mean force along dihedrals, from the torque about their bonds.

Rotating all atoms on one side of a bond preserves volumes, lengths and angles. The torque therefore has no geometric
term and no noise from stiff bonds.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raysample.lanes import Value, parameter, rsqrt
from raysample.models.mean_force import MeanForce
from raysample.models.molecule.atoms import Atoms
from raysample.models.molecule.conformation import GeometricCv
from raysample.models.molecule.geometry import compute_displacement, cross, dot
from raysample.models.terms import Field, Rows, Sites, Terms
from raysample.space.expressions import Quantities
from raysample.space.grid import Axis

TORQUE = "the torque about a bond"  # key of a quantity that is a function of a Rotor; not valid in expressions
_MAX_SAFE_BIAS = 80.0  # kJ/mol. More could flip peptide bonds and invert chiral centres, unless the CVs are rotors.
_MAX_RESOLVED_BIN_WIDTH = 30.0  # degrees; no force field has a steep energy increase within such a bin


class Rotor(NamedTuple):
    near_atom: int
    far_atom: int
    rotating_atoms: list[int]

    def record_torque(self, positions: Field, gradients: Field) -> Value:
        """Kernel code: the derivative of the energy with respect to the rotation, per degree."""
        pivot = positions.read_atom(self.far_atom)
        axis = compute_displacement(positions.read_atom(self.near_atom), pivot)

        def compute_moment(sites: Sites, constants: list[Value]) -> Value:
            return dot(axis, cross(compute_displacement(pivot, sites[0]), sites[0][3:]))

        atoms = np.array(self.rotating_atoms)[:, None]
        moments = Terms(Rows(atoms, np.ones(atoms.shape)), compute_moment).record_sum([positions, gradients])
        return moments * rsqrt(dot(axis, axis)) * (math.pi / 180)


class TorqueMeanForce(MeanForce):
    """`cvs` has the geometric definition of each CV, or None for any other expression."""

    is_complete = True

    def __init__(self, atoms: Atoms, cvs: Sequence[GeometricCv | None], axes: Sequence[Axis]) -> None:
        self._axes, self._rotors = axes, _find_rotors(atoms, cvs)
        self.failure_reason = None if self._rotors else "the CVs are not all dihedrals about different rotatable bonds"
        self.is_resolved = all(axis.bin_width <= _MAX_RESOLVED_BIN_WIDTH for axis in axes)
        self.max_safe_bias = math.inf if self._rotors else _MAX_SAFE_BIAS

    def record_forces(self, quantities: Quantities, kT: float) -> list[Value]:
        pairs = zip(self._rotors or (), self._axes, strict=True)
        return [quantities[TORQUE](rotor) * parameter(axis.bin_width / kT) for rotor, axis in pairs]


def _find_rotors(atoms: Atoms, cvs: Sequence[GeometricCv | None]) -> list[Rotor] | None:
    """Find, for each of `cvs`, a bond rotation that changes only that CV. None if any CV has no such rotation."""
    quadruples = []
    for cv in cvs:
        if cv is None or cv.kind != "dihedral" or any(len(group) > 1 for group in cv.groups):
            return None
        quadruples.append([group[0] for group in cv.groups])
    rotors = []
    for quadruple in quadruples:
        first, near, far, last = quadruple
        rotating = atoms.find_rotating_atoms(near, far)
        if rotating is None or first in rotating or last not in rotating:
            return None
        off_axis = (set(other) - {near, far} for other in quadruples if other is not quadruple)
        if any(indices & rotating and indices - rotating for indices in off_axis):
            return None
        rotors.append(Rotor(near, far, sorted(rotating)))
    return rotors
