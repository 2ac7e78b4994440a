"""A config's model, CVs and observables, checked against each other."""

import itertools
import math
import re

import numpy as np

from raysample.arrays import Array
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.lanes import Value
from raysample.methods.base import Budget, SystemSpec
from raysample.models.base import ContinuousModel, DiscreteModel, Model
from raysample.models.continuous.named import NamedModel
from raysample.models.molecule import Molecule
from raysample.space.coordinates import Coordinate
from raysample.space.exponentials import list_effective_nodes
from raysample.space.expressions import Expression
from raysample.space.grid import Axis
from raysample.space.variables import Levels, Variable, VariableSettings, create_axis

_PLATEAU_OPS = {"where", "floor", "rint", "convert", "min", "max"}  # may be flat in all but a small region
_MIN_CV_RANGE = 1e-6  # in bins
_PIVOT_TRIAL_COUNT = 64
_MAX_RAY_COUNT = 32  # approximate; each ray costs three energy evaluations
_CV_COLUMNS = {"entropy", "free_energy", "error", "count", "diffusion", "weight"}
_OBSERVABLE_COLUMNS = {"temperature", "heat_capacity", "diffusion", "cooling_rate"}


def _check_label(key: str, name: str, reserved_names: set[str]) -> None:
    """Validate `name`, which becomes a result column and an array name in a Zarr group."""
    if name in reserved_names:
        raise InputError(f"{key}.{name}: that name is taken by a column of the results; choose another")
    if not name.isprintable() or len(name) > 64 or re.search(r"^\s*$|^\.|^__|[/\\]|^zarr\.json$", name):
        raise InputError(
            f"{key}: the name {name!r} must be 1 to 64 printable characters, without / or a leading . or __"
        )


def _draw_trial_values(value: Value, model: ContinuousModel, point_count: int, rng: np.random.Generator) -> Array:
    """Return the finite values of `value` at random points around the initial state, on many length scales."""
    points = np.stack([coordinate.draw_initial_values(point_count, rng) for coordinate in model.coordinates], 1)
    spans = [coordinate.span if math.isfinite(coordinate.span) else 100.0 for coordinate in model.coordinates]
    points += rng.normal(size=points.shape) * np.outer(np.geomspace(1e-4, 1, point_count), spans)
    values = model.evaluate_formula(value, points)
    return np.asarray(values[np.isfinite(values)])


def _find_pivot(value: Value, axis: Axis, value_bounds: tuple[float, float], model: ContinuousModel) -> float | None:
    """Return a value between the CV's extrema, if they may lie inside the range of `axis`. See `Axis.locate_bin`."""
    if axis.is_periodic or isinstance(model, Molecule):  # a geometric CV has zero density at its extrema
        return None
    if value.op == "variable":
        is_reachable = value_bounds[0] <= axis.low and axis.high <= value_bounds[1]
        return None if is_reachable else float(np.clip(value_bounds, axis.low, axis.high).mean())
    # A plateau on the edge of a bin belongs to the upper bin.
    if _PLATEAU_OPS & {node.op for node in list_effective_nodes(value)}:
        return None
    values = _draw_trial_values(value, model, _PIVOT_TRIAL_COUNT, np.random.default_rng(0))
    if not len(values) or (values.min() < axis.low and axis.high < values.max()):
        return None
    return float(np.clip([values.min(), values.max()], axis.low, axis.high).mean())


def _check_cv_varies(value: Value, axis: Axis, model: ContinuousModel) -> None:
    """Evaluate the CV at trial points, since symbolic simplification cannot detect every constant expression."""
    if _PLATEAU_OPS & model.find_operations(value):
        return
    rng = np.random.default_rng(0)
    for point_count in (2, 64):  # two points suffice for most CVs, and a molecular energy is expensive
        values = _draw_trial_values(value, model, point_count, rng)
        if len(values) == 1 or (len(values) and np.ptp(values) > _MIN_CV_RANGE * axis.bin_width):
            return
    reason = f"constant, at {values[0]:g} to a millionth of a bin" if len(values) else "not finite at any trial point"
    raise InputError(f"cv.{axis.name}.expression: it is {reason}; a CV must vary with the coordinates")


