"""A leapfrog step that constrains the lengths of bonds to hydrogen (SHAKE), for each heavy atom and its hydrogens."""

from collections import Counter, defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.lanes import (
    Kind,
    Local,
    ParallelSum,
    Table,
    Value,
    break_loop_if,
    is_any_lane_set,
    maximum,
    parallel,
    parameter,
    repeat,
    sum_terms,
    where,
)
from raysample.models.molecule import Molecule
from raysample.models.molecule.geometry import combine_vectors, compute_displacement, dot, scale_vector
from raysample.models.terms import Field

SHAKE_TOLERANCE = 1e-5  # relative to each bond length
_MAX_ITERATIONS = 30
_MAX_CLUSTER_BONDS = 4


class ConstraintClusters(NamedTuple):
    """The central atoms that have the same number of constrained bonds, which is zero for an unconstrained atom."""

    atoms: Array  # the central atom, then its bonded atoms
    coefficients: Array  # inverse masses; inverse squared lengths; the matrix from residuals to bond multipliers

    def integrate_step(
        self, positions: Field, velocities: Field, gradients: Field, step: Value, failures: ParallelSum
    ) -> None:
        """Kernel code: apply a kick and a drift. `failures` counts the clusters whose constraints do not converge."""
        indices, table, bond_count = (
            Table.from_array(self.atoms, Kind.INT),
            Table.from_array(self.coefficients),
            self.atoms.shape[1] - 1,
        )
        for row in parallel(len(self.atoms)):
            atoms, coefficients = indices.read_row(row), table.read_row(row)
            inv_masses = coefficients[: 1 + bond_count]
            centre, *ends = map(positions.read_atom, atoms)
            move, *end_moves = (
                combine_vectors(step, velocities.read_atom(atom), -step * step * inv_mass, gradients.read_atom(atom))
                for atom, inv_mass in zip(atoms, inv_masses, strict=True)
            )
            old_bonds = [compute_displacement(centre, end) for end in ends]
            new_bonds = [
                combine_vectors(1.0, bond, 1.0, compute_displacement(move, end_move))
                for bond, end_move in zip(old_bonds, end_moves, strict=True)
            ]
            if bond_count:
                move, *new_bonds = _apply_shake(old_bonds, [move, *new_bonds], coefficients, failures)
            centre = combine_vectors(1.0, centre, 1.0, move)
            positions.write_atom(atoms[0], centre)
            velocities.write_atom(atoms[0], scale_vector(1.0 / step, move))
            for atom, old, new in zip(atoms[1:], old_bonds, new_bonds, strict=True):
                positions.write_atom(atom, combine_vectors(1.0, centre, 1.0, new))
                velocities.write_atom(
                    atom, scale_vector(1.0 / step, combine_vectors(1.0, move, 1.0, compute_displacement(old, new)))
                )


def _apply_shake(
    old_bonds: list[list[Value]], unconstrained: list[list[Value]], coefficients: list[Value], failures: ParallelSum
) -> list[list[Value]]:
    """Return the centre's displacement and the bond vectors, after correcting `unconstrained` along `old_bonds`."""
    bond_count = len(old_bonds)
    centre_inv_mass, *inv_masses = coefficients[: 1 + bond_count]
    inverse_squares, matrix = coefficients[1 + bond_count : 1 + 2 * bond_count], coefficients[1 + 2 * bond_count :]
    state = [[Local.from_value(component) for component in vector] for vector in unconstrained]

    def read_state() -> list[list[Value]]:
        return [[component.value for component in vector] for vector in state]

    max_residual = Local()
    for _ in repeat(parameter(_MAX_ITERATIONS, Kind.INT)):
        move, *new_bonds = read_state()
        residuals = [1.0 - dot(bond, bond) * inverse for bond, inverse in zip(new_bonds, inverse_squares, strict=True)]
        max_residual.value = residual = reduce(maximum, map(abs, residuals))
        break_loop_if(~is_any_lane_set(residual > 2 * SHAKE_TOLERANCE))
        multipliers = [
            sum_terms(matrix[bond_count * a + b] * residuals[b] for b in range(bond_count)) for a in range(bond_count)
        ]
        corrections = [scale_vector(multiplier, bond) for multiplier, bond in zip(multipliers, old_bonds, strict=True)]
        centre_shift = scale_vector(
            centre_inv_mass, [sum_terms(components) for components in zip(*corrections, strict=True)]
        )
        corrected = [
            combine_vectors(1.0, centre_shift, 1.0, combine_vectors(1.0, bond, inv_mass, correction))
            for bond, inv_mass, correction in zip(new_bonds, inv_masses, corrections, strict=True)
        ]
        for vector, values in zip(state, [compute_displacement(centre_shift, move), *corrected], strict=True):
            for component, value in zip(vector, values, strict=True):
                component.value = value
    failures.add_term(where(max_residual.value > 2 * SHAKE_TOLERANCE, 1.0, 0.0))
    return read_state()


def find_constraint_clusters(molecule: Molecule) -> list[ConstraintClusters]:
    masses, constraints = molecule.parameters.masses, molecule.parameters.list_constrained_bonds()
    constraint_counts = Counter(int(atom) for entry in constraints for atom in entry[:2])
    clusters: dict[int, dict[int, float]] = {atom: {} for atom in range(len(masses)) if atom not in constraint_counts}
    for *pair, length in constraints:
        centre, end = map(int, pair)
        if constraint_counts[end] > 1 or constraint_counts[centre] > _MAX_CLUSTER_BONDS:
            labels = molecule.atoms.labels
            raise InputError(
                f"model.system: only bonds to hydrogen can be constrained, and not {labels[centre]} to {labels[end]}; "
                "create it with constraints=HBonds"
            )
        clusters.setdefault(centre, {})[end] = length
    rows = defaultdict(list)
    for centre, ends in sorted(clusters.items()):
        atoms, lengths = [centre, *ends], np.array(list(ends.values()))
        # Bond angles vary little, and only the convergence rate depends on this approximation of them.
        neighbour_count = len(molecule.atoms.neighbours[centre])
        cosines = np.where(np.eye(len(ends)), 1.0, -0.45 if neighbour_count == 3 else -1 / 3)
        coupling = cosines / masses[centre] + np.diag(1 / masses[atoms[1:]])
        matrix = np.linalg.inv(coupling) * lengths / lengths[:, None] / 2
        rows[len(ends)].append((atoms, [*1 / masses[atoms], *lengths**-2, *matrix.ravel()]))
    return [ConstraintClusters(*map(np.array, zip(*rows[size], strict=True))) for size in sorted(rows)]
