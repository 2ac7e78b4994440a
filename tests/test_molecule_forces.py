"""Energies, forces and geometry against OpenMM's Reference platform."""

import numpy as np
import openmm
import pytest
from hypothesis import given, strategies
from peptides import build_peptide_pdb, create_molecule, create_system, sample_thermal_frames

from raysample.lanes import evaluate_values, gradient, variable
from raysample.models.molecule.geometry import compute_bond_angle, compute_torsion
from raysample.space.expressions import Expression

CASES = {
    "skewed torsions, a ring and OBC": ("SER ASP PRO", ("amber99sbildn.xml", "amber99_obc.xml")),
    "CMAP and custom OBC": ("ALA GLY SER ALA", ("amber19/protein.ff19SB.xml", "implicit/obc2.xml")),
    "CHARMM": ("ALA GLY ASP", ("charmm36.xml",)),
}


def assert_same_forces(model, frames, precision, tolerance):
    points, energies, gradients = frames
    actual_energies, actual_gradients = model.compute_energies(points, precision)
    assert abs(actual_energies - energies).max() < tolerance * abs(energies).max()
    assert (np.linalg.norm(actual_gradients - gradients, axis=1) < tolerance * np.linalg.norm(gradients, axis=1)).all()


@pytest.mark.parametrize("case", CASES)
def test_energies_and_forces_match_openmm(case):
    sequence, force_fields = CASES[case]
    text = build_peptide_pdb(sequence, capped=case != "CHARMM")
    system, positions = create_system(text, *force_fields)
    model, frames = create_molecule(text, system), sample_thermal_frames(system, positions)
    assert_same_forces(model, frames, "single", 1e-4)
    assert_same_forces(model, frames, "double", 1e-8)
    model.verify_energy()


def test_obc_with_salt_matches_openmm_above_screening_cache_limit():
    text = build_peptide_pdb("ALA SER " * 9, relaxing_steps=10)
    system, positions = create_system(text, "amber14/protein.ff14SB.xml", "implicit/obc1.xml", implicitSolventKappa=1.2)
    assert_same_forces(create_molecule(text, system), sample_thermal_frames(system, positions, 1, 2), "double", 1e-8)


@pytest.mark.parametrize("solvent_file", ["amber99_obc.xml", "implicit/obc2.xml"])
def test_obc_matches_openmm_for_engulfed_atoms(solvent_file):
    text = build_peptide_pdb("ALA")
    system, positions = create_system(text, "amber99sbildn.xml", solvent_file)
    force = next(force for force in system.getForces() if "GB" in type(force).__name__)
    alpha_carbon, radius = 8, 0.4  # its scaled sphere contains the spheres of its bonded atoms
    charge = force.getParticleParameters(alpha_carbon)[0]
    if isinstance(force, openmm.GBSAOBCForce):
        force.setParticleParameters(alpha_carbon, charge, radius, 0.9)
    else:
        force.setParticleParameters(alpha_carbon, [charge, radius, 0.9 * radius])
    assert_same_forces(create_molecule(text, system), sample_thermal_frames(system, positions), "double", 1e-8)


def test_periodic_impropers_and_linear_angles_match_openmm():
    text = build_peptide_pdb("GLY")
    system, positions = create_system(text, "amber99sbildn.xml")
    improper = openmm.CustomTorsionForce(f"k*min(dtheta, 2*pi - dtheta)^2; dtheta = abs(theta - theta0); pi = {np.pi}")
    improper.addPerTorsionParameter("theta0")
    improper.addPerTorsionParameter("k")
    improper.addTorsion(0, 4, 6, 8, [-3.0, 40.0])
    improper.addTorsion(0, 4, 6, 8, [3.0, 30.0])
    linear_angle = openmm.HarmonicAngleForce()
    linear_angle.addAngle(0, 8, 15, np.pi, 500.0)
    system.addForce(improper)
    system.addForce(linear_angle)
    assert_same_forces(create_molecule(text, system), sample_thermal_frames(system, positions), "double", 1e-8)


