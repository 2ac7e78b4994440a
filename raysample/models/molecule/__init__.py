"""A molecule under a classical force field, in kJ/mol, nm, ps and atomic mass units."""

from raysample.models.molecule.model import Molecule, MoleculeSettings

__all__ = ["Molecule", "MoleculeSettings"]
