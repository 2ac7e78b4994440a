"""A network of spins of ±1 (Munakata and Oyama, eq. 27): energy = -½ Σ_{i≠j} J_ij s_i s_j - Σ b_i s_i."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.formats.bonds import read_bonds, read_fields
from raysample.formats.patterns import read_patterns
from raysample.lanes import (
    Kind,
    Local,
    PerWalker,
    RandomStreams,
    Table,
    Value,
    is_any_lane_set,
    parameter,
    repeat,
    when,
    where,
)
from raysample.limits import MAX_NEURONS
from raysample.models.base import DiscreteModel, DiscreteWalk, ModelSettings, Move, SiteSelector
from raysample.space.expressions import Quantities
from raysample.space.settings import Integer, Number
from raysample.space.variables import Levels

NETWORK = "the network"  # key of the quantity that gives a method the walk; not a valid name in expressions


class HopfieldSettings(ModelSettings):
    size: Annotated[Integer, Field(ge=2, le=MAX_NEURONS)] | None = None
    patterns: str | None = None
    couplings: str | None = None
    fields: str | None = None
    coupling: Number = 1.0

    def list_input_files(self) -> list[str]:
        return [path for path in (self.patterns, self.couplings, self.fields) if path]

    def build_model(self, files: Mapping[str, str]) -> Hopfield:
        size, patterns, couplings = self.size, None, None
        if self.patterns:
            patterns = read_patterns(files[self.patterns], self.patterns)
            size = size or patterns.shape[1]
            if patterns.shape[1] != size:
                raise InputError(f"model.size is {size}, but the patterns in {self.patterns} have {patterns.shape[1]}")
        if self.couplings:
            bonds = read_bonds(files[self.couplings], self.couplings, size, MAX_NEURONS, "model.size")
            size, couplings = bonds.site_count, np.zeros((bonds.site_count, bonds.site_count))
            couplings[tuple(bonds.pairs.T)] = self.coupling * bonds.strengths
            couplings += couplings.T
        fields = read_fields(files[self.fields], self.fields, size, MAX_NEURONS) if self.fields else np.zeros(size or 0)
        if len(fields) < 2:
            raise InputError("model: give size, the number of spins, or a file of patterns, couplings or fields")
        patterns = np.zeros((0, len(fields))) if patterns is None else patterns
        weights = np.full(len(patterns), self.coupling / len(fields))
        return Hopfield(fields, couplings, patterns, weights, len(patterns))


@dataclass
class Hopfield(DiscreteModel):
    """J is `couplings` plus Σ weight ξξ over the patterns. Walkers store their overlaps instead of that sum."""

    fields: Array
    couplings: Array | None
    patterns: Array
    weights: Array
    stored_pattern_count: int  # the patterns from `model.patterns`, whose overlaps are exposed as quantities
    is_adaptive: bool = False  # whether a method supplies the arrays of `create_tables`

    def __post_init__(self) -> None:
        self.site_count, self.log_state_count = len(self.fields), len(self.fields) * math.log(2)
        self.levels = {"magnetization": Levels(-self.site_count, self.site_count, 2)}
        self.description = f"a Hopfield network of {self.site_count} spins" + (
            f" that stores {self.stored_pattern_count} pattern{'s' * (self.stored_pattern_count > 1)}"
            if self.stored_pattern_count
            else ""
        )

    def create_tables(self) -> Arrays:
        return {"network_fields": self.fields, "network_weights": np.append(self.weights, self.weights.sum())}

    def compute_coupling_matrix(self) -> Array:
        couplings = (self.patterns.T * self.weights) @ self.patterns + (0 if self.couplings is None else self.couplings)
        np.fill_diagonal(couplings, 0.0)
        return np.asarray(couplings)

    def create_initial_states(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        return {"state": rng.choice(np.array([-1, 1], np.int8), (walker_count, self.site_count))}

    def create_walk(self) -> HopfieldWalk:
        return HopfieldWalk(self)

    def minimize_energy(self, states: Array) -> Array:
        couplings, spins, rows = self.compute_coupling_matrix(), states.astype(float), np.arange(len(states))
        local_fields = spins @ couplings + self.fields
        tolerance = 1e-12 * abs(local_fields).max()
        while (unstable := (spins * local_fields).min(1) < -tolerance).any():
            flip_indices = rows[unstable], (spins * local_fields).argmin(1)[unstable]
            spins[flip_indices] *= -1
            local_fields[unstable] += 2 * spins[flip_indices][:, None] * couplings[flip_indices[1]]
        return np.column_stack([-(spins * (spins @ couplings / 2 + self.fields)).sum(1), spins])


class HopfieldWalk(DiscreteWalk):
    """A proposal reads cached sums that only a flip changes, and flips are rare near a stored pattern."""

    def __init__(self, model: Hopfield) -> None:
        self._model, self.spins = model, PerWalker("state", model.site_count, Kind.BYTE, in_place=True)
        self.site_count, self._pattern_count = (
            parameter(model.site_count, Kind.INT),
            parameter(len(model.patterns), Kind.INT),
        )
        self._fields, self._weights = (
            Table(name) if model.is_adaptive else Table.from_array(values)
            for name, values in model.create_tables().items()
        )
        # Cache each matrix's product with the spins: the overlaps, and the local fields from the couplings.
        self._overlaps, self._bond_fields = (
            Local(len(model.patterns)),
            Local(model.site_count * (model.couplings is not None)),
        )
        self._patterns = Table.from_array(np.append(model.patterns.T, 0.0))
        self._products = [(self._patterns, self._pattern_count, self._overlaps)] * bool(len(model.patterns))
        if model.couplings is not None:
            self._products.append((Table.from_array(model.couplings.ravel()), self.site_count, self._bond_fields))
        self._energy, self._magnetization = Local(), Local()
        for _ in self.iterate_spin_updates():
            pass

    def iterate_spin_updates(self) -> Iterator[Value]:
        """Loop over the sites and rebuild the cached products. The loop body may set the site's spin."""
        for _, _, product in self._products:
            product.fill_elements(0.0)
        for site in repeat(self.site_count):
            yield site
            self._update_products(site, self.spins[site].cast_to(Kind.REAL))

    def _update_products(self, site: Value, delta: Value) -> None:
        for matrix, width, product in self._products:
            for column in repeat(width):
                product[column] += delta * matrix[site * width + column]

    def _build_quantities(self, energy: Value, magnetization: Value, site: Value | None = None) -> Quantities:
        """If `site` is given, the overlaps are those after flipping its spin."""
        overlaps = [self._overlaps[pattern] for pattern in range(self._model.stored_pattern_count)]
        if site is not None:
            delta = 2.0 * self.spins[site]
            overlaps = [
                m - delta * self._patterns[site * self._pattern_count + index] for index, m in enumerate(overlaps)
            ]
        normalized = np.array([overlap / self.site_count for overlap in overlaps], object)
        return {"energy": energy, "magnetization": magnetization, "overlap": normalized, NETWORK: self}

    def refresh_quantities(self) -> Quantities:
        self._energy.value, self._magnetization.value = 0.0, 0.0
        for site in repeat(self.site_count):
            spin = self.spins[site].cast_to(Kind.REAL)
            self._energy.value -= spin * (
                self._fields[site] + (0.5 * self._bond_fields[site] if len(self._bond_fields) else 0.0)
            )
            self._magnetization.value += spin
        for pattern in repeat(self._pattern_count):
            self._energy.value -= 0.5 * self._weights[pattern] * (self._overlaps[pattern] ** 2 - self.site_count)
        return self._build_quantities(self._energy.value, self._magnetization.value)

    def propose_move(self, site_selector: SiteSelector, random: RandomStreams) -> Move:
        site = site_selector.select_next_site()
        old_spin = self.spins[site]
        spin = old_spin.cast_to(Kind.REAL)
        # The overlaps include the spin's self-coupling, which J excludes.
        local_field = Local.from_value(self._fields[site] - spin * self._weights[self._pattern_count])
        local_field.value += self._bond_fields[site] if len(self._bond_fields) else 0.0
        for pattern in repeat(self._pattern_count):
            weight = self._weights[pattern] * self._patterns[site * self._pattern_count + pattern]
            local_field.value += weight * self._overlaps[pattern]
        energy, magnetization = (
            self._energy.value + 2.0 * spin * local_field.value,
            self._magnetization.value - 2.0 * spin,
        )

        def commit(accepted: Value) -> None:
            with when(is_any_lane_set(accepted)):
                self.spins[site] = where(accepted, -old_spin, old_spin)
                self._energy.value = where(accepted, energy, self._energy.value)
                self._magnetization.value = where(accepted, magnetization, self._magnetization.value)
                self._update_products(site, where(accepted, -2.0 * spin, 0.0))

        return Move(self._build_quantities(energy, magnetization, site), commit)
