"""The interface between a model and the dynamics and methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.lanes import (
    Kind,
    Local,
    Operand,
    PerWalker,
    RandomStreams,
    Value,
    evaluate_values,
    list_ancestors,
    variable,
)
from raysample.models.mean_force import DerivedMeanForce, MeanForce
from raysample.models.minimization import find_local_minima
from raysample.space.coordinates import Coordinate
from raysample.space.expressions import Quantities
from raysample.space.settings import Settings
from raysample.space.units import Units
from raysample.space.variables import CvKinetics, Levels, Variable, VariableSettings

_CANDIDATE_COUNT = 8
_BATCH_SIZE = 1024  # limits memory: `evaluate_values` stores an array for every operation
_NATURAL_RANGES = {
    "atan2": Coordinate(-np.pi, np.pi, is_periodic=True),
    "sqrt": Coordinate(0.0),
    "abs": Coordinate(0.0),
}


class Move(NamedTuple):
    """A proposed change: the quantities after it, and a function that commits it in the walkers that accept."""

    quantities: Quantities
    commit: Callable[[Value], None]
    transition: Value | None = None  # with J = `max_level_jump`: energy level * (2 J + 1) + level jump + J


class Model(ABC):
    """Provides named quantities, including `energy`, to the expressions of CVs and observables."""

    description: str
    labels: Sequence[str] = ()  # of its coordinates

    @abstractmethod
    def minimize_energy(self, states: Array) -> Array:
        """Minimise from each row of `states`. Each result row is the local minimum's energy, then its state."""

    def declare_variables(self, cv: Mapping[str, VariableSettings]) -> Mapping[str, VariableSettings]:
        """Register the CVs and return them with shorthand expanded. Called before the other methods."""
        for name in (name for name, settings in cv.items() if settings.form != "expression"):
            raise InputError(f"cv.{name}.{cv[name].form}: only a molecule has atoms; give an expression")
        return cv

    def verify_energy(self) -> None:  # noqa: B027
        """Raise InputError if the energy differs from a reference implementation's. Called once at each start."""

    def check_new_run(self, variables: Sequence[Variable], observables: Mapping[str, str]) -> None:  # noqa: B027
        """Raise InputError for a definition that is valid but clearly unintended. Not called on `resume`."""

    def compute_isomer_barrier(self, quantities: Quantities) -> Operand:
        """Kernel code: a potential, in kT, that prevents stereoisomerisation at high temperature."""
        return 0.0

    def describe_variable(self, variable: Variable) -> str:
        """Describe a CV's resolved arguments and initial value, if the config does not show them."""
        return ""


class ModelSettings(Settings):
    kind: str
    units: ClassVar[Units] = Units()

    def get_walkers_per_thread(self, files: Mapping[str, str]) -> int:
        return 64

    def list_input_files(self) -> list[str]:
        """The paths of the files that `build_model` needs. Their text is stored with the config."""
        return []

    def read_files(self, directory: Path, read_file: Callable[[Path], str]) -> dict[str, str]:
        """Read the files of `list_input_files`, and any that can be identified only by searching `directory`."""
        return {name: read_file(directory / name) for name in self.list_input_files()}

    @abstractmethod
    def build_model(self, files: Mapping[str, str]) -> Model: ...


