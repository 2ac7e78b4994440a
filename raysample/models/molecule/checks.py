"""Detects defects of an initial structure that the first steps of a run cannot relax."""

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.models.molecule.atoms import Atoms
from raysample.models.molecule.parameters import Parameters

_MIN_DISTANCE = 0.07  # nm between atoms that are not bonded
_MAX_STRETCH = 1.6  # ratio of a bond's length to its force-field length


def check_structure(location: str, positions: Array, atoms: Atoms, parameters: Parameters) -> None:
    def describe_pair(i: int, j: int) -> str:
        return f"{atoms.labels[i]} and {atoms.labels[j]} are {10 * distances[i, j]:.2f} Å apart"

    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    is_clash = np.triu(distances < _MIN_DISTANCE, 1)
    lengths = [
        (int(min(i, j)), int(max(i, j)), length) for i, j, length, *_ in parameters.constraints + parameters.bonds
    ]
    for i, j, _ in lengths:
        is_clash[i, j] &= distances[i, j] < _MIN_DISTANCE / 2
    for i, j in np.argwhere(is_clash):
        raise InputError(
            f"{location}: atoms clash: {describe_pair(i, j)}. Move them apart, or minimise the structure's energy first"
        )
    bonded = set(parameters.list_chemical_bonds())
    for i, j, length in lengths:
        if (i, j) in bonded and not length / _MAX_STRETCH < distances[i, j] < length * _MAX_STRETCH:
            raise InputError(
                f"{location}: {describe_pair(i, j)}, and their bond is {10 * length:.2f} Å long. "
                "Repair the structure; a chain must have no gaps or end with TER, and a System must "
                "list the same atoms in the same order"
            )
