"""Atom patterns, and the checks and descriptions of a molecule's CVs."""

import logging
import re
from pathlib import Path

import pytest
from peptides import create_molecule, create_system

from raysample.api import create_initial_checkpoint
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.models.molecule.atoms import Atom, Atoms

CONFIG_PATH = Path(__file__).parent.parent / "configs" / "ala2.toml"
PDB_TEXT = CONFIG_PATH.with_suffix(".pdb").read_text()
HEAVY_ATOMS = [0, 4, 5, 6, 8, 10, 14, 15, 16, 18]


def check_config(*overrides, pdb_text=PDB_TEXT):
    config = Config.load(CONFIG_PATH, overrides)
    run_spec = RunSpec(Config.from_dict(config.table, {"ala2.pdb": pdb_text}))
    create_initial_checkpoint(run_spec, Path())
    return run_spec


@pytest.mark.parametrize("residue_name", ["ACE", "LIG"])
def test_element_patterns_ignore_the_naming_convention(residue_name):
    text = re.sub(r"HH3(\d)", r"\1HH3", PDB_TEXT).replace("ACE", residue_name)
    atoms = create_molecule(text, create_system(PDB_TEXT, "amber99sbildn.xml")[0]).atoms
    assert atoms.select_indices("*:[!H]*") == HEAVY_ATOMS
    assert atoms.select_indices("*:H*") == sorted(set(range(22)) - set(HEAVY_ATOMS))
    assert atoms.select_indices("1:HH*") == [1, 2, 3]
    assert atoms.select_indices("1:[!H]??*") == [0]


def test_element_patterns_distinguish_two_letter_elements():
    elements = {"C1": "C", "CL1": "Cl", "HG": "Hg", "HG1": "H", "MW": "C"}
    atoms = Atoms([Atom("A", "LIG", "1", name, name, "", element) for name, element in elements.items()], [])
    expected = {"C*": [0, 4], "CL*": [1], "H*": [3], "[!H]*": [0, 1, 2, 4], "[CH]*": [0, 3, 4], "M*": [4]}
    assert {pattern: atoms.select_indices(pattern) for pattern in expected} == expected


def test_negated_residue_pattern_excludes_the_residue():
    atoms = check_config().model.atoms
    assert atoms.select_indices("[!A]*:*") == atoms.select_indices("[!12]*:*") == atoms.select_indices("NME:*")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cv.phi={dihedral=[4,6,8,14],min=-3.1416,max=3.1416}", "Write min=-180, max=180"),
        ("cv.phi={dihedral=[4,6,8,14],min=0,max='2*pi'}", "Write min=0, max=360"),
        ("cv.phi={dihedral=[4,6,8,14],min=-2,max=-0.5}", "look like radians"),
        ("cv.phi={dihedral=[5,4,6,8],min=-3.2,max=3.2}", "look like radians"),
        ("cv.phi={angle=[6,8,14],min=1.7,max=2.2}", "look like radians"),
        ("model.restraints.r={dihedral=[4,6,8,14],centre=-1.047,force_constant=1}", "Write -60"),
        ("model.restraints.r={angle=[6,8,14],min=1.7,max=2.2,force_constant=1}", "look like radians"),
        ("cv.phi.dihedral=[5,7,9,15]", "Write [4, 6, 8, 14] for ['ACE1:C', 'ALA2:N', 'ALA2:CA', 'ALA2:C']"),
        ("cv.phi={angle=[7,9,15]}", "cv.phi.angle: [7, 9, 15] look like PDB serial numbers"),
        ("observables.c=cos(dihedral(5,7,9,15))", "observables.c: [5, 7, 9, 15] look like PDB serial numbers"),
        ("model.restraints.r={dihedral=[7,15,9,11],centre=35,force_constant=1}", "look like PDB serial numbers"),
    ],
)
def test_radians_and_serial_numbers_are_rejected(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_config(override)


def test_serial_numbers_with_an_offset_are_rejected():
    text = re.sub(r"(?m)^(ATOM  |HETATM)(.{5})", lambda match: f"{match[1]}{int(match[2]) + 2:5d}", PDB_TEXT)
    with pytest.raises(InputError, match=re.escape("Write [4, 6, 8, 14]")):
        check_config("cv.phi.dihedral=[7,9,11,17]", pdb_text=text)


@pytest.mark.parametrize(
    ("override", "description"),
    [
        ("cv.phi={dihedral=[4,6,8,14],min=-90,max=0}", "dihedral(ACE1:C, ALA2:N, ALA2:CA, ALA2:C), starting at -7"),
        ("cv.phi={dihedral=[5,4,6,8],min=-10,max=10}", "dihedral(ACE1:O, ACE1:C, ALA2:N, ALA2:CA), starting at "),
        ("cv.phi.dihedral=['1:O','2:H','2:HA','2:O']", "dihedral(ACE1:O, ALA2:H, ALA2:HA, ALA2:O), starting at "),
        ("cv.phi.dihedral=[0,5,7,8]", "dihedral(ACE1:CH3, ACE1:O, ALA2:H, ALA2:CA), starting at "),
        ("cv.phi={expression='2*distance([0,4],\"2:*\")',min=0,max=2}", "distance([ACE1:CH3, ACE1:C], [10 atoms: "),
    ],
)
def test_valid_variables_are_described(override, description):
    run_spec = check_config(override)
    assert run_spec.model.describe_variable(run_spec.variables[0]).startswith(description)


def test_run_logs_atoms_and_starting_value(sample, caplog):
    caplog.set_level(logging.INFO, "raysample")
    sample("ala2.toml", "seed=1", "stop={steps=1e4}", "cv.ends={distance=[0,4],max=1,biased=false}")
    assert "cv ends: distance(ACE1:CH3, ACE1:C), starting at 0.151 nm" in caplog.messages