class ContinuousModel(Model):
    """An energy function of real coordinates, with a gradient from automatic differentiation."""

    has_second_derivatives = True  # of the energy, inside a kernel

    def __init__(self, coordinates: Sequence[Coordinate], labels: Sequence[str]) -> None:
        self.coordinates, self.labels = tuple(coordinates), labels
        self.symbols = [variable() for _ in coordinates]

    @abstractmethod
    def compute_quantities(self, x: Sequence[Value]) -> Quantities: ...

    def get_natural_range(self, formula: Value) -> Coordinate | None:
        """The range of `formula`, an expression in `symbols`, if its last operation determines one."""
        return _NATURAL_RANGES.get(formula.op)

    def estimate_kinetics(self, formula: Value) -> CvKinetics | None:
        return None

    def create_mean_force(self, variables: Sequence[Variable]) -> MeanForce:
        return DerivedMeanForce(self, variables)

    def create_move_evaluator(self, x: Local) -> Callable[[Value | int, Value], Move]:
        """For one sweep, create a function from a changed index of `x` and its old value to a `Move`."""
        return lambda site, old_value: Move(
            self.compute_quantities(list(x)[: len(self.coordinates)]), lambda accepted: None
        )

    @cached_property
    def formulae(self) -> Quantities:
        """The quantities as expressions in `symbols`, for analysis outside a kernel."""
        return self.compute_quantities(self.symbols)

    def evaluate_formula(self, formula: Value, points: Array) -> Array:
        """Evaluate `formula`, an expression in `symbols`, at each row of `points`."""
        batches = (np.ascontiguousarray(batch.T) for batch in np.array_split(points, 1 + len(points) // _BATCH_SIZE))
        return np.concatenate(
            [evaluate_values([formula], dict(zip(self.symbols, batch, strict=True)))[0] for batch in batches]
        )

    def find_operations(self, formula: Value) -> set[str]:
        """The op names in `formula`, an expression in `symbols`."""
        return {node.op for node in list_ancestors([formula])}

    def minimize_energy(self, states: Array) -> Array:
        return find_local_minima(self.formulae["energy"], self.symbols, self.coordinates, states)

    def create_initial_states(self, walker_count: int, rng: np.random.Generator) -> Array:
        """Select the lowest-energy random candidate for each walker, so that particles do not overlap."""
        points = np.stack(
            [axis.draw_initial_values(walker_count * _CANDIDATE_COUNT, rng) for axis in self.coordinates], 1
        )
        energy = self.evaluate_formula(self.formulae["energy"], points)
        energy = np.where(abs(energy) < np.finfo(np.float32).max, energy, np.inf).reshape(walker_count, -1)
        best_rows = np.arange(walker_count) * _CANDIDATE_COUNT + energy.argmin(1)
        finite_rows = best_rows[np.isfinite(energy.min(1))]
        if not len(finite_rows):
            point = ", ".join(f"{x:g}" for x in points[0, :6])
            raise InputError(f"model: the energy is not finite at the start ({point}); set each coordinate's start")
        return np.asarray(points[np.resize(finite_rows, walker_count)])


class SiteSelector(ABC):
    """Selects random sites. Walkers in one batch share the selection, and therefore the memory addresses."""

    @abstractmethod
    def draw_index(self, count: int | Value) -> Value:
        """Draw a random integer in [0, `count`)."""

    @abstractmethod
    def select_next_site(self) -> Value:
        """Select a site at a later position in the lattice traversal."""


class DiscreteWalk(ABC):
    """A discrete model's state inside a kernel."""

    @abstractmethod
    def refresh_quantities(self) -> Quantities:
        """Return the current quantities, without the rounding error accumulated by moves."""

    @abstractmethod
    def propose_move(self, site_selector: SiteSelector, random: RandomStreams) -> Move:
        """Propose a symmetric move: its reverse has the same proposal probability."""


class DiscreteModel(Model):
    """A model whose state is `site_count` integers, updated by moves."""

    site_count: int
    site_kind = Kind.BYTE  # of the walkers' "state"
    has_binary_sites = False  # whether every site is 0 or 1
    levels: Mapping[str, Levels] = {}  # of the quantities that take equally spaced values
    log_state_count: float | None = None  # ln of the number of all states
    symmetry_energy: float | None = None  # the centre of a symmetry that reflects the energies of all states and moves
    max_level_jump: int | None = None  # per move, in energy levels; None if too large to tabulate the jumps

    @abstractmethod
    def create_initial_states(self, walker_count: int, rng: np.random.Generator) -> Arrays: ...

    def declare_sites(self, name: str = "state") -> PerWalker:
        """Kernel code: declare a per-walker array with one element per site."""
        return PerWalker(name, self.site_count, self.site_kind, in_place=True, is_binary=self.has_binary_sites)

    @abstractmethod
    def create_walk(self) -> DiscreteWalk: ...

    def count_transitions(self, random: RandomStreams) -> dict[int, Value]:
        """Count the proposals, one per site, for each nonzero change of the energy level."""
        return {}
