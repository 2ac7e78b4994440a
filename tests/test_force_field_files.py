"""Which force-field files are read and executed, and the comparison with OpenMM at each start."""

from pathlib import Path

import numpy as np
import openmm
import pytest
from openmm import app
from peptides import create_context, create_molecule, create_system

import raysample
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.examples import copy_example
from raysample.models.molecule import reader
from raysample.models.molecule import system as system_module

PDB_TEXT = (Path(__file__).parent.parent / "configs" / "ala2.pdb").read_text()
BUNDLED_DIRECTORY = Path(app.__file__).parent / "data"
BUNDLED_TEXT = (BUNDLED_DIRECTORY / "amber99sbildn.xml").read_text()
EDITED_TEXT = BUNDLED_TEXT.replace('coulomb14scale="0.833333"', 'coulomb14scale="0.5"')
CODE_TEMPLATES = [
    "<Script>{}</Script>",
    "<InitializationScript>{}</InitializationScript>",
    '<NonbondedForce coulomb14scale="0.833333" lj14scale="0.5" useDispersionCorrection="{}"/>',
]


@pytest.fixture(autouse=True)
def clear_molecule_cache():
    yield
    reader.read_molecule.cache_clear()


@pytest.fixture
def load_config(tmp_path):
    def load_with_files(files, *overrides):
        config_path, *_ = copy_example("ala2", tmp_path)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return Config.load(config_path, overrides)

    return load_with_files


def format_force_field(*includes, body=""):
    return "<ForceField>" + "".join(f'<Include file="{name}"/>' for name in includes) + body + "</ForceField>"


def assert_energy_matches_files(config, *paths):
    model = config.model.build_model(config.files)
    system, _ = create_system(PDB_TEXT, *map(str, paths))
    expected = create_context(system, model.initial_structures[0]).getState(getEnergy=True).getPotentialEnergy()
    actual = model.compute_energies(model.initial_structures.reshape(1, -1))[0][0]
    assert actual == pytest.approx(expected.value_in_unit_system(openmm.unit.md_unit_system), rel=1e-8)


def test_user_file_takes_precedence_over_bundled_file(load_config, tmp_path):
    assert EDITED_TEXT != BUNDLED_TEXT
    config = load_config({"amber99sbildn.xml": EDITED_TEXT}, "model.forcefield=amber99sbildn.xml")
    assert_energy_matches_files(config, tmp_path / "amber99sbildn.xml")


def test_includes_are_resolved_relative_to_their_file_and_stored(load_config, tmp_path, monkeypatch):
    files = {
        "ff/top.xml": format_force_field("../common/middle.xml"),
        "common/middle.xml": format_force_field("amber99sbildn.xml", "../ff/top.xml"),
        "common/amber99sbildn.xml": EDITED_TEXT,
        "amber99sbildn.xml": BUNDLED_TEXT,
    }
    config = load_config(files, "model.forcefield=ff/top.xml")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "common").rename(tmp_path / "moved")
    assert_energy_matches_files(Config.from_dict(config.table, config.files), tmp_path / "moved/amber99sbildn.xml")


def test_include_not_stored_by_older_run_is_read_from_working_directory(load_config, tmp_path, monkeypatch):
    config = load_config({"top.xml": format_force_field("a.xml"), "a.xml": EDITED_TEXT}, "model.forcefield=top.xml")
    del config.files["a.xml"]
    monkeypatch.chdir(tmp_path)
    assert_energy_matches_files(config, tmp_path / "a.xml")


def test_missing_include_is_rejected(load_config):
    with pytest.raises(InputError, match=r"'absent\.xml', which top\.xml includes, is neither"):
        load_config({"top.xml": format_force_field("absent.xml")}, "model.forcefield=top.xml")


