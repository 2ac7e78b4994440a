"""The quantities of one conformation: its energy, its geometry, and the CVs by name."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.lanes import Local, Value, gradient, maximum, minimum, sqrt
from raysample.models.molecule.atoms import Atoms
from raysample.models.molecule.geometry import (
    Vector,
    compute_bond_angle,
    compute_squared_distance,
    compute_torsion,
    dot,
)
from raysample.models.terms import Field, Rows, Sites, Terms
from raysample.space.coordinates import Coordinate
from raysample.space.expressions import Expression
from raysample.space.variables import GEOMETRIC_CVS

_DEGREES = 180 / math.pi
_LENGTH = Coordinate(0.0, math.inf, units="nm")
NATURAL_RANGES = {
    "distance": _LENGTH,
    "angle": Coordinate(0.0, 180.0, units="degrees"),
    "dihedral": Coordinate(-180.0, 180.0, is_periodic=True, units="degrees"),
    "radius_of_gyration": _LENGTH,
    "coordination": Coordinate(0.0, math.inf),
}
_GROUP_COUNTS = {"distance": 2, "angle": 3, "dihedral": 4, "radius_of_gyration": 1, "coordination": 2}
_MAX_POWER = 24
_MAX_DISTANCE_POWER = 1e12  # keeps a high power of a distance, and its derivative, within single precision


class GeometricCv(NamedTuple):
    kind: str
    groups: tuple[tuple[int, ...], ...]
    parameters: tuple[float, ...]


class ExpressionScope(NamedTuple):
    """The atoms and CV definitions that expressions may refer to."""

    atoms: Atoms
    masses: Array
    definitions: Mapping[str, Expression]

    def parse_geometric_cv(self, kind: str, arguments: Sequence[Any]) -> GeometricCv:
        group_count = _GROUP_COUNTS[kind]
        parameters = tuple(arguments[group_count:])
        if kind == "coordination":
            cutoff, power = (*parameters, 6)[:2] if len(parameters) in (1, 2) else (None, None)
            if not (isinstance(cutoff, int | float) and 0 < cutoff < math.inf and power in range(2, _MAX_POWER + 1)):
                raise InputError(
                    f"it takes two groups of atoms, a cutoff in nm, and optionally a power from 2 to {_MAX_POWER}"
                )
            parameters = cutoff, power
        elif len(arguments) != group_count:
            expected = "one group of atoms" if group_count == 1 else f"{group_count} atoms, or groups of atoms"
            raise InputError(f"{kind} takes {expected}, not {len(arguments)}")
        groups = tuple(tuple(self.atoms.select_indices(selector)) for selector in arguments[:group_count])
        if len({atom for group in groups for atom in group}) < 2 or (
            kind != "coordination" and len(set(groups)) < group_count
        ):
            raise InputError(f"{kind} needs different atoms")
        return GeometricCv(kind, groups, parameters)


class Conformation(Mapping[str, Any]):
    """Computes each quantity on first access."""

    def __init__(self, scope: ExpressionScope, quantities: Mapping[str, Any]) -> None:
        self._scope = scope
        self._quantities = {f"{kind}()": partial(self._get_cv, kind) for kind in GEOMETRIC_CVS} | dict(quantities)
        self._pending: list[str] = []
        self.geometric_cvs: dict[GeometricCv, Value] = {}

    @abstractmethod
    def get_position(self, atom: int) -> Vector: ...

    @abstractmethod
    def sum_terms(self, terms: Terms) -> Value: ...

    def __iter__(self) -> Iterator[str]:
        return iter({**self._scope.definitions, **self._quantities})

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return name in self._quantities or name in self._scope.definitions

    def __getitem__(self, name: str) -> Any:
        if name not in self._quantities:
            definition = self._scope.definitions[name]
            if name in self._pending:
                raise InputError(f"cv.{name}: it is defined by way of itself")
            self._pending.append(name)
            self._quantities[name] = definition(self)
        return self._quantities[name]

    def find_geometric_cv(self, value: Value) -> GeometricCv | None:
        return next((cv for cv, cv_value in self.geometric_cvs.items() if cv_value is value), None)

    def _get_cv(self, kind: str, *arguments: Any) -> Value:
        cv = self._scope.parse_geometric_cv(kind, arguments)
        if cv not in self.geometric_cvs:
            self.geometric_cvs[cv] = self._compute_cv(*cv)
        return self.geometric_cvs[cv]

    def _compute_cv(self, kind: str, groups: Sequence[Sequence[int]], parameters: Sequence[float]) -> Value:
        if kind == "coordination":
            return self._compute_coordination(groups, *parameters)
        points = [self._compute_centre(group) for group in groups]
        if kind == "radius_of_gyration":
            return sqrt(maximum(self._compute_mean(groups[0], lambda x: dot(x, x)) - dot(points[0], points[0]), 0.0))
        if kind == "distance":
            return sqrt(compute_squared_distance(*points))
        if kind == "angle":
            angle = compute_bond_angle(points[0], points[1], points[2])
            return angle.attach_gradient(angle.radians, angle.inverse_sine) * _DEGREES
        return compute_torsion(*points).radians * _DEGREES

    def _compute_mean(self, group: Sequence[int], function: Callable[[Vector], Value]) -> Value:
        atoms = np.array(group)[:, None]
        masses = self._scope.masses[atoms]
        return self.sum_terms(
            Terms(Rows(atoms, masses / masses.sum()), lambda sites, weights: weights[0] * function(sites[0]))
        )

    def _compute_centre(self, group: Sequence[int]) -> Vector:
        if len(group) == 1:
            return self.get_position(group[0])
        return [self._compute_mean(group, itemgetter(axis)) for axis in range(3)]

    def _compute_coordination(self, groups: Sequence[Sequence[int]], cutoff: float, power: float) -> Value:
        def compute_contact(sites: Sites, parameters: list[Value]) -> Value:
            return 1.0 / (
                1.0
                + minimum(compute_squared_distance(*sites) * parameters[0], _MAX_DISTANCE_POWER ** (2 / power))
                ** (power / 2)
            )

        pairs = np.unique(np.sort(np.stack(np.meshgrid(*groups), -1).reshape(-1, 2)), axis=0)
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        return self.sum_terms(
            Terms(Rows(pairs, np.full((len(pairs), 1), cutoff**-2.0), cached_count=1), compute_contact)
        )


class SymbolicConformation(Conformation):
    """Expressions in symbolic coordinates, for `evaluate_values` and `gradient` outside a kernel."""

    def __init__(self, scope: ExpressionScope, x: Sequence[Value], quantities: Mapping[str, Any]) -> None:
        super().__init__(scope, quantities)
        self._x = x

    def get_position(self, atom: int) -> Vector:
        return self._x[3 * atom : 3 * atom + 3]

    def sum_terms(self, terms: Terms) -> Value:
        return terms.create_formula(self._x, 3)


class RecordedConformation(Conformation):
    """A conformation in a kernel. It tracks its reads, so that any function of its quantities can be differentiated."""

    def __init__(self, scope: ExpressionScope, positions: Field, quantities: Mapping[str, Any]) -> None:
        super().__init__(scope, quantities)
        self._positions = positions
        self._points: dict[int, Vector] = {}
        self._sums: list[tuple[Terms, Value]] = []

    def get_position(self, atom: int) -> Vector:
        if atom not in self._points:
            self._points[atom] = self._positions.read_atom(atom)
        return self._points[atom]

    def sum_terms(self, terms: Terms) -> Value:
        self._sums.append((terms, terms.record_sum([self._positions])))
        return self._sums[-1][1]

    def accumulate_gradient(self, function: Value, gradients: Field, extra_inputs: Sequence[Value] = ()) -> list[Value]:
        """Add the gradient of `function` in the positions to `gradients`; return its derivatives in `extra_inputs`."""
        coordinates = [component for point in self._points.values() for component in point]
        derivatives = iter(gradient(function, [*coordinates, *(value for _, value in self._sums), *extra_inputs]))
        for atom in self._points:
            gradients.add_to_atom(atom, [next(derivatives) for _ in range(3)])
        for (terms, _), factor in zip(self._sums, derivatives, strict=False):
            if not factor.is_constant(0):
                stored_factor = Local.from_value(factor)  # otherwise it would be recomputed inside the loop
                terms.record_sum([self._positions], [gradients], stored_factor.value)
        return list(derivatives)
