"""Harmonic restraints on any quantity of a molecule."""

import math
from typing import Any, Self

from pydantic import model_validator

from raysample.errors import format_suggestion
from raysample.lanes import Value, maximum, minimum, parameter
from raysample.space.coordinates import Coordinate, check_range
from raysample.space.grid import wrap_periodic
from raysample.space.settings import Number, Positive
from raysample.space.variables import QuantitySettings


class RestraintSettings(QuantitySettings):
    """Half of `force_constant` times the squared distance from `centre`, or from the range `min` to `max`."""

    force_constant: Positive
    centre: Number | None = None
    min: Number | None = None
    max: Number | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data.keys() - cls.model_fields.keys() if isinstance(data, dict) else ():
            raise ValueError(f"{key} is an unknown key. {format_suggestion(key, cls.model_fields)}")
        return data

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if (self.centre is None) == (self.min is None and self.max is None):
            raise ValueError("give either centre, or min or max or both")
        check_range(self.min, self.max, False)
        return self

    def compute_energy(self, value: Value, domain: Coordinate | None) -> Value:
        low, high = (self.min, self.max) if self.centre is None else (self.centre, self.centre)
        if domain and domain.is_periodic:
            low, high = domain.low if low is None else low, domain.high if high is None else high
            value = wrap_periodic(value, parameter((low + high - domain.span) / 2), domain.span)
        below = minimum(value - parameter(-math.inf if low is None else low), 0.0)
        above = maximum(value - parameter(math.inf if high is None else high), 0.0)
        return parameter(self.force_constant / 2) * (below + above) ** 2
