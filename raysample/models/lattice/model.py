"""The lattice of the Ising and Potts models: discrete site states, with an energy for equal neighbours."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.formats.bonds import Bonds
from raysample.lanes import Kind, Local, RandomStreams, Table, Value, each, minimum, parameter, repeat, where
from raysample.models.base import DiscreteModel, DiscreteWalk, Move, SiteSelector
from raysample.space.expressions import Quantities
from raysample.space.variables import Levels

_INT8_MAX = 127
_MAX_TABULATED_JUMP = 8
_MAX_ROW_LENGTH = 8  # of a table of neighbours
_MAX_UNIT_COUNT = 10**4  # per largest value; far above this, any values count as multiples, and energies overflow


def _find_common_unit(values: Array) -> float | None:
    """Find the largest unit of which all `values` are small integer multiples."""
    magnitudes = np.unique(abs(values[values != 0]))
    if len(magnitudes) > _INT8_MAX:
        return None
    ratios = [Fraction(magnitude / magnitudes[-1]).limit_denominator(_INT8_MAX) for magnitude in magnitudes]
    unit_count = math.lcm(*(ratio.denominator for ratio in ratios))
    if unit_count > _MAX_UNIT_COUNT:
        return None
    unit = float(magnitudes[-1]) / unit_count
    return unit if np.allclose(magnitudes / unit, np.rint(magnitudes / unit), rtol=0, atol=1e-9) else None


class Lattice(DiscreteModel):
    """energy = offset - Σ strength [neighbours are equal] - field Σ [site is in state 0]."""

    def __init__(self, description: str, bonds: Bonds, state_count: int, field: float, offset: float) -> None:
        if not (bonds.strengths.any() or field):
            raise InputError("model: every coupling is zero, so the energy is constant")
        self.description, self.site_count, self.state_count, self.offset = (
            description,
            bonds.site_count,
            state_count,
            offset,
        )
        self.log_state_count, self.has_binary_sites = self.site_count * math.log(state_count), state_count == 2
        self.state_values: Array = np.arange(state_count)  # the user-visible value of each state
        self.neighbours, strengths = bonds.build_neighbour_table()
        unit = _find_common_unit(np.append(bonds.strengths, field))
        # Integer multiples of one unit make the energy exact, and 8-bit ones fit 64 walkers in a register.
        self.energy_unit = unit or 1.0
        self.strengths = np.rint(strengths / unit) if unit else strengths
        self.field = round(field / unit) if unit else field
        max_deltas = abs(self.strengths).sum(1) + abs(self.field)
        self.kind = Kind.BYTE if unit and max_deltas.max() <= _INT8_MAX else Kind.REAL
        self.levels = {
            "magnetization": Levels(
                -self.site_count / (state_count - 1), self.site_count, state_count / (state_count - 1)
            )
        }
        self.units_per_level = 2 if state_count == 2 and not (max_deltas % 2).any() else 1
        if unit:
            self.levels["energy"] = self._compute_energy_levels(bonds.strengths, field, unit * self.units_per_level)
        if self.kind == Kind.BYTE and max_deltas.max() <= _MAX_TABULATED_JUMP * self.units_per_level:
            self.max_level_jump = int(max_deltas.max()) // self.units_per_level

    def _compute_energy_levels(self, strengths: Array, field: float, spacing: float) -> Levels:
        terms = np.append(strengths, field * self.site_count)
        reference = self.offset - float(terms.sum())  # all sites in state 0: a level that always exists
        levels_below, levels_above = (
            math.floor(total / spacing + 1e-6) for total in (-terms[terms < 0].sum(), terms[terms > 0].sum())
        )
        return Levels(reference - levels_below * spacing, reference + levels_above * spacing, spacing)

    def create_initial_states(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        return {"state": rng.integers(self.state_count, size=(walker_count, self.site_count), dtype=np.int8)}

    def create_walk(self) -> DiscreteWalk:
        return _Walk(self)

    def _compute_binding_energy(self, state: Array, sites: Array, values: Array | int) -> Array:
        """The energy decrease, in `energy_unit`, from the bonds and field of each of `sites` if set to `values`."""
        is_equal = state[self.neighbours[sites]] == np.reshape(values, (-1, 1))
        return np.asarray((self.strengths[sites] * is_equal).sum(1) + self.field * (values == 0))

    def _minimize_state(self, state: Array) -> Array:
        """Each iteration updates every site whose best change lowers the energy more than any neighbour's does."""
        gain, best_state, stale = np.zeros(self.site_count), state.copy(), np.arange(self.site_count)
        tolerance = 1e-12 * abs(self.strengths).max()
        while True:
            gain[stale], current = 0.0, self._compute_binding_energy(state, stale, state[stale])
            for value in range(self.state_count):
                gains = self._compute_binding_energy(state, stale, value) - current
                is_better = gains > gain[stale] + tolerance
                gain[stale[is_better]], best_state[stale[is_better]] = gains[is_better], value
            if not len(candidates := np.flatnonzero(gain)):
                return state
            # Break ties randomly, or a row of tied sites would update sequentially.
            rank = np.zeros(self.site_count, int)
            shuffled = np.random.default_rng(0).permutation(candidates)
            rank[shuffled[np.argsort(gain[shuffled], kind="stable")]] = np.arange(1, 1 + len(candidates))
            selected = candidates[rank[candidates] >= rank[self.neighbours[candidates]].max(1)]
            state[selected] = best_state[selected]
            stale = np.union1d(selected, self.neighbours[selected])

    def minimize_energy(self, states: Array) -> Array:
        rows, sites = [], np.arange(self.site_count)
        for state in map(self._minimize_state, states.astype(np.int8)):
            twice_coupling = self._compute_binding_energy(state, sites, state).sum() + self.field * (state == 0).sum()
            rows.append(np.append(self.offset - self.energy_unit * twice_coupling / 2, self.state_values[state]))
        return np.array(rows)

    def count_transitions(self, random: RandomStreams) -> dict[int, Value]:
        max_jump = self.max_level_jump or 0
        jumps = [jump for jump in range(-max_jump, max_jump + 1) if jump]
        sites, counts = _Sites(self), [Local.from_value(0.0) for _ in jumps]
        site_count = parameter(self.site_count, Kind.INT)
        for batch in repeat(parameter(-(-self.site_count // _INT8_MAX), Kind.INT)):
            byte_counts, shift = [Local.from_value(0, Kind.BYTE) for _ in jumps], sites.draw_state_shift(random)
            for offset in repeat(minimum(site_count - batch * _INT8_MAX, _INT8_MAX)):
                site = batch * _INT8_MAX + offset
                delta = sites.compute_energy_delta(site, sites.shift_state(site, shift))
                for counter, jump in zip(byte_counts, jumps, strict=True):
                    counter.value += (delta == jump * self.units_per_level).cast_to(Kind.BYTE)
            for count, counter in zip(counts, byte_counts, strict=True):
                count.value += counter.value
        return {jump: count.value for jump, count in zip(jumps, counts, strict=True)}


class _Sites:
    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        self.state = lattice.declare_sites()
        self.field = parameter(float(lattice.field), lattice.kind) if lattice.field else 0

    def iterate_bonds(self, site: Value) -> Iterator[tuple[Value, Value | int]]:
        """Yield the state of each neighbour of `site`, and the bond strength."""
        lattice = self.lattice
        degree, is_uniform = lattice.neighbours.shape[1], (lattice.strengths == 1).all()
        # A short row is read in one access, which is a single GPU instruction.
        row_length = degree if degree <= _MAX_ROW_LENGTH else 1
        neighbours = Table.from_array(lattice.neighbours.reshape(-1, row_length), Kind.INT)
        strengths = None if is_uniform else Table.from_array(lattice.strengths.reshape(-1, row_length), lattice.kind)
        for segment in each(degree // row_length):
            row = site * (degree // row_length) + segment
            for column, neighbour in enumerate(neighbours.read_row(row)):
                yield self.state[neighbour], 1 if strengths is None else strengths.read_row(row)[column]

    def draw_state_shift(self, random: RandomStreams) -> Value | int:
        state_count = self.lattice.state_count
        return 1 if state_count == 2 else (random.draw_integer(state_count - 1) + 1).cast_to(Kind.BYTE)

    def shift_state(self, site: Value, shift: Value | int) -> Value:
        if self.lattice.state_count == 2:
            return self.state[site] ^ 1
        new_state = self.state[site] - shift
        return where(new_state < 0, new_state + self.lattice.state_count, new_state)

    def compute_energy_delta(self, site: Value, new_state: Value) -> Value:
        """The energy change, in `energy_unit`, if `site` is set to `new_state`."""
        kind, old_state = self.lattice.kind, self.state[site]
        delta = Local.from_value(
            where(old_state == 0, self.field, 0).cast_to(kind) - where(new_state == 0, self.field, 0).cast_to(kind),
            kind,
        )
        for neighbour, strength in self.iterate_bonds(site):
            if self.lattice.state_count == 2 and isinstance(strength, int):  # the else branch, without masks
                delta.value += 2 * (neighbour ^ new_state) - 1
            else:
                delta.value = where(neighbour == old_state, delta.value + strength, delta.value)
                delta.value = where(neighbour == new_state, delta.value - strength, delta.value)
        return delta.value


class _Walk(DiscreteWalk):
    def __init__(self, lattice: Lattice) -> None:
        self._lattice, self._sites = lattice, _Sites(lattice)
        # The energy in `energy_unit`; or, if jumps are tabulated, the index of its level.
        self._energy = Local(kind=Kind.INT if lattice.kind == Kind.BYTE else Kind.REAL)
        self._zero_count = Local(kind=Kind.INT)
        self._recompute_totals()

    def _recompute_totals(self) -> None:
        sites = self._sites
        twice_energy, self._zero_count.value = (
            Local.from_value(0, self._energy.kind),
            0,
        )  # each bond is counted from both ends
        for site in repeat(parameter(self._lattice.site_count, Kind.INT)):
            site_state, bond_sum = sites.state[site], Local.from_value(0, self._lattice.kind)
            for neighbour, strength in sites.iterate_bonds(site):
                bond_sum.value = where(neighbour == site_state, bond_sum.value + strength, bond_sum.value)
            twice_energy.value -= 2 * where(site_state == 0, sites.field, 0).cast_to(twice_energy.kind) + bond_sum.value
            self._zero_count.value += site_state == 0
        self._energy.value = twice_energy.value / 2
        if (lattice := self._lattice).max_level_jump is not None:
            min_energy = round((lattice.levels["energy"].min_value - lattice.offset) / lattice.energy_unit)
            self._energy.value = (self._energy.value - parameter(min_energy, Kind.INT)) >> (lattice.units_per_level - 1)

    def _apply_delta(self, delta: Value) -> tuple[Value, Value | None]:
        """Return the energy after a change of `delta` (in `energy_unit`), and the move's `transition`."""
        lattice, energy = self._lattice, self._energy.value
        if lattice.max_level_jump is None:
            return energy + delta, None
        column = (delta + lattice.max_level_jump * lattice.units_per_level).cast_to(Kind.INT) >> (
            lattice.units_per_level - 1
        )
        return energy + (column - lattice.max_level_jump), energy * (2 * lattice.max_level_jump + 1) + column

    def _build_quantities(self, energy: Value, zero_count: Value) -> Quantities:
        lattice = self._lattice
        spacing, origin = lattice.energy_unit, lattice.offset
        if lattice.max_level_jump is not None:
            origin, _, spacing = lattice.levels["energy"]
        magnetization = lattice.levels["magnetization"]
        return {
            "energy": energy * parameter(spacing) + parameter(origin),
            "magnetization": zero_count * magnetization.spacing + parameter(magnetization.min_value),
        }

    def refresh_quantities(self) -> Quantities:
        if self._lattice.kind == Kind.REAL:
            self._recompute_totals()
        return self._build_quantities(self._energy.value, self._zero_count.value)

    def propose_move(self, site_selector: SiteSelector, random: RandomStreams) -> Move:
        sites, site = self._sites, site_selector.select_next_site()
        old_state, new_state = sites.state[site], sites.shift_state(site, sites.draw_state_shift(random))
        delta = sites.compute_energy_delta(site, new_state)
        energy, transition = self._apply_delta(delta)
        zero_count = self._zero_count.value + (
            (new_state == 0).cast_to(Kind.BYTE) - (old_state == 0).cast_to(Kind.BYTE)
        )

        def commit(accepted: Value) -> None:
            sites.state[site] = where(accepted, new_state, old_state)
            self._energy.value = where(accepted, energy, self._energy.value)
            self._zero_count.value = where(accepted, zero_count, self._zero_count.value)

        return Move(self._build_quantities(energy, zero_count), commit, transition)
