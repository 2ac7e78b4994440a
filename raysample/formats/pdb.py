"""Reads and formats PDB lines. A run's coordinates are substituted into them, so exporting needs no OpenMM."""

from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.limits import MAX_ATOMS

ANGSTROM = 0.1
_WATERS = {"HOH", "WAT", "H2O", "SOL", "DOD", "TIP", "TIP3", "TIP4", "TP3", "SPC", "T3P", "T4P"}


def is_atom(line: str) -> bool:
    return line.startswith(("ATOM  ", "HETATM"))


class PdbTemplate(NamedTuple):
    lines: tuple[str, ...]  # the ATOM, HETATM and TER records of the first model, and the CONECT records

    @property
    def atom_lines(self) -> list[str]:
        return list(filter(is_atom, self.lines))

    @property
    def atom_names(self) -> list[str]:
        return [line[12:16].strip() for line in self.atom_lines]

    def format_model(self, positions: Array) -> list[str]:
        """Return the lines of one model, with the atom coordinates replaced by `positions`."""
        points = iter(positions / ANGSTROM)
        return [
            line[:30] + "".join(f"{x:8.3f}" for x in next(points)) + line[54:] if is_atom(line) else line
            for line in self.lines
            if not line.startswith("CONECT")
        ]

    @property
    def bond_lines(self) -> list[str]:
        return [line for line in self.lines if line.startswith("CONECT")]


def read_structures(text: str, path: str) -> tuple[PdbTemplate, Array]:
    """The positions are (model, atom, 3), in nm. Of an atom with alternative locations, the first is kept."""
    models: list[list[str]] = [[]]
    points, bonds, seen_atoms, atom_count = [], [], set(), 0
    for line_number, line in enumerate(text.splitlines(), 1):
        line, location = line.strip(), f"{path}, line {line_number}"
        if line.startswith("_atom_site."):
            raise InputError(f"{path} is in the mmCIF format; convert it with `pdbfixer IN.cif --output=OUT.pdb`")
        if line.startswith(("MODEL", "END")) and models[-1]:
            models.append([])
            atom_count = 0
        elif line.startswith("CONECT"):
            bonds.append(line)
        elif line.startswith("TER") and models[-1]:
            models[-1].append("TER")
        elif line.startswith(("ATOM", "HETATM")):
            point, atom = _parse_position(line, location), (len(models), line[12:16], line[21:27])
            if line[17:21].strip() in _WATERS:
                raise InputError(
                    f"{location}: it holds water, which raysample does not simulate. Delete the {line[17:21].strip()} "
                    "lines and any ions, and add 'implicit/obc2.xml' to model.forcefield"
                )
            if line[16] == " " or atom not in seen_atoms:
                seen_atoms.add(atom)
                models[-1].append(f"{line[:16]} {line[17:]}")
                points.append(point)
                atom_count += 1
            if atom_count > MAX_ATOMS:
                raise InputError(f"{path} has too many atoms: a molecule may have at most {MAX_ATOMS:,}")
    names = [[line[12:27] for line in model if is_atom(line)] for model in models if model]
    if not names:
        raise InputError(f"{path} has no ATOM or HETATM lines; it must be in the PDB format")
    if any(model_names != names[0] for model_names in names):
        raise InputError(f"{path}: its models must all have the same atoms, in the same order")
    return PdbTemplate((*models[0], *dict.fromkeys(bonds))), np.reshape(points, (len(names), -1, 3)) * ANGSTROM


def _parse_position(line: str, location: str) -> list[float]:
    try:
        point = [float(line[column : column + 8]) for column in (30, 38, 46)]
    except ValueError:
        point = [np.nan]
    if not (is_atom(line) and len(line) >= 54 and np.isfinite(point).all()):
        raise InputError(f"{location}: columns 31 to 54 must contain x, y and z; the PDB format has fixed columns")
    return point
