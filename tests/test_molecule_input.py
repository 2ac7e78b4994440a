"""Accepted molecule inputs, and the error messages for invalid ones."""

import re
from pathlib import Path

import numpy as np
import openmm
import pytest
from hypothesis import given, strategies
from peptides import build_peptide_pdb, create_molecule, create_system

from raysample.analysis.structures import label_basins, select_basin_states
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.examples import copy_example
from raysample.formats.pdb import read_structures
from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate, Profile

CONFIGS = Path(__file__).parent.parent / "configs"
PDB_TEXT = (CONFIGS / "ala2.pdb").read_text()
LINES = PDB_TEXT.splitlines()
WATER = "HETATM   23  O   HOH A   4       5.000   5.000   5.000  1.00  0.00           O"


@pytest.fixture
def load_run_spec(tmp_path):
    def create_run_spec(*overrides, text=PDB_TEXT):
        copy_example("ala2", tmp_path)
        (tmp_path / "own.pdb").write_bytes(text.encode())
        return RunSpec(Config.load(tmp_path / "ala2.toml", ["model.structure=own.pdb", *overrides]))

    return create_run_spec


def move_atom(atom_index, coordinate_text):
    return "\n".join(
        line[:30] + coordinate_text + line[54:] if index == atom_index else line for index, line in enumerate(LINES)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(line for line in LINES if not line.endswith("H")), "ACE 1 has no hydrogens; add them with PDBFixer"),
        ("\n".join(LINES[:9] + LINES[10:]), "ALA 2 fits no template.*missing hydrogens"),
        (PDB_TEXT.replace("ALA", "XYZ"), "does not know the residue XYZ 2"),
        ("\n".join([*LINES[:-1], WATER]), "line 23: it holds water.*implicit/obc2.xml"),
        (move_atom(19, LINES[1][30:54]), "atoms clash: ACE1:HH31 and NME3:HH31 are 0.00 Å apart"),
        (move_atom(5, "  -0.797  -4.840  -0.715"), "ACE1:C and ACE1:O are 4.10 Å apart"),
        (re.sub(" +", " ", PDB_TEXT), "line 1: columns 31 to 54"),
        (PDB_TEXT.replace("HB2", "HB1"), "the same name"),
        (PDB_TEXT + "\n".join(LINES[1:]), "must all have the same atoms"),
        ("\n".join(sorted(LINES[:-1], key=lambda line: line.endswith("H"))), "residue ACE 1 are not together"),
        ("data_1ABC\nloop_\n_atom_site.id\nATOM 1\n", "mmCIF format; convert it"),
        ("data_1ABC\n", "no ATOM or HETATM lines"),
        ("\n".join(LINES[:1] * 1001), "at most 1,000"),
    ],
    ids=lambda value: value[:30] if len(value) < 60 else "",
)
def test_invalid_structure_error_names_the_cause(load_run_spec, text, message):
    with pytest.raises(InputError, match=message):
        load_run_spec(text=text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.forcefield=amber14.xml", "Did you mean 'amber14-all.xml'"),
        ("model.forcefield=own.pdb", "OpenMM cannot load it"),
        ("model.system=own.pdb", "either forcefield"),
        ("model.forcefield=['amber99sbildn.xml','implicit/gbn2.xml']", "CustomGBForce that is not an OBC model"),
        ("model.forcefield=['amber99sb.xml','amber99_obc.xml','implicit/obc2.xml']", "two implicit solvents"),
        ("cv.phi.dihedral=[4,6,8]", "cv.phi.dihedral: dihedral takes 4 atoms"),
        ("cv.phi.dihedral=[4,6,8,22]", "atoms count from 0 to 21"),
        ("cv.phi.dihedral=[4,6,8,8]", "different atoms"),
        ("cv.phi.dihedral=[4,6,8,'ALA2:CX']", "Did you mean 'ALA2:C'"),
        ("cv.phi.dihedral=[4,6,8,'C']", "could be 'ACE1:C' or 'ALA2:C'"),
        ("cv.phi.dihedral=backbon", "'backbone'"),
        ("cv.phi={distance=[0,18]}", "give min and max"),
        ("cv.phi={coordination=[0,18],max=1}", "needs a cutoff"),
        ("cv.phi={expression='phi+1',min=0,max=1}", "by way of itself"),
        ("cv.phi={expression='energy',min=0,max=1}", "energy cannot be biased"),
        ("model.restraints.r={distance=[0,18],force_constant=1}", "give either centre"),
        ("model.restraints.r={distance=[0,18],centre=1,force_konstant=1}", "Did you mean 'force_constant'"),
        ("dynamics.step=2", "too long for this molecule's bonds; use 0.002"),
        ("dynamics.kind=zigzag", "a molecule takes 'langevin'"),
        ("method.kind=entropic", "entropic"),
    ],
)
def test_invalid_setting_error_names_the_cause(load_run_spec, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_run_spec(override)


def _create_force_adder(create_force):
    return lambda system: system.addForce(create_force())


def _find_nonbonded_force(system):
    return next(force for force in system.getForces() if isinstance(force, openmm.NonbondedForce))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_create_force_adder(lambda: openmm.MonteCarloBarostat(1, 300)), "MonteCarloBarostat"),
        (_create_force_adder(lambda: openmm.CustomExternalForce("x")), "CustomExternalForce"),
        (_create_force_adder(lambda: openmm.CustomBondForce("r^4")), r"CustomBondForce with the energy 'r\^4'"),
        (lambda system: _find_nonbonded_force(system).setNonbondedMethod(openmm.NonbondedForce.PME), "method PME"),
        (lambda system: system.setVirtualSite(1, openmm.TwoParticleAverageSite(0, 4, 0.5, 0.5)), "virtual site"),
        (lambda system: system.setParticleMass(3, 0), "no mass"),
        (lambda system: system.addParticle(1), "has 22 atoms, and the System 23"),
    ],
)
def test_unsupported_system_feature_is_rejected_by_name(change, message):
    system, _ = create_system(PDB_TEXT, "amber99sbildn.xml")
    change(system)
    with pytest.raises(InputError, match=message):
        create_molecule(PDB_TEXT, system)


