"""Implicit solvent: Born radii from one pass over the pairs, the energy from a second, the chain rule in a third."""

import enum
from collections.abc import Iterator

import numpy as np

from raysample.lanes import (
    Kind,
    Local,
    ParallelSum,
    Table,
    Value,
    attach_gradient,
    exp,
    get_threads_per_walker,
    gradient,
    log_normal,
    maximum,
    parallel,
    parameter,
    reciprocal,
    rsqrt,
    where,
)
from raysample.models.molecule.forces import FORCE_RESOLUTION
from raysample.models.molecule.geometry import compute_displacement, compute_squared_distance, dot, scale_vector
from raysample.models.molecule.parameters import Solvent
from raysample.models.terms import Field, Rows, Sites, Terms

_PROBE_RADIUS = 0.14
_INTEGRAL_RESOLUTION = 2.0**-24  # 1/nm. An integral is at most the inverse of a radius.
_MAX_CACHED_PAIRS = 2**14  # 2 MB of stack in single precision
_MIN_SEPARATION = 0.07  # nm; shorter than any chemical bond, so no two atoms are closer


class _Engulfment(enum.Enum):
    """The treatment of an atom whose sphere is entirely inside the scaled sphere of another atom."""

    IMPOSSIBLE = enum.auto()  # the radii exclude it, so the kernel has no code for it
    WITH_SHELL = enum.auto()  # GBSAOBCForce integrates over the complete shell around the atom
    WITHOUT_SHELL = enum.auto()  # the CustomGBForce form omits that shell


def _select_engulfment(solvent: Solvent) -> _Engulfment:
    if solvent.scaled_radii.max() - solvent.offset_radii.min() <= _MIN_SEPARATION:
        return _Engulfment.IMPOSSIBLE
    return _Engulfment.WITH_SHELL if solvent.has_engulfed_term else _Engulfment.WITHOUT_SHELL


def _compute_screening(
    distance: Value, inverse: Value, radius: Value, other_radius: Value, engulfment: _Engulfment
) -> tuple[Value, Value]:
    """Integrate 1/(4 pi r⁴) over the sphere of `other_radius`, outside `radius`. Also return the derivative."""
    lower, upper = maximum(abs(distance - other_radius), radius), maximum(distance + other_radius, radius)
    inverse_product = reciprocal(lower * upper)
    inner, outer = upper * inverse_product, lower * inverse_product
    difference = inner - outer
    squares, logarithm = 0.125 * difference * (inner + outer), 0.25 * inverse * log_normal(lower * outer)
    ratio = other_radius * other_radius * inverse
    integral = 0.5 * difference + (ratio - distance) * squares + logarithm
    derivative = -(squares + (ratio * squares + logarithm) * inverse)
    # For an engulfed atom, `derivative` is that of `integral` plus the shell from `radius` to `lower`.
    if engulfment is _Engulfment.WITH_SHELL:
        integral += where(other_radius - distance > radius, 1.0 / radius - inner, 0.0)
    elif engulfment is _Engulfment.WITHOUT_SHELL:
        derivative += where(other_radius - distance > radius, inner * inner, 0.0)
    return integral, derivative


def _compute_pair_screening(
    sites: Sites, constants: list[Value], engulfment: _Engulfment
) -> tuple[list[Value], list[Value]]:
    """Return each atom's integral over the other's sphere, and its derivative divided by their distance."""
    delta = compute_displacement(*sites)
    r_squared = dot(delta, delta)
    inverse = rsqrt(r_squared)
    integrals, derivatives = zip(
        *(
            _compute_screening(r_squared * inverse, inverse, constants[offset], constants[offset + 1], engulfment)
            for offset in (0, 2)
        ),
        strict=True,
    )
    return list(integrals), [derivative * inverse for derivative in derivatives]


class _Screening:
    """The two passes over sphere pairs. The first stores derivatives for the second if they fit in the cache."""

    def __init__(self, spheres: Rows, engulfment: _Engulfment) -> None:
        self._spheres = spheres
        self._engulfment = engulfment
        use_cache = len(spheres) <= _MAX_CACHED_PAIRS and get_threads_per_walker() == 1  # `pair_index` is sequential
        self._cache = Field(Local(2 * len(spheres)), 2) if use_cache else None

    def record_integrals(self, positions: Field, integrals: Local) -> None:
        pair_index = Local.from_value(0, Kind.INT, varying=False)

        def integrate_pair(sites: Sites, constants: list[Value]) -> Sites:
            values, derivatives = _compute_pair_screening(sites, constants, self._engulfment)
            if self._cache:
                self._cache.write_atom(pair_index.value, derivatives)
                pair_index.value += 1
            return [[value] for value in values]

        integrals.fill_elements(0.0)
        self._spheres.visit_rows([positions], [Field(integrals, 1)], integrate_pair)

    def backpropagate_gradient(self, positions: Field, adjoints: Local, gradients: Field) -> None:
        """`adjoints` are the derivatives of the energy with respect to each atom's integral."""
        pair_index = Local.from_value(0, Kind.INT, varying=False)

        def differentiate_pair(sites: Sites, constants: list[Value]) -> Sites:
            first, second = (
                self._cache.read_atom(pair_index.value)
                if self._cache
                else _compute_pair_screening(sites, constants, self._engulfment)[1]
            )
            pair_index.value += 1
            pair_gradient = scale_vector(sites[0][3] * first + sites[1][3] * second, compute_displacement(*sites))
            return [[-component for component in pair_gradient], pair_gradient]

        self._spheres.visit_rows([positions, Field(adjoints, 1)], [gradients], differentiate_pair)


