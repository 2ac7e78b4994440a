"""Sites with q states: energy = -Σ J [s_i = s_j] - field Σ [s_i = 0]."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from raysample.models.lattice.bonds import LatticeSettings
from raysample.models.lattice.model import Lattice
from raysample.space.settings import Integer


class PottsSettings(LatticeSettings):
    states: Annotated[Integer, Field(ge=2, le=127)]

    def build_model(self, files: Mapping[str, str]) -> Lattice:
        bonds = self.load_bonds(files)
        description = f"{bonds.site_count} Potts sites of {self.states} states with {len(bonds.pairs)} bonds"
        return Lattice(description, bonds, self.states, self.field, 0.0)
