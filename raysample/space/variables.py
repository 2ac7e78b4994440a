"""Collective variables: an expression, and the axis on which it is binned."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from raysample.errors import InputError
from raysample.lanes import Operand, Value, parameter
from raysample.limits import MAX_BINS
from raysample.space.coordinates import Coordinate, check_range
from raysample.space.expressions import Expression, Quantities
from raysample.space.grid import Axis, AxisPosition, wrap_periodic
from raysample.space.settings import Integer, Number, Positive, Settings

DEFAULT_BIN_COUNT = 64

GEOMETRIC_CVS = "distance", "angle", "dihedral", "radius_of_gyration", "coordination"


class QuantitySettings(Settings):
    """An expression, or one of a molecule's `GEOMETRIC_CVS`, which is shorthand for a call of that function."""

    expression: str | None = None
    distance: list[Any] | None = None
    angle: list[Any] | None = None
    dihedral: list[Any] | str | None = None
    radius_of_gyration: Any = None
    coordination: list[Any] | None = None
    cutoff: Positive | None = None
    power: Integer | None = None

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        if sum(getattr(self, form) is not None for form in ("expression", *GEOMETRIC_CVS)) != 1:
            raise ValueError(f"set either expression or, for a molecule, one of: {', '.join(GEOMETRIC_CVS)}")
        if self.coordination is None and (self.cutoff, self.power) != (None, None):
            raise ValueError("cutoff and power are valid only with coordination")
        if self.coordination is not None and self.cutoff is None:
            raise ValueError("a coordination number needs a cutoff, in nm")
        return self

    @property
    def form(self) -> str:
        return next(form for form in ("expression", *GEOMETRIC_CVS) if getattr(self, form) is not None)

    def parse_expression(self, key: str) -> Expression:
        text = value = getattr(self, self.form)
        if self.form != "expression":
            atoms = value if isinstance(value, list) and self.form != "radius_of_gyration" else [value]
            arguments = [*atoms, *(number for number in (self.cutoff, self.power) if number is not None)]
            text = f"{self.form}({', '.join(map(repr, arguments))})"
        return Expression(text, f"{key}.{self.form}")


def _check_bin_count(bin_count: int) -> int:
    if bin_count > MAX_BINS:
        raise ValueError(
            f"a grid may have at most {MAX_BINS:,} bins; use fewer. "
            "For many CVs, method.kind = 'tensor-abf' needs no grid"
        )
    return bin_count


class VariableSettings(QuantitySettings):
    min: Number | None = None
    max: Number | None = None
    bins: Annotated[Integer, Field(ge=2), AfterValidator(_check_bin_count)] | None = None
    periodic: bool | None = None
    biased: bool = True


class Levels(NamedTuple):
    """Equally spaced values that include every value of a discrete quantity."""

    min_value: float
    max_value: float
    spacing: float


class CvKinetics(NamedTuple):
    """The inertia of a CV, for a model whose time step is not tuned to the bias forces."""

    inverse_mass: float
    min_force_range: float  # the shortest range of a force on the CV that the time step can resolve


@dataclass(frozen=True)
class Variable:
    formula: Expression
    axis: Axis
    is_biased: bool
    coordinate_index: int | None  # the index among the model's coordinates, if the CV is one of them
    value_bounds: tuple[float, float]  # the lower and upper bounds of the CV's values
    is_arc: bool = False  # whether the CV is an angle on a non-periodic axis; `value_bounds` then spans one period
    kinetics: CvKinetics | None = None
    has_explicit_bounds: tuple[bool, bool] = (True, True)  # whether the config sets `min`, and `max`
    pivot: float | None = None  # see `Axis.locate_bin`

    def compute_coupling_width(self, min_width: float) -> float:
        """Return the shortest distance that the time step can resolve, in bins, and at least `min_width`."""
        return max(self.kinetics.min_force_range / self.axis.bin_width, min_width) if self.kinetics else 1.0

    @property
    def min_width_bins(self) -> float:
        """The minimum distance in bins, at least 1, over which a wall or spring energy may increase by about kT."""
        return self.compute_coupling_width(1.0)

    def compute_wall_energy(self, position: AxisPosition) -> Operand:
        """Return the wall energy in kT: zero within the axis range, and harmonic outside it."""
        return (
            parameter(0.5 / self.min_width_bins**2) * position.outside_distance**2 if any(self.has_open_ends) else 0.0
        )

    def compute_value(self, quantities: Quantities) -> Value:
        value, (low, high) = self.formula(quantities), self.value_bounds
        return wrap_periodic(value, parameter(low), parameter(high - low)) if self.is_arc else value

    def locate_bin(self, quantities: Quantities) -> AxisPosition:
        return self.axis.locate_bin(self.compute_value(quantities), self.pivot)

    @property
    def has_open_ends(self) -> tuple[bool, bool]:
        """Whether states may lie below the axis, and above it."""
        axis = self.axis
        return (
            axis.low > self.value_bounds[0] and not axis.is_periodic,
            axis.high < self.value_bounds[1] and not axis.is_periodic,
        )

    @property
    def is_energy(self) -> bool:
        return self.formula.name == "energy"


def create_axis(name: str, settings: VariableSettings, natural: Coordinate | Levels | None) -> Axis:
    """Create the axis that `settings` specify. Unset fields default to the variable's `natural` range."""
    low, high, is_periodic = settings.min, settings.max, settings.periodic
    units = natural.units if isinstance(natural, Coordinate) else ""
    if isinstance(natural, Levels) and settings.bins is None and not is_periodic:
        return _create_discrete_axis(name, low, high, natural)
    if isinstance(natural, Levels):
        low = natural.min_value - natural.spacing / 2 if low is None else low
        high = natural.max_value + natural.spacing / 2 if high is None else high
    elif isinstance(natural, Coordinate):
        low, high = natural.low if low is None else low, natural.high if high is None else high
        is_full_period = natural.is_periodic and math.isclose(high - low, natural.span, rel_tol=1e-6)
        if natural.is_periodic and not is_full_period and high - low > natural.span:
            raise InputError(
                f"cv.{name}: max - min = {high - low:g} is longer than the period, {natural.span:g}; "
                f"angles are in {units or 'radians'}"
            )
        if is_periodic and natural.is_periodic and not is_full_period:
            raise InputError(f"cv.{name}: a periodic CV must span its coordinate's whole period, {natural.span:g}")
        is_periodic = is_full_period if is_periodic is None else is_periodic
    if low is None or high is None or math.isinf(high - low):
        raise InputError(f"cv.{name}: give min and max, the range to sample")
    try:
        check_range(low, high, is_periodic)
    except ValueError as error:
        raise InputError(f"cv.{name}: {error}") from None
    return Axis(name, low, high, settings.bins or DEFAULT_BIN_COUNT, bool(is_periodic), units=units)


def _create_discrete_axis(name: str, low: float | None, high: float | None, levels: Levels) -> Axis:
    min_level, max_level, spacing = levels
    if low is not None and low > min_level:
        min_level += spacing * math.ceil((low - min_level) / spacing - 1e-9)
    if high is not None and high < max_level:
        max_level -= spacing * math.ceil((max_level - high) / spacing - 1e-9)
    bin_count = round((max_level - min_level) / spacing) + 1
    if bin_count < 2:
        raise InputError(
            f"cv.{name}: the range is empty or holds one level; the levels run from {levels.min_value:g} to "
            f"{levels.max_value:g} in steps of {spacing:g}"
        )
    return Axis(name, min_level - spacing / 2, max_level + spacing / 2, bin_count, is_discrete=True)
