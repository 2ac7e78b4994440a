"""A barrier that keeps each amide bond cis or trans at any temperature.

It is zero within 45 degrees of a planar amide, so it changes no local minimum of an unstrained molecule.
"""

from collections.abc import Collection, Iterator

import numpy as np

from raysample.arrays import Array
from raysample.lanes import Value, evaluate_values, maximum, variable
from raysample.models.molecule.atoms import Atoms
from raysample.models.molecule.geometry import compute_torsion
from raysample.models.terms import Rows, Sites, Terms

_BARRIER_HEIGHT = 30.0  # kT
_MIN_SQUARED_COSINE = 0.5  # of a dihedral at which the barrier is zero
_STIFFNESS = _BARRIER_HEIGHT / _MIN_SQUARED_COSINE**2


def _find_amide_dihedrals(atoms: Atoms) -> Iterator[list[int]]:
    """For each amide bond C-N: a substituent of C, then C, N and a substituent of N, as in CA-C-N-CA."""
    elements, neighbours = atoms.elements, atoms.neighbours
    for carbon in (atom for atom in range(len(atoms)) if elements[atom] == "C" and len(neighbours[atom]) == 3):
        oxygens = {atom for atom in neighbours[carbon] if elements[atom] == "O" and len(neighbours[atom]) == 1}
        for nitrogen in (atom for atom in neighbours[carbon] if elements[atom] == "N" and len(oxygens) == 1):
            if substituents := [atom for atom in neighbours[nitrogen] - {carbon} if elements[atom] != "H"]:
                yield [min(neighbours[carbon] - oxygens - {nitrogen}), carbon, nitrogen, min(substituents)]


def _compute_barrier(sites: Sites, constants: list[Value]) -> Value:
    dihedral = compute_torsion(*sites)
    depth = maximum(_MIN_SQUARED_COSINE - dihedral.cos**2, 0.0)
    return dihedral.attach_gradient(_STIFFNESS * depth**2, 4 * _STIFFNESS * depth * dihedral.cos * dihedral.sin)


def _compute_cosines(dihedrals: Array, structures: Array) -> Array:
    """Return the cosines as a (structure, dihedral) array."""
    sites = [[variable() for _ in range(3)] for _ in range(4)]
    inputs = {
        symbol: structures[:, column, axis]
        for site, column in zip(sites, dihedrals.T, strict=True)
        for axis, symbol in enumerate(site)
    }
    return evaluate_values([compute_torsion(*sites).cos], inputs)[0]


def create_amide_barriers(atoms: Atoms, structures: Array, free_bonds: Collection[frozenset[int]]) -> Terms:
    """Create barriers in kT, except for `free_bonds` and bonds twisted in any of `structures` (strained rings)."""
    rows = [row for row in _find_amide_dihedrals(atoms) if frozenset(row[1:3]) not in free_bonds]
    dihedrals = np.array(rows, int).reshape(-1, 4)
    dihedrals = dihedrals[(_compute_cosines(dihedrals, structures) ** 2 > _MIN_SQUARED_COSINE).all(0)]
    return Terms(Rows(dihedrals, np.zeros((len(dihedrals), 0))), _compute_barrier)
