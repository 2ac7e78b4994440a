"""The continuous coordinates of a walker: their masses, bounds and periodicity."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from raysample.arrays import Array
from raysample.lanes import Kind, Table, Value, as_value, each, maximum, minimum
from raysample.limits import MAX_COORDINATES
from raysample.space.grid import wrap_periodic
from raysample.space.settings import Integer, Number, Positive, Settings

BoundaryKind = Literal["open", "walls", "circle"]


class CoordinateSettings(Settings):
    """One coordinate or, with `shape`, an array of coordinates with the same settings."""

    start: Number | list[Number] | list[list[Number]] | None = None
    mass: Positive = 1.0
    min: Number | None = None
    max: Number | None = None
    periodic: bool = False
    shape: list[Annotated[Integer, Field(ge=1)]] = Field(default=[], max_length=2)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        check_range(self.min, self.max, self.periodic)
        if math.prod(self.shape) > MAX_COORDINATES:
            raise ValueError(f"shape = {self.shape}: a model may have at most {MAX_COORDINATES:,} coordinates")
        if isinstance(self.start, list) and np.array(self.start, object).shape != tuple(self.shape):
            raise ValueError(f"start must be a scalar, or have the shape {self.shape}")
        low, high = self._range
        for start in () if self.periodic or self.start is None else np.ravel(self.start):
            if not low <= start <= high:
                raise ValueError(f"start = {start:g} is outside the walls at min = {low:g} and max = {high:g}")
        return self

    @property
    def _range(self) -> tuple[float, float]:
        return -math.inf if self.min is None else self.min, math.inf if self.max is None else self.max

    def create_coordinates(self) -> list[Coordinate]:
        low, high = self._range
        starts = np.broadcast_to(math.nan if self.start is None else self.start, self.shape)
        return [Coordinate(low, high, self.periodic, self.mass, float(start)) for start in starts.flat]


def check_range(low: float | None, high: float | None, is_periodic: bool | None) -> None:
    if is_periodic and (low is None or high is None):
        raise ValueError("periodic = true requires both min and max")
    if low is not None and high is not None and low >= high:
        raise ValueError(f"the range is empty: min = {low:g} is not below max = {high:g}")


@dataclass(frozen=True)
class Coordinate:
    low: float = -math.inf
    high: float = math.inf
    is_periodic: bool = False
    mass: float = 1.0
    initial_value: float = math.nan  # NaN means that it is drawn at random for each walker
    units: str = ""

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def boundary(self) -> BoundaryKind:
        return "circle" if self.is_periodic else "open" if math.isinf(self.low) and math.isinf(self.high) else "walls"

    def draw_initial_values(self, count: int, rng: np.random.Generator) -> Array:
        """Return `count` initial values. Random ones make walkers trapped in different basins widen the error bars."""
        if not math.isnan(self.initial_value):
            return np.full(
                count,
                self.low + (self.initial_value - self.low) % self.span if self.is_periodic else self.initial_value,
            )
        if math.isfinite(self.span):
            return rng.uniform(self.low, self.high, count)
        samples = rng.normal(size=count)
        if self.boundary == "open":
            return samples
        return self.low + abs(samples) if math.isfinite(self.low) else self.high - abs(samples)


class BoundaryResult(NamedTuple):
    position: Value
    is_reflected: Value
    is_valid: Value  # false if the position is still out of bounds after one reflection


class KernelCoordinate(NamedTuple):
    """The properties of one coordinate, as kernel values."""

    offset: Value | int
    boundary: BoundaryKind
    low: Value
    high: Value
    inverse_sqrt_mass: Value

    def apply_boundary(self, x: Value) -> BoundaryResult:
        true, false = as_value(True, Kind.BOOL), as_value(False, Kind.BOOL)
        if self.boundary != "walls":
            return BoundaryResult(
                x if self.boundary == "open" else wrap_periodic(x, self.low, self.high - self.low), false, true
            )
        nearest = minimum(maximum(x, self.low), self.high)
        return BoundaryResult(nearest + (nearest - x), nearest != x, abs(x - nearest) <= self.high - self.low)


def iterate_coordinates(coordinates: Sequence[Coordinate]) -> Iterator[KernelCoordinate]:
    """Record a loop over `coordinates`, with one loop for each consecutive group of the same boundary kind."""
    table = Table.from_array(
        np.array([(coordinate.low, coordinate.high, coordinate.mass**-0.5) for coordinate in coordinates])
    )
    group_start = 0
    for boundary, group in itertools.groupby(coordinate.boundary for coordinate in coordinates):
        count = len(list(group))
        for offset in each(count):
            yield KernelCoordinate(group_start + offset, boundary, *table.read_row(group_start + offset))
        group_start += count