def _build_variable(name: str, settings: VariableSettings, model: Model) -> Variable:
    _check_label("cv", name, _CV_COLUMNS)
    expression = settings.parse_expression(f"cv.{name}")
    natural_range: Coordinate | Levels | None = None
    coordinate_index, value_bounds, kinetics = None, (-math.inf, math.inf), None
    if isinstance(model, ContinuousModel):
        value = expression(model.formulae)
        if not value.is_varying:
            raise InputError(f"cv.{name}.expression: it is constant; a CV must depend on the coordinates")
        kinetics = model.estimate_kinetics(value) if settings.biased else None
        coordinate_index = next((index for index, symbol in enumerate(model.symbols) if symbol is value), None)
        if coordinate_index is not None:
            natural_range = model.coordinates[coordinate_index]
            value_bounds = natural_range.low, natural_range.high
        elif (natural_range := model.get_natural_range(value)) and not natural_range.is_periodic:
            value_bounds = natural_range.low, natural_range.high
    elif isinstance(model, DiscreteModel) and (natural_range := model.levels.get(expression.name or "")):
        value_bounds = natural_range.min_value, natural_range.max_value
    axis = create_axis(name, settings, natural_range)
    if isinstance(model, ContinuousModel) and coordinate_index is None:
        _check_cv_varies(value, axis, model)
    is_arc = False
    if isinstance(natural_range, Coordinate) and natural_range.is_periodic and not axis.is_periodic:
        # Put the periodic boundary opposite the centre of the axis range.
        low = (axis.low + axis.high - natural_range.span) / 2
        is_arc, value_bounds = True, (low, low + natural_range.span)
    pivot = _find_pivot(value, axis, value_bounds, model) if isinstance(model, ContinuousModel) and not is_arc else None
    has_bounds = settings.min is not None, settings.max is not None
    return Variable(
        expression, axis, settings.biased, coordinate_index, value_bounds, is_arc, kinetics, has_bounds, pivot
    )


def _check_energy_bounded(model: NamedModel, variables: list[Variable]) -> None:
    """Reject an energy that is unbounded below: with a small gradient, a run could converge before walkers diverge."""
    open_bounds = [
        (index, bound)
        for index, coordinate in enumerate(model.coordinates)
        for bound in (coordinate.low, coordinate.high)
        if math.isinf(bound)
    ]
    rays = open_bounds[:: len(open_bounds) // _MAX_RAY_COUNT | 1]
    points = np.tile(model.create_initial_states(1, np.random.default_rng(0)), (len(rays), 3, 1))
    for ray, (index, bound) in zip(points, rays, strict=True):
        ray[:, index] += np.copysign([1e4, 1e6, 1e8], bound)
    near, middle, far = (
        model.evaluate_formula(model.formulae["energy"], points.reshape(-1, len(model.coordinates))).reshape(-1, 3).T
    )
    with np.errstate(invalid="ignore"):
        is_unbounded = np.isfinite(far) & (near - middle > 1) & (middle - far > (near - middle) / 2)
    for variable in (variable for variable in variables if variable.is_biased):  # its range may confine walkers
        value = model.evaluate_formula(variable.compute_value(model.formulae), points[:, 2])
        is_unbounded &= variable.axis.is_periodic | ((variable.axis.low <= value) & (value <= variable.axis.high))
    for index, bound in itertools.compress(rays, is_unbounded):
        raise InputError(
            f"model: the energy is unbounded below, as {model.labels[index]} goes to {bound:+}. "
            "Set min and max for that coordinate"
        )


def build_system_spec(config: Config) -> SystemSpec:
    model = config.model.build_model(config.files)
    cv = model.declare_variables(config.cv)
    variables = [_build_variable(name, settings, model) for name, settings in cv.items()]
    expressions = [variable.formula.text.replace(" ", "") for variable in variables if variable.is_biased]
    if len(set(expressions)) < len(expressions):
        raise InputError("cv: two CVs have the same expression")
    if isinstance(model, NamedModel):
        _check_energy_bounded(model, variables)
    observables = {}
    for name, text in config.observables.items():
        _check_label("observables", name, _OBSERVABLE_COLUMNS)
        observables[name] = Expression(text, f"observables.{name}")
    budget = Budget(config.stop.steps, config.stop.seconds, config.run.deterministic)
    boltzmann = config.model.units.boltzmann_constant
    return SystemSpec(model, variables, observables, config.kT, config.files, budget, boltzmann, config.target_error)
