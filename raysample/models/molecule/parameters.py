"""A molecule's force field as plain arrays. Angles are in radians."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array

COULOMB = 138.93545764438198  # kJ/mol nm / e²
Entry = tuple[float, ...]  # atom indices, then parameters


class Solvent(NamedTuple):
    """The generalised Born model of Onufriev, Bashford and Case, with the ACE surface term."""

    charges: Array
    radii: Array
    offset_radii: Array
    scaled_radii: Array
    polynomial: tuple[float, float, float]  # of the screening integral, inside the tanh
    solute_coulomb: float  # Coulomb's constant over each dielectric constant
    solvent_coulomb: float
    inverse_debye_length: float
    surface_energy: float  # times 4 pi
    has_engulfed_term: bool = False  # whether the integral includes the shell around an atom inside another's sphere


@dataclass
class Parameters:
    masses: Array
    constraints: list[Entry] = field(default_factory=list)  # 2 atoms, length
    bonds: list[Entry] = field(default_factory=list)  # 2 atoms, length, k of k d²/2
    angles: list[Entry] = field(default_factory=list)  # 3 atoms, angle, k of k d²/2
    torsions: list[Entry] = field(default_factory=list)  # 4 atoms, n, phase, k of k (1 + cos(n angle - phase))
    impropers: list[Entry] = field(default_factory=list)  # 4 atoms, angle, k of k d², 1 if d wraps to [-pi, pi]
    map_torsions: list[Entry] = field(default_factory=list)  # 8 atoms, index in `maps`
    maps: list[Array] = field(default_factory=list)  # energies at [first angle, second angle], from 0
    solvents: list[Solvent] = field(default_factory=list)
    pairs: Array = field(init=False)  # [i, j] for i < j: the coefficients of 1/r, -1/r⁶ and 1/r¹²

    def __post_init__(self) -> None:
        self.pairs = np.zeros((len(self.masses), len(self.masses), 3))

    def list_constrained_bonds(self) -> list[Entry]:
        """List the constraints as (centre, end, length). The end has fewer constraints or, in a tie, less mass."""
        degrees = Counter(atom for entry in self.constraints for atom in entry[:2])
        return [
            (*sorted(pair, key=lambda atom: (degrees[atom], self.masses[int(atom)]), reverse=True), length)
            for *pair, length in self.constraints
        ]

    def list_chemical_bonds(self) -> list[tuple[int, int]]:
        """List the bonded pairs, excluding the Urey-Bradley terms that CHARMM lists as bonds."""
        pairs = {frozenset(entry[:2]) for entry in self.bonds + self.constraints}
        sides = {frozenset(side) for i, j, k, *_ in self.angles for side in ((i, j), (j, k))}
        outer_pairs = {frozenset((i, k)) for i, _, k, *_ in self.angles}
        return sorted((int(min(pair)), int(max(pair))) for pair in pairs - (outer_pairs - sides))


def split_entries(entries: list[Entry], atom_count: int, parameter_count: int) -> tuple[Array, Array]:
    table = np.array(entries, float).reshape(-1, atom_count + parameter_count)
    return table[:, :atom_count].astype(int), table[:, atom_count:]
