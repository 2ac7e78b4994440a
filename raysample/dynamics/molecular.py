"""Langevin dynamics of a molecule: BAOAB in its leapfrog form, with constraints and without a Metropolis test.

The error in the energy grows with the molecule, so a test would reject most steps of the usual length. The error
in free energies is small, and is added to the error bars.
"""

import math
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from raysample.arrays import Arrays
from raysample.dynamics.base import AdaptiveComponent, Dynamics, Target
from raysample.dynamics.constraints import find_constraint_clusters
from raysample.dynamics.continuous import FrictionSettings
from raysample.dynamics.molecular_step import select_step
from raysample.errors import InputError, RunError
from raysample.lanes import (
    Local,
    ParallelSum,
    PerWalker,
    RandomStreams,
    Sums,
    Table,
    Value,
    clip,
    gradient,
    is_any_lane_set,
    minimum,
    parallel,
    parameter,
    repeat,
    run_concurrently,
    sqrt,
    stop_gradient,
    when,
    where,
)
from raysample.models.molecule import Molecule
from raysample.models.molecule.forces import FORCE_RESOLUTION
from raysample.models.molecule.geometry import compute_displacement
from raysample.models.molecule.rotors import TORQUE, Rotor
from raysample.models.terms import Field
from raysample.space.coordinates import iterate_coordinates
from raysample.space.expressions import COORDINATES_KEY, GRADIENT_KEY, Quantities
from raysample.space.units import MOLECULAR_UNITS

_DEFAULT_FRICTION = 1.0
# A new walker first relaxes its initial structure, with high friction and clipped forces.
_RELAXATION_SWEEPS, _RELAXATION_DECAY, _RELAXATION_MAX_FORCE = 16, 0.7, 3000.0
_EQUILIBRATION_TIME = 10.0  # in units of 1/friction; the initial excess kinetic energy has dissipated by then
_MAX_KINETIC_RATIO, _MIN_CHECK_SWEEPS = 1.05, 2e5
_REMEDY = "Shorten dynamics.step, weaken the restraints, or limit the CV ranges to accessible values"


class _StabilityMonitor(AdaptiveComponent):
    """Replaces the Metropolis test: detects a step that is too long by constraint failures, heating or divergence."""

    def __init__(self, step_error: float) -> None:
        self._step_error = step_error

    def get_sum_row_counts(self) -> dict[str, int]:
        return {"health": 1}

    def record_diagnostics(self, is_counted: Value, ratio: Value, constraint_failures: Value) -> None:
        has_diverged = (constraint_failures > 0) | ~(ratio < math.inf)
        Sums("health", 3).add_terms(
            0, [where(is_counted, 1.0, 0.0), where(is_counted, ratio, 0.0), where(has_diverged, 1.0, 0.0)]
        )

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        if sums["health"][0, 2]:
            raise RunError(f"a walker blew up: its constraints failed or its kinetic energy is not finite. {_REMEDY}")
        sweep_count = sums["health"][0, 0]
        return {"heat": sums["health"][0, :2].copy(), "step_error": sweep_count * np.array([1.0, self._step_error])}

    def estimate_systematic_error(self, totals: Arrays) -> float:
        """Return the mean over the samples, since resuming with another `stop.error` may change the step."""
        sweep_count, error_sum = totals.get("step_error", (0.0, 0.0))
        return float(error_sum / sweep_count) if sweep_count else self._step_error

    def check_totals(self, totals: Arrays) -> None:
        sweep_count, ratio_sum = totals["heat"]
        if sweep_count > _MIN_CHECK_SWEEPS and ratio_sum > _MAX_KINETIC_RATIO * sweep_count:
            raise RunError(
                f"the step heats the molecule {ratio_sum / sweep_count - 1:.0%} above its temperature. {_REMEDY}"
            )

    def compute_metrics(self, totals: Arrays) -> dict[str, float]:
        sweep_count, ratio_sum = totals["heat"]
        return {"kinetic_ratio": float(ratio_sum / sweep_count) if sweep_count else math.nan}


