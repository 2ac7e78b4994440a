"""The terms of a force field, each as a parameter table and a function for the energy of one row."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from raysample.arrays import Array
from raysample.lanes import Kind, Table, Value, as_value, clip, reciprocal, rint, rsqrt, sqrt_normal, sum_terms
from raysample.models.molecule.geometry import (
    Vector,
    attach_radial_gradient,
    compute_bond_angle,
    compute_displacement,
    compute_torsion,
    dot,
)
from raysample.models.molecule.parameters import Entry, Parameters, split_entries
from raysample.models.terms import Rows, Sites, Terms
from raysample.space.grid import wrap_periodic

FORCE_RESOLUTION = 2.0**-12  # kJ/mol/nm, about the rounding of a bond's force in single precision
_TILE_SIZE = 3  # atoms cached in registers during the loop over the other atoms
_TWO_PI = 2 * math.pi
_BOND_FIRST = [1, 2, 0, 3]  # torsions about one bond share the subexpressions of that bond


def create_vacuum_terms(parameters: Parameters) -> list[Terms]:
    triples, angles = split_entries(parameters.angles, 3, 2)
    all_terms = [
        Terms(Rows(*split_entries(parameters.bonds, 2, 2)), _compute_bond_energy),
        Terms(Rows(triples[:, [1, 0, 2]], angles, cached_count=1), _compute_angle_energy),
        *_create_torsion_terms(parameters.torsions),
        Terms(Rows(*split_entries(parameters.impropers, 4, 3)), _compute_improper_energy),
        *_create_map_terms(parameters),
        *_create_pair_terms(parameters.pairs),
    ]
    return [terms for terms in all_terms if len(terms.rows)]


def _compute_bond_energy(sites: Sites, constants: list[Value]) -> Value:
    (length, stiffness), delta = constants, compute_displacement(*sites)
    inverse = rsqrt(dot(delta, delta))
    stretch = dot(delta, delta) * inverse - length
    return attach_radial_gradient(0.5 * stiffness * stretch * stretch, delta, stiffness * stretch * inverse)


def _compute_angle_energy(sites: Sites, constants: list[Value]) -> Value:
    (apex, first, last), (rest_angle, stiffness) = sites, constants
    angle = compute_bond_angle(first, apex, last, rest_angle)
    return angle.attach_gradient(0.5 * stiffness * angle.radians**2, stiffness * angle.radians_over_sine)


def _evaluate_poly(x: Value, coefficients: Sequence[Value]) -> tuple[Value, Value]:
    """Evaluate a polynomial and its derivative at `x` by Horner's method."""
    value = derivative = as_value(0.0)
    for coefficient in reversed(coefficients):
        value, derivative = value * x + coefficient, derivative * x + value
    return value, derivative


def _create_torsion_terms(torsions: list[Entry]) -> Iterator[Terms]:
    """Sum the harmonics of each atom quadruple as P(cos) + sin Q(cos), for polynomials P and Q. Q is usually zero."""
    degree = int(max((entry[4] for entry in torsions), default=0))
    cosines, sines = np.zeros((2, degree + 1, degree + 1))
    for n in range(degree + 1):
        cosines[n, : n + 1] = Chebyshev.basis(n).convert(kind=Polynomial).coef
        sines[n, :n] = cosines[n, 1 : n + 1] * np.arange(1, n + 1) / max(n, 1)
    series: dict[Entry, Array] = defaultdict(lambda: np.zeros((2, degree + 1)))
    for *atoms, harmonic, phase, k in torsions:
        series[tuple(atoms)] += k * np.array(
            [cosines[0] + math.cos(phase) * cosines[int(harmonic)], math.sin(phase) * sines[int(harmonic)]]
        )
    quadruples, coefficients = (
        np.array(list(series), int).reshape(-1, 4),
        np.reshape(list(series.values()), (-1, 2, degree + 1)),
    )
    is_reversed = quadruples[:, 1] > quadruples[:, 2]
    quadruples[is_reversed] = quadruples[is_reversed, ::-1]
    has_sine = abs(coefficients[:, 1]).max(1) > 1e-9  # a phase of pi is written to about twelve digits
    for mask, series_count in ((~has_sine & coefficients[:, 0].any(1), 1), (has_sine, 2)):
        if mask.any():
            size = 1 + int(np.flatnonzero(coefficients[mask, :series_count].any((0, 1))).max())

            def compute_term(sites: Sites, constants: list[Value], size: int = size) -> Value:
                torsion = compute_torsion(sites[2], sites[0], sites[1], sites[3])
                (p, dp), (q, dq) = (
                    _evaluate_poly(torsion.cos, constants[:size]),
                    _evaluate_poly(torsion.cos, constants[size:]),
                )
                return torsion.attach_gradient(
                    p + torsion.sin * q, torsion.cos * q - torsion.sin * (dp + torsion.sin * dq)
                )

            constants = coefficients[mask, :series_count, :size].reshape(-1, series_count * size)
            yield Terms(Rows(quadruples[mask][:, _BOND_FIRST], constants, cached_count=2), compute_term)


