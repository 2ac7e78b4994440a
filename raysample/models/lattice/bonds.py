"""The coupled site pairs of a lattice and their coupling strengths."""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field

from raysample.errors import InputError
from raysample.formats.bonds import Bonds, read_bonds
from raysample.limits import MAX_SITES
from raysample.models.base import ModelSettings
from raysample.space.settings import Integer, Number


class LatticeSettings(ModelSettings):
    shape: Annotated[list[Annotated[Integer, Field(ge=2)]], Field(min_length=1)] | None = None
    couplings: str | None = None
    coupling: Number = 1.0
    field: Number = 0.0

    def list_input_files(self) -> list[str]:
        return [self.couplings] if self.couplings else []

    def load_bonds(self, files: Mapping[str, str]) -> Bonds:
        site_count = math.prod(self.shape) if self.shape else None
        if site_count and site_count > MAX_SITES:
            raise InputError(f"model.shape: a lattice may have at most {MAX_SITES:,} sites, not {site_count:,}")
        if self.couplings:
            bonds = read_bonds(files[self.couplings], self.couplings, site_count)
        elif self.shape:
            bonds = create_periodic_bonds(self.shape)
        else:
            raise InputError("model: give shape, such as [32, 32], or a file of couplings")
        return bonds._replace(strengths=bonds.strengths * self.coupling)


def create_periodic_bonds(shape: list[int]) -> Bonds:
    index = np.arange(math.prod(shape)).reshape(shape)
    pairs = np.concatenate([np.c_[index.ravel(), np.roll(index, -1, axis).ravel()] for axis in range(len(shape))])
    return Bonds(index.size, pairs, np.ones(len(pairs)))
