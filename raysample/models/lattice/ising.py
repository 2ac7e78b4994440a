"""Spins of ±1: energy = -Σ J s_i s_j - field Σ s_i."""

from collections.abc import Mapping

import numpy as np

from raysample.models.lattice.bonds import LatticeSettings
from raysample.models.lattice.model import Lattice


class IsingSettings(LatticeSettings):
    def build_model(self, files: Mapping[str, str]) -> Lattice:
        bonds = self.load_bonds(files)
        # s_i s_j = 2 [s_i = s_j] - 1
        offset = float(bonds.strengths.sum()) + self.field * bonds.site_count
        doubled_bonds = bonds._replace(strengths=2 * bonds.strengths)
        model = Lattice(
            f"{bonds.site_count} Ising spins with {len(bonds.pairs)} bonds", doubled_bonds, 2, 2 * self.field, offset
        )
        model.state_values = np.array([1, -1])
        if not self.field and bonds.is_bipartite():  # flipping one sublattice negates the energy
            model.symmetry_energy = 0.0
        return model
