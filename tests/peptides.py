"""Builds peptides from their sequences, and the corresponding OpenMM systems."""

import io
import random

import numpy as np
import openmm
from openmm import app, unit

from raysample.models.molecule import MoleculeSettings

# For each side-chain atom: its three reference atoms, then its bond length, angle and dihedral.
_BETA = {"CB": ("C N CA", 0.153, 110, -122)}
SIDE_CHAINS = {
    "GLY": {},
    "ALA": _BETA,
    "SER": _BETA | {"OG": ("N CA CB", 0.141, 111, -60)},
    "ASP": _BETA
    | {"CG": ("N CA CB", 0.152, 113, -60), "OD1": ("CA CB CG", 0.125, 118, 90), "OD2": ("CA CB CG", 0.125, 118, -90)},
    "PRO": {"CB": ("C N CA", 0.153, 103, -118), "CG": ("N CA CB", 0.15, 104, 25), "CD": ("CA CB CG", 0.151, 105, -35)},
}


def _compute_position(a, b, c, length, angle, dihedral):
    axis = (c - b) / np.linalg.norm(c - b)
    normal = np.cross(b - a, axis)
    normal /= np.linalg.norm(normal)
    angle, dihedral = np.radians([angle, dihedral])
    radial = np.cos(dihedral) * np.cross(normal, axis) + np.sin(dihedral) * normal
    return c + length * (np.sin(angle) * radial - np.cos(angle) * axis)


def _build_heavy_atoms(sequence, phi, psi, capped):
    chain = [np.array([0.0, 0.14, 0.0]), np.zeros(3), np.array([0.143, -0.052, 0.0])]
    residues = [("ACE", {"CH3": chain[1], "C": chain[2], "O": _compute_position(*chain, 0.123, 121, psi + 180)})]
    for name in sequence:
        for geometry in ((0.134, 116, psi), (0.145, 122, 180), (0.152, 111, -65 if name == "PRO" else phi)):
            chain.append(_compute_position(*chain[-3:], *geometry))
        atoms = dict(zip(("N", "CA", "C"), chain[-3:], strict=True))
        atoms["O"] = _compute_position(*chain[-3:], 0.123, 121, psi + 180)
        for atom, (reference_atoms, *geometry) in SIDE_CHAINS[name].items():
            atoms[atom] = _compute_position(*(atoms[other] for other in reference_atoms.split()), *geometry)
        residues.append((name, atoms))
    nitrogen = _compute_position(*chain[-3:], 0.134, 116, psi)
    if not capped:
        residues[-1][1]["OXT"] = nitrogen
        return residues[1:]
    return [*residues, ("NME", {"N": nitrogen, "C": _compute_position(*chain[-2:], nitrogen, 0.145, 122, 180)})]


def create_context(system, positions, platform="Reference", **properties):
    integrator = openmm.LangevinMiddleIntegrator(300, 1.0, 0.002)
    integrator.setRandomNumberSeed(1)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName(platform), properties)
    context.setPositions(positions)
    return context


def create_system(pdb_text, *force_fields, **options):
    """Return an OpenMM System with constrained bonds to hydrogen, and the positions in `pdb_text`."""
    structure = app.PDBFile(io.StringIO(pdb_text))
    system = app.ForceField(*force_fields).createSystem(structure.topology, constraints=app.HBonds, **options)
    return system, structure.positions


def create_molecule(pdb_text, system, **settings):
    files = {"structure.pdb": pdb_text, "system.xml": openmm.XmlSerializer.serialize(system)}
    return MoleculeSettings(kind="molecule", structure="structure.pdb", system="system.xml", **settings).build_model(
        files
    )


def build_peptide_pdb(sequence, phi=-140, psi=150, capped=True, relaxing_steps=100):
    """Return the text of a PDB file with hydrogens. The caps are ACE and NME."""
    topology, positions = app.Topology(), []
    chain = topology.addChain("A")
    for name, atoms in _build_heavy_atoms(sequence.split(), phi, psi, capped):
        residue = topology.addResidue(name, chain)
        for atom, position in atoms.items():
            topology.addAtom(atom, app.element.get_by_symbol(atom[0]), residue)
            positions.append(openmm.Vec3(*position))
    topology.createStandardBonds()
    random.seed(1)  # Modeller initialises the hydrogen positions randomly
    modeller = app.Modeller(topology, positions * unit.nanometer)
    modeller.addHydrogens(platform=openmm.Platform.getPlatformByName("Reference"))
    context = create_context(app.ForceField("amber99sbildn.xml").createSystem(modeller.topology), modeller.positions)
    openmm.LocalEnergyMinimizer.minimize(context, maxIterations=relaxing_steps)
    pdb_text = io.StringIO()
    app.PDBFile.writeModel(modeller.topology, context.getState(getPositions=True).getPositions(), pdb_text)
    return pdb_text.getvalue() + "END\n"


def sample_thermal_frames(system, positions, frame_count=4, steps_per_frame=100):
    """Return the coordinates of each frame, with its energy and gradient from OpenMM's Reference platform."""
    context, rows = create_context(system, positions), []
    context.applyConstraints(1e-6)
    context.setVelocitiesToTemperature(600, 1)  # half of the kinetic energy becomes potential energy
    for _ in range(frame_count):
        context.getIntegrator().step(steps_per_frame)
        state = context.getState(getPositions=True, getEnergy=True, getForces=True)
        quantities = state.getPositions(asNumpy=True), state.getPotentialEnergy(), -state.getForces(asNumpy=True)
        rows.append([np.ravel(quantity.value_in_unit_system(unit.md_unit_system)) for quantity in quantities])
    points, energies, gradients = map(np.array, zip(*rows, strict=True))
    return points, energies[:, 0], gradients
