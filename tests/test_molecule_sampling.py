"""Runs of molecules against exact answers, and against GROMACS."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import openmm
import pytest
from exact import assert_within_errors, compute_bin_free_energies, compute_residuals, load_reference
from openmm import app
from peptides import create_context, create_system
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import raysample
from raysample.dynamics.constraints import SHAKE_TOLERANCE
from raysample.errors import RunError
from raysample.formats.pdb import read_structures
from raysample.methods.abf.mean_force_estimator import refine_log_weights
from raysample.space.grid import Axis, Grid
from raysample.space.units import MOLECULAR_UNITS
from raysample.storage.runs import RunStore

CONFIGS = Path(__file__).parent.parent / "configs"
KT = 300 * MOLECULAR_UNITS.boltzmann_constant


@pytest.fixture(scope="module")
def dipeptide(tmp_path_factory):
    overrides = ["seed=1", "run.deterministic=true", "stop={steps=1.5e7,window=8}"]
    return raysample.run(
        CONFIGS / "ala2.toml", tmp_path_factory.mktemp("ala2") / "run", local=True, actors=1, overrides=overrides
    )


def test_dipeptide_free_energy_matches_gromacs(dipeptide):
    surface = dipeptide.free_energy(temperature=300)
    differences, errors = compute_residuals(surface.free_energy, surface.error, load_reference("ala2").free_energy, 20)
    reported_error = np.hypot(np.sqrt(np.mean(errors**2)), 0.074)  # 0.074 kJ/mol is the reference's error
    assert reported_error < 0.15
    assert np.sqrt(np.mean(differences**2)) < 2 * reported_error
    difference = dipeptide.difference({"phi": (0, 120)})
    assert abs(difference.difference - 9.15) < 4 * np.hypot(difference.error, 0.04) < 0.5
    assert (surface.free_energy.units, surface.phi.units, surface.temperature) == ("kJ/mol", "degrees", 300)


def test_non_equilibrium_histogram_does_not_override_mean_force():
    """A transient bias error adds the same offset to every group's histogram, so the jackknife cannot detect it."""
    rng, grid, noise = np.random.default_rng(1), Grid((Axis("x", 0, 360, 36, is_periodic=True),)), 1e-3
    visits, lower, upper = noise * rng.normal(size=(3, 17, 36))
    visits[:, 10:20] += 1.0
    actual = refine_log_weights(grid, np.full(36, 1e3), visits, [(1 + lower, 1 + upper)], np.full(16, 1 / 16), True)
    assert np.ptp(actual[0]) < 4 * noise * np.sqrt(2 * 18)


def test_dynamics_preserves_constraints_and_temperature(dipeptide):
    states = dipeptide.states()
    for centre, end, length in (("ALA2:N", "ALA2:H", 0.101), ("ALA2:CB", "ALA2:HB2", 0.109)):
        distances = np.sqrt(sum((states[f"{centre}.{axis}"] - states[f"{end}.{axis}"]) ** 2 for axis in "xyz"))
        assert abs(distances / length - 1).max() < 1.2 * SHAKE_TOLERANCE  # 1.2 allows for coordinate rounding
    assert dipeptide.history().kinetic_ratio[-1] == pytest.approx(1, abs=0.015)


def test_each_basin_exports_structure_without_openmm(dipeptide):
    script = "import sys; sys.modules['openmm'] = None; from raysample.cli import main; main()"
    text = subprocess.check_output(
        [sys.executable, "-c", script, "export", dipeptide.location, "structures"], text=True
    )
    file, basins = app.PDBFile(io.StringIO(text)), dipeptide.basins()
    assert file.getNumFrames() == basins.sizes["basin"] >= 3
    for frame, phi in enumerate(basins.phi.values):
        a, b, c = np.diff(file.getPositions(asNumpy=True, frame=frame)._value[[4, 6, 8, 14]], axis=0)
        actual = np.arctan2(np.linalg.norm(b) * a @ np.cross(b, c), np.cross(a, b) @ np.cross(b, c))
        assert np.degrees(actual) == pytest.approx(phi, abs=0.3)
    axial = basins.sel(basin=basins.basin[(basins.phi > 0) & (basins.phi < 120)][0])
    assert abs(axial.phi - 60) < 20 and abs(axial.psi + 50) < 35
    assert 6 < axial.free_energy < 9.5


def test_annealed_minimum_is_a_minimum_in_openmm(sample):
    # Annealing underestimates the heat capacity unless the energy relaxes much faster than the temperature falls,
    # so friction is 10.
    anneal_overrides = "method.kind=anneal", "dynamics.temperature=900", "dynamics.friction=10", "stop={steps=2e6}"
    run = sample("ala2.toml", "seed=1", *anneal_overrides)
    energy, *coordinates = run.minimum().to_dataarray().values
    system, positions = create_system(run.structures().pdb, "amber99sbildn.xml")
    assert np.ravel(positions._value) == pytest.approx(coordinates, abs=5.1e-5)
    context = create_context(system, np.reshape(coordinates, (-1, 3)))
    assert context.getState(getEnergy=True).getPotentialEnergy()._value == pytest.approx(energy, abs=1e-4)
    openmm.LocalEnergyMinimizer.minimize(context, 0.01)
    context.applyConstraints(1e-9)
    assert context.getState(getEnergy=True).getPotentialEnergy()._value == pytest.approx(energy, abs=1e-3)
    # Equipartition, in units of k, over 66 coordinates minus 12 constraints and 6 rigid-body modes.
    thermo = run.thermo(300)
    assert abs(thermo.heat_capacity - (66 - 12 - 6) / 2) < 4 * thermo.heat_capacity_error < 12