class BornSolvent:
    def __init__(self, solvent: Solvent) -> None:
        self._solvent = solvent
        pairs = np.column_stack(np.triu_indices(len(solvent.radii), 1))
        offset_radii, scaled_radii = solvent.offset_radii[pairs], solvent.scaled_radii[pairs[:, ::-1]]
        self._spheres = Rows(pairs, np.stack([offset_radii, scaled_radii], 2).reshape(-1, 4), cached_count=1)
        self._charges = Terms(
            Rows(pairs, solvent.charges[pairs].prod(1, keepdims=True), cached_count=1), self._compute_pair_energy
        )

    def _compute_polarisation(self, inverse_distance: Value) -> Value:
        """The polarisation energy of two unit charges at the effective `inverse_distance`."""
        solvent = self._solvent
        solute_coulomb, solvent_coulomb = parameter(solvent.solute_coulomb), parameter(solvent.solvent_coulomb)
        if solvent.inverse_debye_length:
            solvent_coulomb *= exp(parameter(-solvent.inverse_debye_length) / inverse_distance)
        return (solvent_coulomb - solute_coulomb) * inverse_distance

    def _compute_pair_energy(self, sites: Sites, constants: list[Value]) -> Value:
        r_squared, radii = compute_squared_distance(*sites), sites[0][3] * sites[1][3]
        exponent = -0.25 * r_squared * reciprocal(radii)
        decay = exp(exponent)
        effective = attach_gradient(
            r_squared + radii * decay,
            [r_squared, radii],
            lambda adjoint: [adjoint * (1.0 - 0.25 * decay), adjoint * (decay - decay * exponent)],
        )
        return constants[0] * self._compute_polarisation(rsqrt(effective))

    def _iterate_atoms(self) -> Iterator[Value]:
        return parallel(len(self._solvent.radii))

    def record_energy(self, positions: Field, gradients: Field) -> Value:
        """Kernel code: the solvation energy. Its gradient is added to `gradients`."""
        solvent = self._solvent
        integrals, radii, radius_derivatives, adjoints = (Local(len(solvent.radii)) for _ in range(4))
        integrals.declare_resolution(_INTEGRAL_RESOLUTION)
        adjoints.declare_resolution(FORCE_RESOLUTION)
        screening = _Screening(self._spheres, _select_engulfment(solvent))
        screening.record_integrals(positions, integrals)
        surfaces = solvent.surface_energy * (solvent.radii + _PROBE_RADIUS) ** 2 * solvent.radii**6
        table = Table.from_array(
            np.column_stack([solvent.offset_radii, 1 / solvent.radii, solvent.charges**2 / 2, surfaces])
        )
        self_energies = ParallelSum()
        for atom in self._iterate_atoms():
            offset_radius, inverse_radius, half_q_squared, surface = table.read_row(atom)
            integral, (a, b, c) = integrals[atom], map(parameter, solvent.polynomial)
            psi = integral * offset_radius
            tanh = 1.0 - 2.0 / (1.0 + exp(2.0 * psi * (a + psi * (b + psi * c))))
            inverse = 1.0 / offset_radius - tanh * inverse_radius
            radii[atom] = radius = 1.0 / inverse
            radius_derivatives[atom] = gradient(radius, [integral])[0]
            self_energy = half_q_squared * self._compute_polarisation(inverse) + surface * inverse**6
            self_energies.add_term(self_energy)
            adjoints[atom] = -gradient(self_energy, [inverse])[0] * inverse * inverse
        energy = self._charges.record_sum([positions, Field(radii, 1)], [gradients, Field(adjoints, 1)])
        for atom in self._iterate_atoms():
            adjoints[atom] *= radius_derivatives[atom]
        screening.backpropagate_gradient(positions, adjoints, gradients)
        return energy + self_energies.get_total()
