"""Sums over tables of atoms, evaluated by run-time loops. In a user's model, each coordinate counts as an atom."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.lanes import (
    Kind,
    Local,
    Operand,
    ParallelSum,
    Table,
    Value,
    call_external,
    declare_parallel_terms,
    evaluate_values,
    get_threads_per_walker,
    gradient,
    iterate_rows,
    parallel,
    variable,
    where,
)

_TERMS_PER_BATCH = 2**16
Sites = list[list[Value]]  # for each atom of a row, its values in every field


class Field(NamedTuple):
    """`width` variables for each atom."""

    values: Local
    width: int = 3

    def read_atom(self, atom: Value | int) -> list[Value]:
        return [self.values[atom * self.width + offset] for offset in range(self.width)]

    def write_atom(self, atom: Value | int, components: Sequence[Operand]) -> None:
        for offset in range(self.width):
            self.values[atom * self.width + offset] = components[offset]

    def add_to_atom(self, atom: Value | int, components: Sequence[Value]) -> None:
        for offset in range(self.width):
            if not components[offset].is_constant(0):
                self.values.add_term(atom * self.width + offset, components[offset])


def _create_row_reader(integers: Array, reals: Array) -> Callable[[Value], tuple[list[Value], list[Value]]]:
    """Kernel code: create a function that reads one row of `integers` and of `reals`."""
    indices, parameters = Table.from_array(integers, Kind.INT), Table.from_array(reals) if reals.size else None
    return lambda row: (indices.read_row(row), parameters.read_row(row) if parameters else [])


class Rows:
    """A table of atom indices and parameters.

    Rows with the same first `cached_count` atoms form a run, during which those atoms stay in registers.
    """

    def __init__(self, atoms: Array, parameters: Array, cached_count: int = 0) -> None:
        order = np.lexsort(atoms.T[::-1])
        self.atoms, self.parameters, self._cached_count = atoms[order], parameters[order], cached_count
        prefixes = self.atoms[:, :cached_count]
        starts = np.flatnonzero(np.r_[True, (prefixes[1:] != prefixes[:-1]).any(1)])[: len(atoms)]
        self._runs = np.column_stack([starts, np.diff(starts, append=len(atoms)), prefixes[starts]])

    def __len__(self) -> int:
        return len(self.atoms)

    def split_runs(self, thread_count: int) -> tuple[Array, Array | slice, int]:
        """Return the runs for `thread_count` threads, the row order of their table, and the stride within a run.

        Adjacent threads read adjacent rows of the table, which belong to different runs, so that concurrent additions
        to one atom are rare.
        """
        if thread_count == 1:
            return self._runs, slice(None), 1
        starts, counts = self._runs[:, :2].T
        # Use the shortest segments that need no more passes over the threads than the unsplit runs.
        max_segments = thread_count * -(-len(counts) // thread_count)
        length = next(length for length in itertools.count(1) if (-(-counts // length)).sum() <= max_segments)
        segment, run = np.nonzero(np.arange(0, counts.max(), length)[:, None] < counts)
        row_counts = np.minimum(counts[run] - segment * length, length)
        order = starts[run] + segment * length + np.minimum(np.arange(length)[:, None], row_counts - 1)
        return np.column_stack([np.arange(len(run)), row_counts, self._runs[run, 2:]]), order.ravel(), len(run)

    def visit_rows(
        self, sources: Sequence[Field], sinks: Sequence[Field], body: Callable[[Sites, list[Value]], Sites]
    ) -> None:
        """Kernel code: for each row, `body` maps its atoms' `sources` and its parameters to increments of `sinks`."""
        if not len(self):
            return

        def read_sources(atom: Value) -> list[Value]:
            return [value for field in sources for value in field.read_atom(atom)]

        def add_to_sinks(atom: Value, components: list[Value]) -> None:
            for field in sinks:
                field.add_to_atom(atom, components)
                components = components[field.width :]

        declare_parallel_terms(len(self))
        runs, order, row_stride = self.split_runs(get_threads_per_walker())
        run_table, read_row = (
            Table.from_array(runs, Kind.INT),
            _create_row_reader(self.atoms[order, self._cached_count :], self.parameters[order]),
        )
        for run in parallel(len(runs)):
            first_row, row_count, *cached_atoms = run_table.read_row(run)
            cached_sites = [read_sources(atom) for atom in cached_atoms]
            cached_sums = [[Local.from_value(0.0) for field in sinks for _ in range(field.width)] for _ in cached_atoms]
            for offset in iterate_rows(row_count):
                other_atoms, parameters = read_row(first_row + offset * row_stride)
                increments = body([*cached_sites, *map(read_sources, other_atoms)], parameters)
                for sums, components in zip(cached_sums, increments, strict=False):
                    for accumulator, component in zip(sums, components, strict=True):
                        accumulator.value += component
                for atom, components in zip(other_atoms, increments[len(cached_atoms) :], strict=True):
                    add_to_sinks(atom, components)
            for atom, sums in zip(cached_atoms, cached_sums, strict=True):
                add_to_sinks(atom, [accumulator.value for accumulator in sums])


