"""A model written as Python functions. They are traced once with lane values, and the trace is compiled."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raysample.arrays import Array, Arrays
from raysample.errors import InputError, format_suggestion
from raysample.lanes import (
    Kind,
    Local,
    PerWalker,
    Program,
    RandomStreams,
    Value,
    ValueLimitExceeded,
    as_value,
    clip,
    evaluate_values,
    gradient,
    limit_value_count,
    list_ancestors,
    parameter,
    repeat,
    where,
)
from raysample.limits import MAX_OPERATIONS, MAX_PYTHON_SITES
from raysample.models.base import DiscreteModel, DiscreteWalk, Model, Move, SiteSelector
from raysample.models.continuous.named import NamedModel, NamedSettings
from raysample.models.lazy import LazyQuantities
from raysample.models.picks import Pick, find_asymmetric_move, is_reversible_at_fixed_picks
from raysample.space.expressions import Quantities
from raysample.space.settings import Integer
from raysample.space.variables import Variable

_CHECKED_MOVE_COUNT = 100
_MIN_REJECTED_MOVES, _MAX_MINIMIZATION_MOVES = 500, 20_000
_SKIP_PROBABILITY = 1 / 32


class PythonSettings(NamedSettings):
    file: str
    sites: Annotated[Integer, Field(ge=1, le=MAX_PYTHON_SITES)] | None = None

    def list_input_files(self) -> list[str]:
        return [self.file]

    def build_model(self, files: Mapping[str, str]) -> Model:
        if bool(self.sites) == bool(self.coordinates):
            raise InputError("model: give either coordinates, or sites for a discrete model")
        script = Script(self.file, files[self.file])
        return PythonDiscrete(self, script, self.sites) if self.sites else PythonContinuous(self, script)


class Script:
    """The functions in a user's file. Each receives the arguments that its signature names."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        scope: dict[str, Any] = {"__name__": "raysample_model"}
        with self._translate_errors():
            exec(compile(text, path, "exec"), scope)
        self.functions = {name: f for name, f in scope.items() if inspect.isfunction(f) and f.__globals__ is scope}
        self.factories = {
            name: partial(self.call_function, name, convert=_require_scalar) for name in ("energy", *self.functions)
        }

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
            location = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise InputError(f"{location}: {type(error).__name__}: {error}") from None

    def call_function(
        self, name: str, arguments: Mapping[str, Any], convert: Callable[[Any], Any] = lambda result: result
    ) -> Any:
        if name not in self.functions:
            raise InputError(f"{self.path} needs a function named {name!r}")
        kwargs = {}
        for key, spec in inspect.signature(self.functions[name]).parameters.items():
            if key in arguments:
                kwargs[key] = arguments[key]
            elif spec.default is spec.empty:
                raise InputError(
                    f"{self.path}: {name} has an unknown argument {key!r}. {format_suggestion(key, arguments)}"
                )
        try:
            with self._translate_errors(), limit_value_count(MAX_OPERATIONS):
                return convert(self.functions[name](**kwargs))
        except ValueLimitExceeded:
            raise InputError(
                f"{self.path}: {name} takes more than the limit of {MAX_OPERATIONS:,} operations"
            ) from None


def _require_scalar(result: Any) -> Value:
    if np.ndim(result) or result is None:
        raise TypeError(f"the function must return one number, not {type(result).__name__} of shape {np.shape(result)}")
    return as_value(result)


class PythonContinuous(NamedModel):
    def __init__(self, settings: PythonSettings, script: Script) -> None:
        super().__init__(settings, script.factories)
        self.description, self._script = f"{script.path}, in {len(self.coordinates)} coordinates", script
        self._check_gradient(settings.parameters)

    def _check_gradient(self, parameters: Mapping[str, float]) -> None:
        """Compare the gradient with finite differences of `energy` on floats, to detect untraced operations."""
        rng, epsilon = np.random.default_rng(0), 1e-6
        points = self.create_initial_states(5, rng)
        points += 100 * epsilon * rng.normal(size=points.shape)  # the energy is often not smooth at a start
        inputs = dict(zip(self.symbols, points.T, strict=True))
        gradients = evaluate_values(gradient(self.formulae["energy"], self.symbols), inputs)
        matches = []
        for point, grad, direction in zip(points, np.transpose(gradients), rng.normal(size=points.shape), strict=True):
            endpoints = [self.bind_names(list(point + sign * epsilon * direction), parameters) for sign in (1, -1)]
            forward, backward = (self._script.call_function("energy", endpoint, _to_float) for endpoint in endpoints)
            analytic, numerical = grad @ direction, (forward - backward) / (2 * epsilon)
            matches.append(abs(analytic - numerical) <= 1e-3 * abs(numerical) + 1e-6 * (1 + abs(forward)))
        if sum(matches) < 3:
            raise InputError(
                f"{self._script.path}: the gradient of energy is {analytic:g} along a test direction, but finite "
                f"differences give {numerical:g}. It must depend only on its arguments, with no randomness"
            )


