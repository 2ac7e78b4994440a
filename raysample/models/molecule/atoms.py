"""Selects atoms by index or name, and queries the bond graph."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from raysample.errors import InputError, format_suggestion

_ELEMENT_PATTERN = re.compile(r"([A-Z]|\[!?[A-Z]+\])\*")
_MAX_LISTED_ATOMS = 6


def _matches_spellings(pattern: str, spellings: Sequence[str]) -> bool:
    """Whether any of `spellings` matches. A `pattern` with [!...] that excludes one spelling excludes all."""

    def matches_any(pattern: str) -> bool:
        return any(fnmatchcase(spelling.upper(), pattern) for spelling in spellings)

    return matches_any(pattern) and not ("[!" in pattern and matches_any(pattern.replace("[!", "[")))


class Atom(NamedTuple):
    chain: str
    residue: str
    residue_number: str
    name: str  # as in the PDB file
    standard_name: str  # as normalised by OpenMM
    serial: str
    element: str  # its symbol, or "" if unknown

    def matches_pattern(self, pattern: str, by_element: bool = True) -> bool:
        """With `by_element`, a name such as "C*" or "[!H]*" selects by the element, however the atom is named."""
        *qualifiers, name = (field.strip() for field in pattern.upper().split(":"))
        chain, residue = ["*", "*", *qualifiers][-2:]
        names = [self.name, self.standard_name]
        if set(name) & set("*?["):
            names.append(re.sub(r"^(\d+)(.*)", r"\2\1", self.name))  # 1HB is an older spelling of HB1
        if by_element and self.element and _ELEMENT_PATTERN.fullmatch(name):
            names = [self.element if len(self.element) == 1 else "-"]  # chlorine is not in "C*", and is in "[!C]*"
        criteria = (
            (chain, [self.chain]),
            (residue, [self.residue_number, self.residue, self.residue + self.residue_number]),
            (name, names),
        )
        return len(qualifiers) <= 2 and all(_matches_spellings(field, spellings) for field, spellings in criteria)


class Atoms:
    def __init__(self, atoms: Sequence[Atom], bonds: Sequence[tuple[int, int]]) -> None:
        self._atoms = atoms
        self.elements = [atom.element for atom in atoms]
        short_labels = [f"{atom.residue}{atom.residue_number}:{atom.name}" for atom in atoms]
        self._needs_chain_ids = len({(a.chain, a.residue_number) for a in atoms}) > len(
            {a.residue_number for a in atoms}
        )
        labels = [f"{a.chain}:" * self._needs_chain_ids + label for a, label in zip(atoms, short_labels, strict=True)]
        label_counts = Counter(labels)
        self.labels = [label + f"#{index}" * (label_counts[label] > 1) for index, label in enumerate(labels)]
        self.neighbours: list[set[int]] = [set() for _ in atoms]
        for first, second in bonds:
            self.neighbours[first].add(second)
            self.neighbours[second].add(first)

    def __len__(self) -> int:
        return len(self._atoms)

    def select_indices(self, selector: Any) -> list[int]:
        """Resolve `selector` to atom indices. It is an index, a name, a pattern, or a list of those."""
        if isinstance(selector, list | tuple) and selector:
            return sorted({atom for item in selector for atom in self.select_indices(item)})
        if type(selector) is int:
            if not 0 <= selector < len(self):
                raise InputError(
                    f"there is no atom {selector}; atoms count from 0 to {len(self) - 1}, unlike PDB serial numbers"
                )
            return [selector]
        if not isinstance(selector, str):
            raise InputError(f"{selector!r} names no atoms; give an index, a name like {self.labels[0]!r}, or a list")
        indices = [
            index
            for index, atom in enumerate(self._atoms)
            if atom.matches_pattern(selector) or self.labels[index] == selector
        ]
        if not indices and "[!" not in selector:  # the letter in "M*" may not be an element of any atom
            indices = [
                index for index, atom in enumerate(self._atoms) if atom.matches_pattern(selector, by_element=False)
            ]
        if not indices:
            raise InputError(f"no atom matches {selector!r}. {format_suggestion(selector, self.labels)}")
        if len(indices) > 1 and not set(selector) & set("*?["):
            first, second = (self.labels[index] for index in indices[:2])
            raise InputError(
                f"{selector!r} could be {first!r} or {second!r}; give one of those names, or use * to select a group"
            )
        return indices

    def find_serial(self, serial: int) -> int:
        """The index of the atom with this PDB serial number, or -1."""
        return next((index for index, atom in enumerate(self._atoms) if atom.serial == str(serial)), -1)

    def describe_group(self, indices: Sequence[int]) -> str:
        labels = [self.labels[index] for index in indices]
        if len(labels) > _MAX_LISTED_ATOMS:
            return f"[{len(labels)} atoms: {', '.join(labels[:3])}, ..., {labels[-1]}]"
        return labels[0] if len(labels) == 1 else f"[{', '.join(labels)}]"

    def find_rotating_atoms(self, near: int, far: int) -> set[int] | None:
        """Find the atoms that rotate with `far` about its bond to `near`. None if unbonded or in a ring."""
        if far not in self.neighbours[near]:
            return None
        visited, frontier = {far}, self.neighbours[far] - {near}
        while frontier:
            visited |= frontier
            frontier = {neighbour for atom in frontier for neighbour in self.neighbours[atom]} - visited
        return None if near in visited else visited

    def _find_neighbour(self, atom: int, name: str) -> int | None:
        return next((i for i in sorted(self.neighbours[atom]) if self._atoms[i].standard_name == name), None)

    def find_backbone_dihedrals(self) -> Iterator[tuple[str, list[int]]]:
        """Yield the name and atom indices of each phi and psi. The name ends with the residue number."""
        for alpha_carbon, atom in enumerate(self._atoms):
            nitrogen, carbon = self._find_neighbour(alpha_carbon, "N"), self._find_neighbour(alpha_carbon, "C")
            if atom.standard_name == "CA" and nitrogen is not None and carbon is not None:
                suffix = (atom.residue_number + f"_{atom.chain}" * self._needs_chain_ids).replace("-", "_")
                if (previous_carbon := self._find_neighbour(nitrogen, "C")) is not None:
                    yield f"phi{suffix}", [previous_carbon, nitrogen, alpha_carbon, carbon]
                if (next_nitrogen := self._find_neighbour(carbon, "N")) is not None:
                    yield f"psi{suffix}", [nitrogen, alpha_carbon, carbon, next_nitrogen]