def _compute_improper_energy(sites: Sites, constants: list[Value]) -> Value:
    rest_angle, stiffness, is_periodic = constants
    torsion = compute_torsion(*sites).radians - rest_angle
    return stiffness * (torsion - is_periodic * _TWO_PI * rint(torsion * (1 / _TWO_PI))) ** 2


def _fit_spline_patches(energies: Array) -> Array:
    """Fit a periodic bicubic spline to `energies`: per cell, 16 polynomial coefficients in the offsets within it."""
    from scipy.interpolate import CubicSpline

    size = len(energies)
    pieces = CubicSpline(np.arange(size + 1), np.eye(size)[np.arange(size + 1) % size], bc_type="periodic").c[::-1]
    return np.asarray(np.einsum("aik,kl,bjl->ijab", pieces, energies, pieces, optimize=True).reshape(size * size, 16))


def _create_map_terms(parameters: Parameters) -> Iterator[Terms]:
    if not parameters.map_torsions:
        return
    atoms, map_indices = split_entries(parameters.map_torsions, 8, 1)
    used_maps, map_indices = np.unique(map_indices.ravel().astype(int), return_inverse=True)
    sizes = np.array([len(parameters.maps[index]) for index in used_maps])
    patches = np.concatenate([_fit_spline_patches(parameters.maps[index]) for index in used_maps])

    def compute_term(sites: Sites, constants: list[Value]) -> Value:
        size, first_patch = constants
        grid_positions = [
            wrap_periodic(compute_torsion(*quadruple).radians * (size / _TWO_PI), 0.0, size)
            for quadruple in (sites[:4], sites[4:])
        ]
        row, column = (
            clip(position, 0.0, size - 0.5).cast_to(Kind.INT).cast_to(Kind.REAL) for position in grid_positions
        )
        patch = Table.from_array(patches).read_row((first_patch + row * size + column).cast_to(Kind.INT))
        cubics = [_evaluate_poly(grid_positions[1] - column, patch[power : power + 4])[0] for power in range(0, 16, 4)]
        return _evaluate_poly(grid_positions[0] - row, cubics)[0]

    yield Terms(Rows(atoms, np.column_stack([sizes, np.cumsum(sizes**2) - sizes**2])[map_indices]), compute_term)


def _compute_tile_energy(sites: Sites, constants: list[Value]) -> Value:
    """Sum the Coulomb and Lennard-Jones energies between the last of `sites` and each of the others."""
    width = len(constants) // (len(sites) - 1)
    return sum_terms(
        _compute_pair_energy(compute_displacement(sites[-1], site), constants[width * i : width * (i + 1)])
        for i, site in enumerate(sites[:-1])
    )


def _compute_pair_energy(delta: Vector, constants: list[Value]) -> Value:
    charges, c6, c12, c6_times_6, c12_times_12 = constants
    inverse2 = reciprocal(dot(delta, delta))
    coulomb = charges * sqrt_normal(inverse2)
    inverse6 = inverse2 * inverse2 * inverse2
    derivative = ((c6_times_6 - c12_times_12 * inverse6) * inverse6 - coulomb) * inverse2
    return attach_radial_gradient(coulomb + inverse6 * (c12 * inverse6 - c6), delta, derivative)


def _create_pair_terms(pairs: Array) -> Iterator[Terms]:
    """Pair each tile of atoms with each later atom that interacts with most of it; then add the remaining pairs."""
    atom_count = len(pairs)
    remaining, pairs = np.asarray(pairs.any(2)), np.dstack([pairs, pairs[..., 1:] * (6, 12)])
    tiles = np.arange(atom_count // _TILE_SIZE * _TILE_SIZE).reshape(-1, _TILE_SIZE)
    tile, partner = np.nonzero((remaining[tiles].sum(1) >= _TILE_SIZE - 1) & (np.arange(atom_count) > tiles[:, -1:]))
    remaining[tiles[tile], partner[:, None]] = False
    constants = pairs[tiles[tile], partner[:, None]].reshape(-1, pairs.shape[2] * _TILE_SIZE)
    yield Terms(Rows(np.column_stack([tiles[tile], partner]), constants, cached_count=_TILE_SIZE), _compute_tile_energy)
    yield Terms(Rows(np.argwhere(remaining), pairs[remaining], cached_count=1), _compute_tile_energy)
