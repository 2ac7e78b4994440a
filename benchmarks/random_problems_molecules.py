"""Random chains of four atoms. Without forces between the ends, each internal coordinate has a closed-form profile."""

import numpy as np
import openmm
from random_problems_base import GeneratedProblem, choose_item, compute_quadrature, draw_log_uniform

from raysample.space.units import MOLECULAR_UNITS


def create_chain_files(mass, bond, angle, torsions):
    """`bond` is (nm, kJ/mol/nm²), `angle` is (radians, kJ/mol/rad²), and each torsion is (periodicity, phase, k)."""
    system = openmm.System()
    forces = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce(), openmm.PeriodicTorsionForce()
    for _ in range(4):
        system.addParticle(mass)
    for atom in range(3):
        forces[0].addBond(atom, atom + 1, *bond)
    for atom in range(2):
        forces[1].addAngle(atom, atom + 1, atom + 2, *angle)
    for torsion in torsions:
        forces[2].addTorsion(0, 1, 2, 3, *torsion)
    for force in forces:
        system.addForce(force)
    x, y = np.cos(angle[0]), np.sin(angle[0])
    positions = 10 * bond[0] * np.array([(x, y, 0), (0, 0, 0), (1, 0, 0), (1 - x, -y, 0)])
    lines = [
        f"HETATM{serial:5d}  C{serial}  UNK A   1    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00           C"
        for serial, (x, y, z) in enumerate(positions, 1)
    ]
    return {"system.xml": openmm.XmlSerializer.serialize(system), "chain.pdb": "\n".join(lines)}


def generate_molecule_problem(rng):
    temperature, mass = rng.uniform(250, 450), rng.uniform(12, 16)
    kT = temperature * MOLECULAR_UNITS.boltzmann_constant
    bond, angle = (
        (rng.uniform(0.14, 0.16), draw_log_uniform(rng, 5e4, 3e5)),
        (rng.uniform(1.8, 2.1), rng.uniform(300, 700)),
    )
    torsions = [(periodicity, rng.uniform(0, 6), rng.uniform(0, 6)) for periodicity in (1, 2, 3)]
    kind = choose_item(rng, ["dihedral", "dihedral", "angle", "distance"])
    deviations = np.array([-1, 1]) * rng.uniform(2, 5.5, 2)
    if kind == "dihedral":
        atoms = [0, 1, 2, 3]
        bounds = np.array([-180, 180]) if rng.random() < 0.6 else rng.uniform(-90, 90) + 15 * deviations
    elif kind == "angle":
        atoms, bounds = [0, 1, 2], np.degrees(angle[0] + deviations * np.sqrt(kT / angle[1]))
    else:
        atoms, bounds = [1, 2], bond[0] + deviations * np.sqrt(kT / bond[1])
    bin_count = round(draw_log_uniform(rng, 12, 100))
    nodes, weights = compute_quadrature(np.linspace(*bounds, bin_count + 1))
    radians = np.radians(nodes)
    if kind == "dihedral":
        weights *= np.exp(-sum(k * np.cos(n * radians - phase) for n, phase, k in torsions) / kT)
    elif kind == "angle":
        weights *= np.sin(radians) * np.exp(-angle[1] / 2 * (radians - angle[0]) ** 2 / kT)
    else:
        weights *= nodes**2 * np.exp(-bond[1] / 2 * (nodes - bond[0]) ** 2 / kT)
    config = {
        "model": {"kind": "molecule", "structure": "chain.pdb", "system": "system.xml"},
        "dynamics": {"kind": "langevin", "temperature": temperature},
        "cv": {"s": {kind: atoms, "min": bounds[0], "max": bounds[1], "bins": bin_count}},
        "method": {"kind": "abf"},
    }
    description = (
        f"abf molecule, bond constant {bond[1]:.1e}: {kind} from {bounds[0]:.3g} to {bounds[1]:.3g}, {bin_count} bins"
    )
    log_weight = np.log(weights.reshape(bin_count, -1).sum(1))
    return GeneratedProblem(description, config, log_weight, create_chain_files(mass, bond, angle, torsions))