@pytest.mark.parametrize("template", CODE_TEMPLATES)
def test_code_executes_only_if_declared(load_config, tmp_path, template):
    marker = tmp_path / "marker"
    files = {
        "top.xml": format_force_field("amber99sbildn.xml", "code.xml"),
        "code.xml": format_force_field(body=template.format(f"open('{marker.as_posix()}', 'w').close()")),
    }
    config = load_config(files, "model.forcefield=top.xml")
    with pytest.raises(InputError, match=r"code\.xml has .* model\.allow_scripts = \['code\.xml'\]"):
        config.model.build_model(config.files)
    assert not marker.exists()
    allowing_config = config.apply_overrides(["model.allow_scripts=code.xml"])
    assert "executes the scripts in code.xml" in allowing_config.model.build_model(allowing_config.files).description
    assert marker.exists()
    assert allowing_config.get_immutable_settings() == config.get_immutable_settings()


def test_copy_of_bundled_script_needs_no_declaration(load_config):
    files = {"solvent.xml": (BUNDLED_DIRECTORY / "implicit/obc2.xml").read_text()}
    config = load_config(files, "model.forcefield=['amber99sbildn.xml', 'solvent.xml']")
    assert len(config.model.build_model(config.files).parameters.solvents) == 1


def compute_zero_force(state):
    return 0.0, np.zeros((22, 3))


def test_python_force_is_rejected_before_deserialization(monkeypatch):
    system, _ = create_system(PDB_TEXT, "amber99sbildn.xml")
    system.addForce(openmm.PythonForce(compute_zero_force))
    monkeypatch.setattr(openmm.XmlSerializer, "deserialize", lambda text: pytest.fail("the System was unpickled"))
    with pytest.raises(InputError, match="has a PythonForce"):
        create_molecule(PDB_TEXT, system)


def test_tabulated_lennard_jones_finds_type_parameter_by_name():
    system, _ = create_system(PDB_TEXT, "amber99sbildn.xml")
    force = openmm.CustomNonbondedForce("acoef(type1, type2)/r^12 - bcoef(type1, type2)/r^6")
    force.addTabulatedFunction("acoef", openmm.Discrete2DFunction(2, 2, [1e-11, 2e-11, 2e-11, 5e-11]))
    force.addTabulatedFunction("bcoef", openmm.Discrete2DFunction(2, 2, [1e-5, 3e-5, 3e-5, 4e-5]))
    force.addPerParticleParameter("unused")
    force.addPerParticleParameter("type")
    for atom in range(22):
        force.addParticle([0, atom % 2])
    system.addForce(force)
    model = create_molecule(PDB_TEXT, system)
    expected = create_context(system, model.initial_structures[0]).getState(getEnergy=True).getPotentialEnergy()._value
    assert model.compute_energies(model.initial_structures.reshape(1, -1))[0][0] == pytest.approx(expected, rel=1e-8)


def test_comparison_with_openmm_excludes_restraints_and_detects_small_errors():
    system, _ = create_system(PDB_TEXT, "amber99sbildn.xml")
    restraints = {"ends": {"distance": [0, 18], "centre": 2, "force_constant": 100}}
    create_molecule(PDB_TEXT, system, restraints=restraints).verify_energy()
    model = create_molecule(PDB_TEXT, system)
    model.parameters.pairs[5, 17, 0] *= 1.001
    with pytest.raises(InputError, match=r"the forces on (ACE1:O|NME3:H) differ"):
        model.verify_energy()


def test_run_and_resume_reject_energy_mismatch(sample, tmp_path, monkeypatch):
    location = sample("ala2.toml", "seed=1", "stop={steps=1e4}").location
    reader.read_molecule.cache_clear()
    monkeypatch.setitem(system_module._READERS, "HarmonicAngleForce", lambda force, parameters: None)
    with pytest.raises(InputError, match="raysample computes an energy of"):
        sample("ala2.toml", "seed=1", "stop={steps=1e4}")
    assert not (tmp_path / "run1").exists()
    with pytest.raises(InputError, match="raysample computes an energy of"):
        raysample.resume(location, local=True, overrides=["stop.steps=2e4"])
