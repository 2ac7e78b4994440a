"""Detects two mistakes in CVs and restraints: radians for degrees, and PDB serial numbers for indices."""

import math
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.lanes import Value
from raysample.models.molecule.atoms import Atoms
from raysample.space.expressions import Expression, Quantities

_MAX_RADIANS = 6.5  # 2 pi, rounded up as a user might
_MAX_RADIAN_SPAN = 7.0


def _is_near_multiple(value: float, unit: float, relative_tolerance: float) -> bool:
    return value != 0 and math.isclose(value, round(value / unit) * unit, rel_tol=relative_tolerance)


def check_range_in_degrees(key: str, low: float, high: float, start_values: Array) -> None:
    """Reject a range of a few degrees near 0, unless it contains a start value and no bound is a multiple of pi/2."""
    if max(abs(low), abs(high)) > _MAX_RADIANS or high - low > _MAX_RADIAN_SPAN:
        return
    contains_start = ((low <= start_values) & (start_values <= high)).any()
    if not contains_start or any(_is_near_multiple(bound, math.pi / 2, 0.05) for bound in (low, high)):
        raise InputError(
            f"{key}: min={low:g}, max={high:g} look like radians, but angles are in degrees, and this one starts at "
            f"{start_values[0]:.1f}. Write min={math.degrees(low):.0f}, max={math.degrees(high):.0f}"
        )


def check_value_in_degrees(key: str, value: float) -> None:
    if abs(value) <= _MAX_RADIANS and _is_near_multiple(value, math.pi / 6, 0.01):
        raise InputError(
            f"{key}: {value:g} looks like radians, but angles are in degrees. Write {math.degrees(value):.0f}"
        )


def _is_bonded_term(atoms: Atoms, indices: Sequence[int]) -> bool:
    """Whether the atoms form a chain of bonds, or an improper torsion: one atom bonded to the three others."""
    is_chain = all(second in atoms.neighbours[first] for first, second in pairwise(indices))
    return is_chain or any(len(atoms.neighbours[centre] & set(indices)) == 3 for centre in indices)


def _check_indices(atoms: Atoms, numbers: Sequence[Any]) -> None:
    if not all(type(number) is int for number in numbers) or _is_bonded_term(atoms, numbers):
        return
    for indices in (list(map(atoms.find_serial, numbers)), [number - 1 for number in numbers]):
        if min(indices) >= 0 and _is_bonded_term(atoms, indices):
            actual, intended = ([atoms.labels[index] for index in group] for group in (numbers, indices))
            raise InputError(
                f"{list(numbers)} look like PDB serial numbers, but atoms count from 0. As indices they are {actual}, "
                f"which are not bonded in sequence. Write {indices} for {intended}, or give the atoms by name"
            )


def check_atom_indices(formula: Expression, quantities: Quantities, atoms: Atoms) -> None:
    """Reject each angle and dihedral in `formula` whose atoms are bonded only if its numbers are serial numbers."""

    def call_checked(name: str, *arguments: Any) -> Value:
        value: Value = quantities[name](*arguments)
        _check_indices(atoms, arguments)
        return value

    functions = {name: partial(call_checked, name) for name in ("angle()", "dihedral()")}
    formula(ChainMap(functions, quantities))  # type: ignore[arg-type]