class _State:
    """The sites as passed to a user's function in a kernel: a sequence that clamps out-of-range indices."""

    def __init__(self, sites: PerWalker) -> None:
        self._sites = sites
        self.accessed_indices: list[Value] = []

    def __len__(self) -> int:
        return len(self._sites)

    def __iter__(self) -> Iterator[Value]:
        return iter(self._sites)

    def normalize_index(self, index: Value | int) -> Value:
        site_index = as_value(index, Kind.INT)
        self.accessed_indices.append(site_index)
        return clip(where(site_index < 0, site_index + len(self), site_index), 0, len(self) - 1)

    def _scan_sites(self, index: Value) -> Iterator[tuple[Value, Value]]:
        """Yield each site and whether it equals `index`. All lanes must access the same address."""
        target = Local.from_value(index, Kind.INT)
        for site in repeat(len(self)):
            yield site, target.value == site

    def __getitem__(self, index: Value | int) -> Value:
        if not (site_index := self.normalize_index(index)).is_varying:
            return self._sites[site_index]
        result = Local.from_value(0, Kind.INT)
        for site, is_target in self._scan_sites(site_index):
            result.value = where(is_target, self._sites[site], result.value)
        return result.value

    def write_site(self, index: Value | int, value: Value, condition: Value) -> None:
        """Set site `index` to `value` in the walkers for which `condition` is true."""
        if not (site_index := self.normalize_index(index)).is_varying:
            self._sites[site_index] = where(condition, value, self._sites[site_index])
            return
        new_value = Local.from_value(value, Kind.INT)
        for site, is_target in self._scan_sites(where(condition, site_index, -1)):
            self._sites[site] = where(is_target, new_value.value, self._sites[site])