OPENMM_EXPRESSIONS = {
    "distance([0, 1, 2, 3], 'NME3:*')": "distance(g1, g5)",
    "angle(4, 'ALA2:CA', 'NME3:*')": f"angle(g2, g3, g5) * {180 / np.pi}",
    "dihedral('1:CH3', 4, 'A:2:CA', 'NME:*')": f"dihedral(g6, g2, g3, g5) * {180 / np.pi}",
}


def test_centre_of_mass_restraints_match_openmm():
    text = build_peptide_pdb("ALA")
    system, positions = create_system(text, "amber99sbildn.xml")
    restraints = {
        str(index): {"expression": expression, "centre": 0.1, "force_constant": 0.02}
        for index, expression in enumerate(OPENMM_EXPRESSIONS)
    }
    model = create_molecule(text, system, restraints=restraints)
    force = openmm.CustomCentroidBondForce(
        6, " + ".join(f"0.01 * ({term} - 0.1)^2" for term in OPENMM_EXPRESSIONS.values())
    )
    for group in ([0, 1, 2, 3], 4, "ALA2:CA", 0, "NME3:*", "ACE1:CH3"):
        force.addGroup(model.atoms.select_indices(group))
    force.addBond(range(6))
    system.addForce(force)
    assert_same_forces(model, sample_thermal_frames(system, positions), "double", 1e-8)


def test_gyration_and_coordination_match_numpy_values_and_gradients():
    text = build_peptide_pdb("ALA")
    system, positions = create_system(text, "amber99sbildn.xml")
    unrestrained, points = create_molecule(text, system), sample_thermal_frames(system, positions, 1)[0]
    masses, oxygens, hydrogens = (
        unrestrained.parameters.masses,
        unrestrained.atoms.select_indices("*:O*"),
        unrestrained.atoms.select_indices("*:H*"),
    )

    def compute_cv(x):
        x = x.reshape(-1, 3)
        gyration = np.sqrt(masses @ ((x - masses @ x / masses.sum()) ** 2).sum(1) / masses.sum())
        distances = np.linalg.norm(x[oxygens, None] - x[hydrogens], axis=2)
        return 10 * gyration + (1 / (1 + (distances / 0.3) ** 8)).sum()

    formula = "10 * radius_of_gyration('*') + coordination('*:O*', '*:H*', 0.3, 8)"
    model = create_molecule(text, system, restraints={"r": {"expression": formula, "max": 0, "force_constant": 2}})
    (energy,), (actual_gradient,) = (
        new - old
        for new, old in zip(model.compute_energies(points), unrestrained.compute_energies(points), strict=True)
    )
    differences = [
        compute_cv(points + step) ** 2 - compute_cv(points - step) ** 2 for step in 1e-6 * np.eye(points.size)
    ]
    assert energy == pytest.approx(compute_cv(points) ** 2, rel=1e-10)
    assert actual_gradient == pytest.approx(np.array(differences) / 2e-6, rel=1e-5, abs=1e-5)
    symbolic_cv = Expression(formula)(unrestrained.formulae)
    assert unrestrained.evaluate_formula(symbolic_cv, points) == pytest.approx(compute_cv(points))
    assert unrestrained.evaluate_formula(gradient(symbolic_cv**2, unrestrained.symbols)[15], points) == pytest.approx(
        actual_gradient[15]
    )


@given(strategies.integers(0, 2**32))
def test_angle_gradients_match_finite_differences(seed):
    symbols = [variable() for _ in range(12)]
    points = [symbols[offset : offset + 3] for offset in range(0, 12, 3)]
    angle = compute_bond_angle(*points[:3])
    x = np.random.default_rng(seed).normal(size=12) + 1e-7 * np.vstack([np.zeros(12), np.eye(12), -np.eye(12)])
    for formula in (angle.attach_gradient(angle.radians, angle.inverse_sine), compute_torsion(*points).radians):
        values, *gradients = evaluate_values(
            [formula, *gradient(formula, symbols)], dict(zip(symbols, x.T, strict=True))
        )
        assert np.array(gradients)[:, 0] == pytest.approx((values[1:13] - values[13:]) / 2e-7, rel=1e-4, abs=1e-5)
