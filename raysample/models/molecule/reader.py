"""Reads and parametrises a structure with OpenMM, and translates its errors into messages with a remedy."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from raysample.errors import InputError
from raysample.formats.pdb import PdbTemplate, is_atom
from raysample.models.molecule.atoms import Atom, Atoms
from raysample.models.molecule.force_fields import MISSING_OPENMM, ForceFieldFile
from raysample.models.molecule.parameters import Parameters

try:
    import openmm
    from openmm import app
except ImportError:
    raise InputError(MISSING_OPENMM) from None

from raysample.models.molecule.system import read_system

_STANDARD_RESIDUES = {*app.PDBFile._standardResidues, "ACE", "NME", "NH2"}
_REPAIR_HINT = "with PDBFixer (`pdbfixer IN.pdb --output=OUT.pdb`) or OpenMM's Modeller"


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


@lru_cache(maxsize=1)  # the driver, the server and the walkers of one process share it
def read_molecule(
    path: str, structure: PdbTemplate, force_fields: tuple[ForceFieldFile, ...], serialised: tuple[str, str] | None
) -> tuple[Atoms, Parameters, Any]:
    """The last item is the OpenMM System."""
    topology = _read_topology(path, structure)
    system = _deserialise_system(*serialised) if serialised else _create_system(path, topology, force_fields)
    if system.getNumParticles() != topology.getNumAtoms():
        raise InputError(
            f"{path} has {topology.getNumAtoms()} atoms, and the System {system.getNumParticles()}; "
            "give the structure that the System was made from, with its hydrogens"
        )
    try:
        parameters = read_system(system)
    except InputError as error:
        raise InputError(f"{serialised[0] if serialised else 'model.forcefield'}: {error}") from None
    except (ValueError, IndexError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"model: the System is inconsistent: {_summarize_error(error)}") from None
    if force_fields and len(parameters.solvents) > 1:
        raise InputError("model.forcefield: it has two implicit solvents, whose energies would be summed; remove one")
    return Atoms(_create_atoms(structure, topology), parameters.list_chemical_bonds()), parameters, system


def _get_symbol(atom: Any) -> str:
    """Return the element symbol of `atom`, with "H" for deuterium."""
    return "" if atom.element is None else "H" if atom.element.atomic_number == 1 else atom.element.symbol


def _create_atoms(structure: PdbTemplate, topology: Any) -> list[Atom]:
    """Assign letters, in file order, to chains that share residue numbers and are separated only by TER."""
    atoms = [
        Atom(
            line[21].strip(),
            line[17:21].strip(),
            line[22:27].strip(),
            name,
            atom.name,
            line[6:11].strip(),
            _get_symbol(atom),
        )
        for line, name, atom in zip(structure.atom_lines, structure.atom_names, topology.atoms(), strict=True)
    ]
    chains = [atom.residue.chain.index for atom in topology.atoms()]
    residues = [(atom.chain, atom.residue_number) for atom in atoms]
    if len(set(residues)) == len(set(zip(residues, chains, strict=True))):
        return atoms
    letters = (chr(ord("A") + chain) if chain < 26 else str(chain) for chain in chains)
    return [atom._replace(chain=letter) for atom, letter in zip(atoms, letters, strict=True)]


def _make_atom_names_unique(structure: PdbTemplate) -> Iterator[str]:
    """Many programs name a small molecule's atoms by element only, and OpenMM would drop the duplicates."""
    counts: Counter[str] = Counter()
    for line in structure.lines:
        if is_atom(line) and line[17:20].strip() not in _STANDARD_RESIDUES:
            repeat_count, counts[line[12:27]] = counts[line[12:27]], counts[line[12:27]] + 1
            if repeat_count:
                line = line[:14] + "".join(chr(ord("a") + digit) for digit in divmod(repeat_count, 26)) + line[16:]
        yield line.ljust(80)


def _read_topology(path: str, structure: PdbTemplate) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            topology = app.PDBFile(io.StringIO("\n".join(_make_atom_names_unique(structure)))).topology
    except Exception as error:  # the parser raises arbitrary exception types for a malformed field
        raise InputError(f"{path} cannot be read as a PDB file: {_summarize_error(error)}") from None
    if topology.getNumAtoms() != len(structure.atom_lines):
        raise InputError(f"{path}: two atoms of one residue have the same name; rename or delete one")
    return topology


def _deserialise_system(path: str, text: str) -> Any:
    if "PythonForce" in text:  # deserialising it would unpickle its function, which executes arbitrary code
        raise InputError(f"{path}: the System has a PythonForce, which raysample does not support")
    try:
        system = openmm.XmlSerializer.deserialize(text.strip())
    except Exception as error:
        raise InputError(
            f"{path} is not a System that OpenMM's XmlSerializer wrote: {_summarize_error(error)}"
        ) from None
    if not isinstance(system, openmm.System):
        raise InputError(f"{path} contains a {type(system).__name__}, not a System")
    return system


def _create_system(path: str, topology: Any, sources: tuple[ForceFieldFile, ...]) -> Any:
    arguments = [source.create_source() for source in sources]
    try:
        force_field = app.ForceField(*arguments)
    except Exception as error:  # it raises plain Exceptions
        raise InputError(f"model.forcefield: OpenMM cannot load it: {_summarize_error(error)}") from None
    try:
        return force_field.createSystem(topology, nonbondedMethod=app.NoCutoff, constraints=app.HBonds)
    except Exception as error:
        if ("charmm36.xml", None) in sources and {"ACE", "NME"} & {residue.name for residue in topology.residues()}:
            raise InputError("model.forcefield: 'charmm36.xml' has no ACE or NME; use 'charmm36_2024.xml'") from None
        raise InputError(f"{path}: {_diagnose_error(topology, force_field, error)}") from None


def _format_residue(residue: Any) -> str:
    return f"{residue.name} {residue.id}{residue.insertionCode.strip()}"


def _diagnose_error(topology: Any, force_field: Any, error: Exception) -> str:
    for (_, name), count in Counter((res.chain, _format_residue(res)) for res in topology.residues()).items():
        if count > 1:
            return f"the lines of the residue {name} are not together; sort the atoms by residue"
    if not (match := re.search(r"No template found for residue \S+ \(\S+\)\.?(.*)", str(error), re.DOTALL)):
        return f"OpenMM cannot assign force-field parameters: {_summarize_error(error)}"
    # An unknown residue has no bonds, so its neighbours match no template either.
    residue = min(force_field.getUnmatchedResidues(topology), key=lambda res: res.name in _STANDARD_RESIDUES)
    name = _format_residue(residue)
    if residue.name not in _STANDARD_RESIDUES:
        return (
            f"the force field does not know the residue {name}. Delete or rename it, add a file with its template to "
            "model.forcefield (and CONECT lines for its bonds), or set model.system to a serialised System"
        )
    if not any(atom.element == app.element.hydrogen for atom in residue.atoms()):
        return f"the residue {name} has no hydrogens; add them {_REPAIR_HINT}"
    detail = " ".join(match[1].partition("For more information")[0].split())
    return (
        f"the residue {name} fits no template of the force field. {detail} "
        f"Add any missing hydrogens, other atoms or end caps {_REPAIR_HINT}"
    )
