"""Selection of `run.precision`, from the rounding error that each format causes at trial states of the model."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.config.run_spec import RunSpec
from raysample.config.settings import DEFAULT_TARGET_ERROR
from raysample.errors import InputError
from raysample.lanes import Kind, Value, evaluate_values, gradient, list_ancestors
from raysample.models.base import ContinuousModel
from raysample.models.molecule import Molecule
from raysample.space.expressions import Expression
from raysample.space.grid import Axis

_MAX_ROUNDING = 5e-4  # in kT for the energy, in bins for a CV, and in standard deviations for an observable
_TARGET_ERROR_FRACTION = 0.1  # a small stop.error lowers that limit
_LEVEL_MARGIN = 0.01  # a level is at the centre of its bin, so this scales down its rounding error
_STATE_COUNT, _LOCAL_MINIMUM_COUNT, _SEARCH_ITERATIONS = 128, 4, 16
_ENERGY_WINDOW = 8.0  # the maximum energy of a trial state above its initial energy, in kT
_STEP_FACTOR = 4.0
log = logging.getLogger(__name__)
type FloatType = type[np.floating]


class RoundingError(NamedTuple):
    """The mean absolute error of one quantity, in the units of `_MAX_ROUNDING`. A non-finite result counts as 1."""

    magnitude: float
    key: str


def select_precision(run_spec: RunSpec) -> str:
    """Return `run.precision` if the config sets it, and otherwise the fastest precision that is accurate enough."""
    config = run_spec.config
    is_explicit = "precision" in config.run.model_fields_set
    target_error = config.target_error / config.error_unit
    tolerance = min(_MAX_ROUNDING, _TARGET_ERROR_FRACTION * target_error or np.inf)
    single_error, double_error = _measure_errors(run_spec, tolerance)
    if double_error.magnitude > DEFAULT_TARGET_ERROR:
        raise InputError(
            f"{double_error.key}: the value overflows, underflows or loses its significant digits even "
            "in double precision. Subtract any large constant, move the origin near the states, "
            "or bound the arguments of exp"
        )
    if single_error.magnitude <= tolerance:
        return config.run.precision
    if is_explicit and config.run.precision == "single":
        log.warning(
            "run.precision = 'single' rounds %s too coarsely for the error bars; remove that key", single_error.key
        )
    return config.run.precision if is_explicit else "double"


def _measure_errors(run_spec: RunSpec, tolerance: float) -> tuple[RoundingError, RoundingError]:
    """Return the maximum rounding error in single precision and in double precision."""
    model, axes = run_spec.model, [variable.axis for variable in run_spec.variables]
    single_error, double_error = (_measure_axis_error(axes, dtype) for dtype in (np.float32, np.float64))
    # A molecule is recentred in every sweep, and its dynamics uses forces, not energy differences.
    if not isinstance(model, ContinuousModel) or isinstance(model, Molecule):
        return single_error, double_error
    estimator = _RoundingEstimator(run_spec, model)
    initial_states = model.create_initial_states(_STATE_COUNT, np.random.default_rng(0))
    if (
        max(
            single_error,
            estimator.measure_error(estimator.generate_trial_states(initial_states), np.float32, np.float64),
        ).magnitude
        <= tolerance
    ):
        return single_error, double_error
    # Initial states may have much higher energies than sampled states, so measure again near local minima.
    states = estimator.generate_trial_states(
        np.resize(model.minimize_energy(initial_states[:_LOCAL_MINIMUM_COUNT])[:, 1:], initial_states.shape)
    )
    return (
        max(single_error, estimator.measure_error(states, np.float32, np.float64)),
        max(double_error, estimator.measure_error(states, np.float64, np.longdouble)),
    )


def _measure_axis_error(axes: Sequence[Axis], dtype: FloatType) -> RoundingError:
    """Return the maximum rounding error of the bin edges, which is independent of the state."""
    errors = [RoundingError(0.0, "")]
    for axis in axes:
        magnitude = float(np.finfo(dtype).eps) / 2 * max(abs(axis.low), abs(axis.high)) / axis.bin_width
        errors.append(RoundingError(magnitude * (_LEVEL_MARGIN if axis.is_discrete else 1.0), f"cv.{axis.name}"))
    return max(errors)


class _RoundingEstimator:
    def __init__(self, run_spec: RunSpec, model: ContinuousModel) -> None:
        config = run_spec.config
        self._model, self._variables = model, run_spec.variables
        self._kT = config.kT if config.method.is_canonical else None
        self._energy = model.formulae["energy"]
        self._cvs = [variable.compute_value(model.formulae) for variable in self._variables]
        self._observables = {
            f"observables.{name}": Expression(text)(model.formulae) for name, text in config.observables.items()
        }
        biased_cvs = [cv for cv, variable in zip(self._cvs, self._variables, strict=True) if variable.is_biased]
        self._gradients = (
            [] if config.dynamics.kind == "metropolis" else gradient(sum(biased_cvs, self._energy), model.symbols)
        )

    def _evaluate_formulae(self, formulae: Sequence[Value], states: Array, dtype: FloatType) -> Array:
        """Evaluate with coordinates, constants and all operations in `dtype`. The result has shape (formula, state)."""
        with np.errstate(all="ignore"):
            inputs: dict[Value, Array | np.floating] = {
                node: dtype(node.data)
                for node in list_ancestors(formulae)
                if node.op in ("constant", "parameter") and node.kind == Kind.REAL
            }
            inputs |= zip(self._model.symbols, states.T.astype(dtype, order="C"), strict=True)
            return np.array(evaluate_values(formulae, inputs), dtype)

    def _compute_cost(self, states: Array) -> Array:
        """The energy in kT, plus a penalty for the distance from the range of each biased CV."""
        energy, *values = evaluate_values(
            [self._energy, *self._cvs], dict(zip(self._model.symbols, states.T, strict=True))
        )
        cost = energy / (self._kT or np.inf)
        for variable, value in zip(self._variables, values, strict=True):
            if variable.is_biased and not (axis := variable.axis).is_periodic:
                cost = cost + abs(value - value.clip(axis.low, axis.high)) * (_ENERGY_WINDOW / axis.bin_width)
        return np.asarray(cost)

    @np.errstate(all="ignore")
    def generate_trial_states(self, initial_states: Array) -> Array:
        """Run a random walk from each of `initial_states`, with a step size that adapts to the model's length scale.

        Every second walk moves a single coordinate, so that stiff coordinates do not limit the steps of soft ones.
        """
        rng, (state_count, dimension) = np.random.default_rng(0), initial_states.shape
        is_moved = (np.arange(state_count)[:, None] % 2 == 0) | (
            np.arange(state_count)[:, None] // 2 % dimension == np.arange(dimension)
        )
        low, high = np.array([(coordinate.low, coordinate.high) for coordinate in self._model.coordinates]).T
        states, max_costs = initial_states, self._compute_cost(initial_states) + _ENERGY_WINDOW
        step_sizes = rng.permutation(np.geomspace(1e-3, 1e3, state_count))
        for _ in range(_SEARCH_ITERATIONS):
            trials = states + step_sizes[:, None] * is_moved * rng.normal(size=states.shape)
            is_accepted = (self._compute_cost(trials) < max_costs) & ((low <= trials) & (trials <= high)).all(1)
            states = np.where(is_accepted[:, None], trials, states)
            step_sizes *= np.where(is_accepted, _STEP_FACTOR, 1 / _STEP_FACTOR)
        return states

    def _evaluate_quantities(self, states: Array, dtype: FloatType) -> Mapping[str, Array]:
        formulae = [self._energy, *self._cvs, *self._observables.values(), *self._gradients]
        rows = iter(self._evaluate_formulae(formulae, states, dtype).astype(np.longdouble))
        quantities = {"model.energy": next(rows) / (self._kT or np.inf)}
        for axis in (variable.axis for variable in self._variables):
            position = (next(rows) - axis.low) / axis.bin_width
            quantities[f"cv.{axis.name}"] = position if axis.is_periodic else position.clip(-1, axis.bin_count + 1)
        quantities |= {key: next(rows) for key in self._observables}
        # The Metropolis test corrects an inexact gradient, but rejects every move to a non-finite one.
        quantities["the gradient of the energy or of a CV"] = 0 * sum(rows, np.zeros(len(states)))
        return quantities

    @np.errstate(all="ignore")
    def measure_error(self, states: Array, dtype: FloatType, reference_dtype: FloatType) -> RoundingError:
        actual, expected = (self._evaluate_quantities(states, float_type) for float_type in (dtype, reference_dtype))
        errors = [RoundingError(0.0, "")]
        for key, reference in expected.items():
            if (is_defined := np.isfinite(reference)).any():
                residuals = abs(actual[key] - reference)[is_defined]
                if key in self._observables:  # the second term is the scale of a conserved quantity
                    residuals /= reference[is_defined].std() + _MAX_ROUNDING * abs(reference[is_defined]).mean() or 1.0
                errors.append(RoundingError(float(np.fmin(residuals, 1.0).mean()), key))
        return max(errors)