def compute_site_gradient(value: Value, sites: Sites) -> Sites:
    derivatives = iter(gradient(value, [component for site in sites for component in site]))
    return [[next(derivatives) for _ in site] for site in sites]


class Terms(NamedTuple):
    """The sum of `term` over the rows."""

    rows: Rows
    term: Callable[[Sites, list[Value]], Value]

    def record_sum(self, sources: Sequence[Field], gradients: Sequence[Field] = (), factor: Operand = 1.0) -> Value:
        """Kernel code: the sum times `factor`. Its gradient is added to `gradients`, which correspond to `sources`."""
        return record_total([self], sources, gradients, factor)

    def record_delta(self, x: Local, index: Value | int, old_value: Value) -> Value:
        """Kernel code: the change in the sum since `x[index]` was `old_value`. Each atom is an element of `x`."""
        atoms, counts = self.rows.atoms, np.bincount(self.rows.atoms.ravel(), minlength=len(x))
        rows = np.argsort(atoms.ravel(), kind="stable") // atoms.shape[1]
        first_row, row_count = Table.from_array(
            np.column_stack([np.cumsum(counts) - counts, counts]), Kind.INT
        ).read_row(index)
        read_row, delta = _create_row_reader(atoms[rows], self.rows.parameters[rows]), ParallelSum()
        for offset in parallel(row_count):
            row_atoms, parameters = read_row(first_row + offset)
            new_sites = [[x[atom]] for atom in row_atoms]
            old_sites = [
                [where(atom == index, old_value, *site)] for atom, site in zip(row_atoms, new_sites, strict=True)
            ]
            delta.add_term(self.term(new_sites, parameters) - self.term(old_sites, parameters))
        return delta.get_total()

    def create_formula(self, x: Sequence[Value], width: int) -> Value:
        """The sum as an expression in `x`, with `width` elements per atom, for use outside a kernel."""
        atoms, parameters = self.rows.atoms, {variable(): column for column in self.rows.parameters.T}
        sites = [[variable() for _ in range(width)] for _ in atoms.T]
        symbols, term = [symbol for site in sites for symbol in site], self.term(sites, list(parameters))
        columns = (atoms.T[:, None] * width + np.arange(width)[:, None]).reshape(len(symbols), -1)

        def evaluate_sum(points: Array, with_gradient: bool) -> tuple[Array, Array]:
            outputs = [term, *(gradient(term, symbols) if with_gradient else ())]
            sums, gradients = np.zeros(len(points)), np.zeros(points.shape)
            for rows in np.array_split(np.arange(len(points)), 1 + len(points) * len(atoms) // _TERMS_PER_BATCH):
                block = points[rows]
                inputs = {symbol: block[:, indices] for symbol, indices in zip(symbols, columns, strict=True)}
                values, *derivatives = evaluate_values(outputs, parameters | inputs)
                sums[rows] = values.sum(1)
                for indices, derivative in zip(columns, derivatives, strict=False):
                    np.add.at(gradients, (rows[:, None], indices), derivative)
            return sums, gradients

        return call_external(evaluate_sum, x)


def record_total(
    sums: Iterable[Terms], sources: Sequence[Field], gradients: Sequence[Field] = (), factor: Operand = 1.0
) -> Value:
    """Kernel code: `Terms.record_sum` for all `sums` together, so that the threads synchronise only once."""
    total = ParallelSum()
    for terms in sums:
        # Each sum starts from zero, so that its terms are not rounded to the magnitude of the others.
        subtotal = Local.from_value(0.0)

        def accumulate_term(
            sites: Sites, parameters: list[Value], terms: Terms = terms, subtotal: Local = subtotal
        ) -> Sites:
            value = terms.term(sites, parameters) * factor
            subtotal.value += value
            return compute_site_gradient(value, sites) if gradients else [[] for _ in sites]

        terms.rows.visit_rows(sources, gradients, accumulate_term)
        total.add_term(subtotal.value)
    return total.get_total()