class _Walker:
    """A walker inside a kernel. Each array holds the atoms' coordinates, and then the method's."""

    def __init__(self, size: int) -> None:
        self.position, self.velocity, self.gradient = (
            PerWalker(name, size) for name in ("position", "velocity", "slope")
        )
        self.gradient.declare_resolution(FORCE_RESOLUTION)
        self.sweep_count = PerWalker("age")  # in sweeps
        self.energy, self.kT = Local.from_value(0.0), Local()
        self.thermostat_delta = Local(size + 1)  # half of the thermostat's velocity change; normals come in pairs


class MolecularDynamics(Dynamics):
    """Each step evaluates the current bias, so a method may change the bias between sweeps.

    The thermostat is applied in the first step of each sweep, for the entire sweep, which saves most random numbers.
    """

    steps_per_sweep = 16
    tuner: _StabilityMonitor
    fixed_step: float

    def __init__(self, settings: FrictionSettings, target: Target, model: Molecule) -> None:
        if target.temperature != (settings.temperature or 0.0) * MOLECULAR_UNITS.boltzmann_constant:
            raise InputError("method.kind: a molecule is sampled at a temperature, so it cannot take 'entropic'")
        self.target, self.model = target, model
        self.friction, self.constraint_clusters = (
            settings.friction or _DEFAULT_FRICTION,
            find_constraint_clusters(model),
        )
        self.masses = np.array(
            [coordinate.mass for coordinate in (*model.coordinates, *target.extra_coordinates.values())]
        )
        step = select_step(model.parameters, settings.step, target.target_error, target.temperature)
        self.fixed_step, self.tuner = step.size, _StabilityMonitor(step.error)

    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        positions = self.model.create_initial_states(walker_count, rng)
        state = np.column_stack([positions, *self.target.initialize_extra_coordinates(positions)])
        zeros = np.zeros(state.shape)
        return {"position": state, "velocity": zeros, "slope": zeros, "age": np.zeros((walker_count, 1))}

    def record_sweeps(self, count: Value, random: RandomStreams) -> Iterator[Quantities]:
        walker, model_size = _Walker(len(self.masses)), len(self.model.coordinates)
        step, decay = (
            parameter(self.fixed_step),
            parameter(math.exp(-self.friction * self.fixed_step * self.steps_per_sweep)),
        )
        for _ in repeat(count):
            self._recentre_positions(walker)
            is_relaxing, constraint_failures = walker.sweep_count.value < _RELAXATION_SWEEPS, ParallelSum()
            for index in repeat(self.steps_per_sweep):
                is_thermostat_step = is_any_lane_set(is_relaxing) | (index == 0)
                self._add_bias(walker)
                with when(is_any_lane_set(is_relaxing)):
                    max_force = where(is_relaxing, _RELAXATION_MAX_FORCE, math.inf)
                    for i in parallel(model_size):
                        walker.gradient[i] = clip(walker.gradient[i], -max_force, max_force)
                with when(is_thermostat_step):
                    self._apply_thermostat(
                        walker, step, where(is_relaxing, _RELAXATION_DECAY, where(index == 0, decay, 1.0)), random
                    )
                self._integrate_step(walker, step, constraint_failures)
                with when(is_thermostat_step):
                    for i in self._iterate_indices():
                        walker.velocity[i] += walker.thermostat_delta[i]
                walker.energy.value = self.model.record_energy(
                    Field(walker.position), Field(walker.gradient.get_prefix(model_size))
                )
            self._record_diagnostics(walker, where(is_relaxing, 0.0, constraint_failures.get_total()))

            def record_torque(rotor: Rotor, is_relaxing: Value = is_relaxing) -> Value:
                """Return zero during relaxation, since a strained structure's torque would distort early biases."""
                return where(is_relaxing, 0.0, rotor.record_torque(Field(walker.position), Field(walker.gradient)))

            cached = {
                "energy": walker.energy.value,
                GRADIENT_KEY: walker.gradient.get_prefix(model_size),
                TORQUE: record_torque,
            }
            yield self._extend_quantities(walker, self.model.create_conformation(Field(walker.position), cached))[0]

    def _iterate_indices(self) -> Iterator[Value]:
        return parallel(len(self.masses))

    def _extend_quantities(self, walker: _Walker, quantities: Quantities) -> tuple[Quantities, list[Value]]:
        model_size = len(self.model.coordinates)
        extra = [walker.position[index] for index in range(model_size, len(self.masses))]
        extended = cast(dict[str, Any], self.target.extend_quantities(quantities, extra))
        return ChainMap({COORDINATES_KEY: walker.position.get_prefix(model_size)}, extended), extra

    def _add_bias(self, walker: _Walker) -> None:
        """Add the bias gradient. The potential is energy / kT plus the bias, and a method may set kT per walker."""
        energy = walker.energy.value
        conformation = self.model.create_conformation(Field(walker.position), {"energy": energy})
        quantities, extra = self._extend_quantities(walker, conformation)
        potential = self.target.compute_potential(quantities)
        walker.kT.value = kT = 1.0 / gradient(potential, [energy])[0]
        for index, derivative in enumerate(
            conformation.accumulate_gradient(potential * stop_gradient(kT), Field(walker.gradient), extra)
        ):
            walker.gradient[len(self.model.coordinates) + index] = derivative

    def _apply_thermostat(self, walker: _Walker, step: Value, decay: Value, random: RandomStreams) -> None:
        """The thermostat acts between the half drifts, so half of its velocity change applies to this step's drift."""
        table = Table.from_array(np.column_stack([1 / self.masses, self.masses**-0.5]))
        sigma = Local.from_value(sqrt(walker.kT.value * (1.0 - decay * decay))).value
        noise = walker.thermostat_delta
        random.fill_normals_in_parallel(noise)
        for i in self._iterate_indices():
            (inv_mass, inv_sqrt_mass), velocity = table.read_row(i), walker.velocity[i]
            kicked = velocity - step * inv_mass * walker.gradient[i]
            walker.thermostat_delta[i] = half_delta = 0.5 * ((decay - 1.0) * kicked + sigma * inv_sqrt_mass * noise[i])
            walker.velocity[i] = velocity + half_delta

    def _integrate_step(self, walker: _Walker, step: Value, constraint_failures: ParallelSum) -> None:
        fields = Field(walker.position), Field(walker.velocity), Field(walker.gradient)
        with run_concurrently():
            for clusters in self.constraint_clusters:
                clusters.integrate_step(*fields, step, constraint_failures)
        extra = list(self.target.extra_coordinates.values())
        for coordinate in iterate_coordinates(extra) if extra else ():
            i = coordinate.offset + len(self.model.coordinates)
            velocity = walker.velocity[i] - step * coordinate.inverse_sqrt_mass**2 * walker.gradient[i]
            moved = coordinate.apply_boundary(walker.position[i] + step * velocity)
            walker.position[i], walker.velocity[i] = moved.position, where(moved.is_reflected, -velocity, velocity)

    def _recentre_positions(self, walker: _Walker) -> None:
        """Move the centroid to the origin, since coordinates far from it lose floating-point precision."""
        positions, atom_count = Field(walker.position), len(self.model.atoms)
        coordinate_sums = [ParallelSum() for _ in range(3)]
        for atom in parallel(atom_count):
            for coordinate_sum, coordinate in zip(coordinate_sums, positions.read_atom(atom), strict=True):
                coordinate_sum.add_term(coordinate)
        centre = [
            Local.from_value(coordinate_sum.get_total() * parameter(1 / atom_count)).value
            for coordinate_sum in coordinate_sums
        ]
        for atom in parallel(atom_count):
            positions.write_atom(atom, compute_displacement(centre, positions.read_atom(atom)))

    def _record_diagnostics(self, walker: _Walker, constraint_failures: Value) -> None:
        masses, twice_kinetic = Table.from_array(self.masses), ParallelSum()
        for i in self._iterate_indices():
            twice_kinetic.add_term(masses[i] * walker.velocity[i] ** 2)
        kT, dof_count = parameter(self.target.temperature), len(self.masses) - len(self.model.parameters.constraints)
        equilibration_sweeps = parameter(
            _RELAXATION_SWEEPS + _EQUILIBRATION_TIME / (self.friction * self.fixed_step * self.steps_per_sweep)
        )
        walker.sweep_count.value = sweep_count = minimum(walker.sweep_count.value + 1.0, equilibration_sweeps)
        is_equilibrated = (sweep_count >= equilibration_sweeps) & (abs(walker.kT.value - kT) < 1e-3 * kT)
        self.tuner.record_diagnostics(
            is_equilibrated, twice_kinetic.get_total() / (kT * parameter(dof_count)), constraint_failures
        )