def test_pdb_format_variants_give_same_structure(load_run_spec):
    alternate_line = LINES[10][:16] + "B" + LINES[10][17:30] + "   9.000" * 3
    alternate_lines = [*LINES[:10], LINES[10][:16] + "A" + LINES[10][17:], alternate_line, *LINES[11:]]
    expected = load_run_spec().model.initial_structures
    for text in ("\ufeff" + "\r\n\r\n".join(LINES), "\n".join(line[:54] for line in LINES), "\n".join(alternate_lines)):
        assert load_run_spec(text=text).model.initial_structures == pytest.approx(expected)


def test_chains_without_ids_get_separate_backbone_dihedrals(load_run_spec):
    first_chain = [f"{line[:21]} {line[22:]}" for line in LINES[:-1]]
    second_chain = [f"{line[:46]}{float(line[46:54]) + 20:8.3f}{line[54:]}" for line in first_chain]
    text = "\n".join([*first_chain, "TER", *second_chain])
    run_spec = load_run_spec("cv={all={dihedral='backbone'}}", "method.kind=tensor-abf", text=text)
    assert [variable.axis.name for variable in run_spec.variables] == ["phi2_A", "psi2_A", "phi2_B", "psi2_B"]


def test_duplicate_atom_names_get_unique_labels():
    text = "\n".join(f"HETATM{line[6:12]} {line[-1]}   UNL     1{line[26:]}" for line in LINES[:-1])
    atoms = create_molecule(text, create_system(PDB_TEXT, "amber99sbildn.xml")[0]).atoms
    assert [atoms.select_indices(label) for label in atoms.labels] == [[index] for index in range(22)]


def test_backbone_expands_to_dihedrals_and_proline_phi_is_unbiased(load_run_spec):
    run_spec = load_run_spec("cv={all={dihedral='backbone'}}", text=build_peptide_pdb("GLY PRO"))
    biased = {variable.axis.name: variable.is_biased for variable in run_spec.variables}
    assert biased == {"phi2": True, "psi2": True, "phi3": False, "psi3": True}


def test_direct_abf_requires_dihedrals_about_distinct_bonds(load_run_spec):
    assert "direct" in load_run_spec().method.description
    for definition in ("dihedral=[5,6,8,10]", "dihedral=[6,10,8,14]", "angle=[6,8,14]"):
        assert "extended" in load_run_spec(f"cv.psi={{{definition}}}").method.description


def test_custom_force_field_is_stored_in_config(load_run_spec, tmp_path):
    (tmp_path / "own.xml").write_text('<ForceField><Include file="amber99sbildn.xml"/></ForceField>')
    config = load_run_spec("model.forcefield=own.xml").config
    (tmp_path / "own.xml").unlink()
    assert len(RunSpec(Config.from_dict(config.table, config.files)).model.parameters.angles) == 36


@given(strategies.integers(0, 2**32))
def test_pdb_round_trip_preserves_names_and_positions(seed):
    template, _ = read_structures(PDB_TEXT, "")
    positions = np.random.default_rng(seed).uniform(-9, 9, (22, 3))
    parsed_template, (actual,) = read_structures("\n".join(template.format_model(positions)), "")
    assert parsed_template.atom_names == template.atom_names
    assert actual == pytest.approx(positions, abs=5.1e-5)


@given(strategies.integers(0, 2**32))
def test_noise_below_barrier_threshold_creates_no_basins(seed):
    rng, axis = np.random.default_rng(seed), Axis("x", 0, 2 * np.pi, 90, is_periodic=True)
    free_energy = 3 + 3 * np.cos(3 * axis.centres + rng.uniform(0, 7)) + rng.uniform(0, 0.9, 90)
    basins = label_basins(Grid((axis,)), free_energy, 10)
    assert len(set(basins)) == 3
    assert (free_energy[basins] <= free_energy).all()


def test_basin_free_energies_of_independent_cvs_are_additive():
    """`states` has each combination of basins once, so it implies only that the two CVs are independent."""
    deltas = {"a": 1.0, "b": 2.5}
    profiles = [Profile(Axis(name, 0, 3, 3), -np.array([[0, 9, delta]]), np.ones(3)) for name, delta in deltas.items()]
    states = {"weight": np.ones(4), "energy": np.zeros(4), "a": np.tile([0.5, 2.5], 2), "b": np.repeat([0.5, 2.5], 2)}
    zeros = np.zeros((1, 1))
    estimate = Estimate("free_energy", Grid(()), 1.0, np.ones(1), zeros, zeros[0], profiles=profiles, states=states)
    assert select_basin_states(estimate, 5)["free_energy"] == pytest.approx([0, 1, 2.5, 3.5])