def test_clash_relaxation_preserves_chirality(sample, tmp_path):
    template, (x,) = read_structures((CONFIGS / "ala2.pdb").read_text(), "")
    rotations = (
        Rotation.from_rotvec(angle * (x[8] - x[6]) / np.linalg.norm(x[8] - x[6])) for angle in np.arange(0, 6, 0.02)
    )
    conformations = [np.vstack([x[:8], x[8] + rotation.apply(x[8:] - x[8])]) for rotation in rotations]
    min_distances = np.array([cdist(positions[:6], positions[9:]).min() for positions in conformations])
    assert min_distances.min() < 0.16
    (tmp_path / "clash.pdb").write_text("\n".join(template.format_model(conformations[min_distances.argmin()])))
    states = sample("ala2.toml", f"model.structure={tmp_path}/clash.pdb", "stop.steps=1e6").states()
    n, c, beta = (
        np.stack([states[f"ALA2:{name}.{axis}"] - states[f"ALA2:CA.{axis}"] for axis in "xyz"], 1)
        for name in ("N", "C", "CB")
    )
    assert ((np.cross(n, c) * beta).sum(1) > 0).all()
    assert states.energy.max() < 250


@pytest.fixture
def chain(tmp_path):
    """Four atoms without nonbonded forces, so each internal coordinate has an exact distribution."""
    system, bonds, angles = openmm.System(), openmm.HarmonicBondForce(), openmm.HarmonicAngleForce()
    torsions = openmm.PeriodicTorsionForce()
    for atom in range(4):
        system.addParticle(12)
        atom < 3 and bonds.addBond(atom, atom + 1, 0.15, 2e4 if atom else 2e5)
        atom < 2 and angles.addAngle(atom, atom + 1, atom + 2, 1.9, 300)
    torsions.addTorsion(0, 1, 2, 3, 3, 0, 6)
    torsions.addTorsion(0, 1, 2, 3, 1, 1, 3)
    for force in (bonds, angles, torsions):
        system.addForce(force)
    (tmp_path / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    for name, last_z in (("up", 1.2), ("down", -1.2)):
        points = [(-0.5, 1.4, 0), (0, 0, 0), (1.5, 0, 0), (2.0, 0.7, last_z)]
        lines = [
            f"HETATM{i:5d}  C{i}  UNK A   1    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00           C"
            for i, (x, y, z) in enumerate(points, 1)
        ]
        (tmp_path / f"{name}.pdb").write_text("\n".join(lines))
    structures = [tmp_path / "up.pdb", tmp_path / "down.pdb"]
    return {
        "model": {"kind": "molecule", "structure": structures, "system": tmp_path / "system.xml"},
        "dynamics": {"kind": "langevin", "temperature": 300, "friction": 5},
        "cv": {"twist": {"dihedral": [0, 1, 2, 3], "bins": 36}},
        "method": {"kind": "abf"},
        "stop": {"steps": 2e7},
    }


def compute_torsion_energy(degrees):
    return 6 * np.cos(3 * np.radians(degrees)) + 3 * np.cos(np.radians(degrees) - 1)


def compute_bend_energy(degrees):
    return 150 * (np.radians(degrees) - 1.9) ** 2 - KT * np.log(np.sin(np.radians(degrees)))


def remove_systematic_error(run, profile):
    """Keep only the sampling error, so that the systematic error cannot mask a wrong profile."""
    systematic_error = KT * RunStore(run.location).load_checkpoint().estimate.systematic_error
    return profile.assign(error=np.sqrt(profile.error**2 - systematic_error**2))


def assert_profile(profile, energy, max_error):
    (centres,) = (coordinate.values for coordinate in profile.coords.values())
    bounds = centres[[0, -1]] + np.diff(centres)[0] * np.array([-0.5, 0.5])
    expected = compute_bin_free_energies(energy, [bounds], [len(centres)], KT)
    assert_within_errors(profile.free_energy, profile.error, expected, max_error, 15)


def test_direct_abf_matches_exact_profile_of_restrained_dihedral(chain, sample):
    chain["model"]["restraints"] = {"r": {"expression": "twist", "min": 150, "max": 250, "force_constant": 1e-3}}
    chain["cv"]["bend"] = {"angle": ["C2", "C3", "C4"], "min": 90, "max": 130, "bins": 20, "biased": False}
    run = sample(chain)

    def compute_violation(angle):
        return np.maximum(abs((angle - 20) % 360 - 180) - 50, 0)

    twist = remove_systematic_error(run, run.free_energy())
    assert_profile(twist, lambda angle: compute_torsion_energy(angle) + 5e-4 * compute_violation(angle) ** 2, 0.01)
    assert_profile(remove_systematic_error(run, run.free_energy("bend")), compute_bend_energy, 0.1)


@pytest.mark.parametrize("bins", [20, 400])
def test_extended_abf_matches_exact_distance_profile(chain, sample, bins):
    """With 400 bins, a coupling width of one bin would make the spring oscillate too fast for the time step."""
    chain["cv"] = {"length": {"distance": [1, 2], "min": 0.16, "max": 0.2, "bins": bins}}
    run = sample(chain)
    assert_profile(
        remove_systematic_error(run, run.free_energy()), lambda r: 1e4 * (r - 0.15) ** 2 - 2 * KT * np.log(r), 0.3
    )


def test_unreachable_cv_range_stays_unsampled_and_run_converges(chain, sample):
    chain["cv"] = {"length": {"distance": [1, 2], "max": 1, "bins": 400}}
    run = sample(chain, "stop.error=0.2")
    assert run.status()["state"] == "converged"
    assert run.free_energy().free_energy.sel(length=slice(0.3, 1)).isnull().all()


@pytest.mark.parametrize("other_cvs", [{}, {"other": {"angle": [0, 1, 2], "min": 95, "max": 125, "bins": 3}}])
def test_angle_profile_has_no_step_error_at_range_bounds(chain, sample, other_cvs):
    chain["cv"] = {"bend": {"angle": [1, 2, 3], "min": 85, "max": 133, "bins": 48}} | other_cvs
    run = sample(chain, "dynamics.friction=", "stop={steps=5e7}")
    profile = remove_systematic_error(run, run.free_energy("bend"))
    expected = compute_bin_free_energies(compute_bend_energy, [(85, 133)], [48], KT)
    assert_within_errors(profile.free_energy, profile.error, expected, 0.025)


def test_bias_outside_two_bounded_axes_does_not_heat_molecule(chain, sample):
    """If the noisy local slopes continued far outside the grid, one run in four would diverge."""
    chain["cv"] = {
        "bend": {"angle": [1, 2, 3], "min": 85, "max": 133, "bins": 48},
        "other": {"angle": [0, 1, 2], "min": 95, "max": 125, "bins": 3},
    }
    for seed in range(1, 9):
        history = sample(chain, "dynamics.friction=", "stop={steps=2e6}", f"seed={seed}").history()
        assert history.kinetic_ratio[-1] < 1.05


@pytest.mark.parametrize(("overrides", "first_index"), [([], 0), (["cv.d.min=", "cv.d.bins=100"], 22)])
def test_deep_profile_is_sampled_up_to_explicit_bounds(sample, overrides, first_index):
    ions = "".join(
        f"HETATM{serial:5d} {name}    {name} A{serial:4d}    {x:8.3f}   0.000   0.000  1.00  0.00          {name}\n"
        for serial, name, x in ((1, "NA", 0), (2, "CL", 3))
    )
    force_fields = ["amber14-all.xml", "amber14/tip3p.xml"]
    table = {
        "seed": 1,
        "model": {"kind": "molecule", "structure": "ions.pdb", "forcefield": force_fields},
        "dynamics": {"kind": "langevin", "temperature": 300},
        "cv": {"d": {"distance": [0, 1], "min": 0.22, "max": 1.0, "bins": 78}},
        "method": {"kind": "abf"},
        "stop": {"error": 0.1, "steps": 1e8},
    }
    run = sample(raysample.Config.from_dict(table, {"ions.pdb": ions}), *overrides)
    system = app.ForceField(*force_fields).createSystem(app.PDBFile(io.StringIO(ions)).topology)
    context = create_context(system, np.eye(2, 3))

    @np.vectorize
    def compute_energy(distance):
        context.setPositions([(0, 0, 0), (distance, 0, 0)])
        return context.getState(getEnergy=True).getPotentialEnergy()._value - 2 * KT * np.log(distance)

    expected = compute_bin_free_energies(compute_energy, [(0.22, 1.0)], [78], KT)
    profile = run.free_energy().isel(d=slice(first_index, None))
    assert run.status()["state"] == "converged" and np.ptp(expected) > 360
    assert_within_errors(profile.free_energy, profile.error, expected, 0.5)


def test_unbiased_run_from_two_structures_reports_unmixed_walkers(chain, sample):
    chain["observables"] = {"side": "sin(twist * pi / 180)"}
    status = sample(chain, "method.kind=unbiased", "dynamics.temperature=50", "stop.steps=3e6").status()
    assert any("walkers stay apart" in message for message in status["doubts"])


def test_stiff_restraint_error_suggests_shorter_step(chain, sample):
    chain["model"]["restraints"] = {"r": {"distance": [0, 3], "centre": 0.28, "force_constant": 1e8}}
    with pytest.raises(RunError, match=r"blew up.*Shorten dynamics\.step"):
        sample(chain, "method.kind=unbiased")