class PythonDiscrete(DiscreteModel):
    """`start(random)` returns the sites `s`; `move(s, pick)` returns the changed sites and the energy delta."""

    site_kind = Kind.INT

    def __init__(self, settings: PythonSettings, script: Script, site_count: int) -> None:
        self.description = f"{script.path}, on {site_count} sites"
        self.script, self.site_count, self.parameters = script, site_count, settings.parameters
        self._check_moves()
        self.shared_pick_indices = self._select_shared_picks()

    def _create_initial_state(self, rng: np.random.Generator) -> Any:
        state = self.script.call_function(
            "start", {"random": rng, "sites": self.site_count, **self.parameters}, np.array
        )
        if state.shape != (self.site_count,) or state.dtype.kind not in "iu":
            raise InputError(f"{self.script.path}: start must return {self.site_count} integers")
        return state

    def _create_arguments(self, state: Array, rng: np.random.Generator) -> dict[str, Any]:
        return {"s": state, "pick": lambda count: int(rng.integers(count)), **self.parameters}

    def _check_moves(self) -> None:
        rng = np.random.default_rng(0)
        state = self._create_initial_state(rng)
        args = self._create_arguments(state, rng)
        energy = self.script.call_function("energy", args, _to_float)

        def apply_changes(move: Any) -> float:
            changes, delta = move
            for site, site_value in list(changes):
                state[site] = _to_float(site_value)
            return _to_float(delta)

        for _ in range(_CHECKED_MOVE_COUNT):
            delta, new_energy = (
                self.script.call_function("move", args, apply_changes),
                self.script.call_function("energy", args, _to_float),
            )
            if not abs(new_energy - energy - delta) <= 1e-9 * (1 + abs(energy)):
                raise InputError(
                    f"{self.script.path}: move gives a change of {delta:g}, "
                    f"but energy changes by {new_energy - energy:g}"
                )
            energy = new_energy

    def _find_site_picks(self) -> frozenset[int]:
        """Find the indices of the `pick` calls, within one move, from which a site index is computed."""
        draws: list[Value] = []
        inputs: set[Value] = set()

        def pick(count: Value | int) -> Value:
            draws.append(Value("variable", Kind.INT, varying=as_value(count).is_varying))
            return draws[-1]

        def trace_move() -> None:
            state = _State(PerWalker("state", self.site_count, Kind.INT, in_place=True))
            args = {"s": state, "pick": pick, **{name: parameter(number) for name, number in self.parameters.items()}}
            self.script.call_function("move", args, lambda move: [state.normalize_index(site) for site, _ in move[0]])
            inputs.update(list_ancestors(state.accessed_indices))

        Program(trace_move)
        return frozenset(index for index, draw in enumerate(draws) if draw in inputs and not draw.is_varying)

    def _apply_move(self, state: Array, pick: Pick) -> Array:
        new_state = state.copy()
        for site, site_value in self.script.call_function(
            "move", {"s": state, "pick": pick, **self.parameters}, _list_changes
        ):
            new_state[site] = site_value
        return new_state

    def _select_shared_picks(self) -> frozenset[int]:
        site_picks, state = self._find_site_picks(), self._create_initial_state(np.random.default_rng(0))
        is_shareable = site_picks and is_reversible_at_fixed_picks(self._apply_move, state, site_picks)
        return site_picks if is_shareable else frozenset()

    def check_new_run(self, variables: Sequence[Variable], observables: Mapping[str, str]) -> None:
        if asymmetry := find_asymmetric_move(self._apply_move, self._create_initial_state(np.random.default_rng(0))):
            state, new_state, forward, reverse = asymmetry
            changes = [
                f"s[{site}] from {state[site]} to {new_state[site]}" for site in np.flatnonzero(state != new_state)
            ]
            raise InputError(
                f"{self.script.path}: move changes {', '.join(changes[:4])} with probability {forward:.3g}, and "
                f"reverses that with probability {reverse:.3g}. The two must be equal, or the results are wrong"
            )

    def create_initial_states(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        return {"state": np.stack([self._create_initial_state(rng) for _ in range(walker_count)])}

    def _minimize_state(self, state: Array) -> Array:
        """Apply random downhill moves until a long sequence of rejections shows that few can remain."""
        args, rejected_count = self._create_arguments(state, np.random.default_rng(0)), 0
        energy = self.script.call_function("energy", args, _to_float)
        for _ in range(_MAX_MINIMIZATION_MOVES):
            changes, delta = self.script.call_function("move", args, lambda move: (list(move[0]), _to_float(move[1])))
            rejected_count = 0 if delta < -1e-12 * abs(energy) else rejected_count + 1
            for site, site_value in () if rejected_count else changes:
                state[site] = _to_float(site_value)
            if rejected_count > max(8 * self.site_count**2, _MIN_REJECTED_MOVES):
                break
        return np.append(self.script.call_function("energy", args, _to_float), state)

    def minimize_energy(self, states: Array) -> Array:
        return np.array([self._minimize_state(state) for state in states.astype(int)])

    def create_walk(self) -> DiscreteWalk:
        return _Walk(self)


def _to_float(number: Any) -> float:
    return float(np.asarray(number, float).item())


def _list_changes(move: Any) -> list[tuple[Any, float]]:
    return [(site, _to_float(site_value)) for site, site_value in move[0]]


class _Walk(DiscreteWalk):
    def __init__(self, model: PythonDiscrete) -> None:
        self._script, self._shared_picks = model.script, model.shared_pick_indices
        self._state = _State(PerWalker("state", model.site_count, Kind.INT, in_place=True))
        self._arguments = {"s": self._state, **{name: parameter(number) for name, number in model.parameters.items()}}
        self._energy = Local()

    def refresh_quantities(self) -> Quantities:
        quantities = LazyQuantities(self._arguments, self._script.factories)
        self._energy.value = quantities["energy"]
        return quantities

    def propose_move(self, site_selector: SiteSelector, random: RandomStreams) -> Move:
        undo_log: list[tuple[Value | int, Value]] = []
        pick_indices = itertools.count()
        # Walkers with the same initial state and shared picks stay identical while they accept the same moves.
        # Each therefore skips a move with independent probability `_SKIP_PROBABILITY`.
        is_active = random.draw_uniform() > _SKIP_PROBABILITY if self._shared_picks else as_value(True, Kind.BOOL)

        def pick(count: Value | int) -> Value:
            return (
                site_selector.draw_index(count)
                if next(pick_indices) in self._shared_picks
                else random.draw_integer(count)
            )

        def apply_changes(move: Any) -> Value:
            changes, energy_delta = move
            for site, site_value in list(changes):
                undo_log.append((site, self._state[site]))
                self._state.write_site(site, as_value(site_value, Kind.INT), is_active)
            return where(is_active, as_value(energy_delta), 0.0)

        energy = self._energy.value + self._script.call_function(
            "move", self._arguments | {"pick": pick}, apply_changes
        )

        def commit(accepted: Value) -> None:
            for site, old_value in reversed(undo_log):
                self._state.write_site(site, old_value, ~accepted)
            self._energy.value = where(accepted, energy, self._energy.value)

        return Move(LazyQuantities(self._arguments | {"energy": energy}, self._script.factories), commit)
