"""Kernel evaluation of the terms and single-CV biases. Their structure is in tables, so a refit does not recompile."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Arrays
from raysample.lanes import (
    Kind,
    Local,
    Table,
    Value,
    clip,
    each,
    minimum,
    parameter,
    repeat,
    stop_gradient,
    sum_terms,
    where,
)
from raysample.methods.tensor.splines import ORDER, convert_to_polynomials

_MAX_TERM_ORDER = 4


def create_lookup_tables(bias: Arrays) -> Arrays:
    orders = bias["term_orders"]
    return {
        "term_count": np.array([len(orders)]),
        "terms": np.column_stack([np.cumsum(orders) - orders, orders]),
        "factor_cvs": bias["factor_cvs"],
        "ceiling": bias["ceiling"],
        "factors": convert_to_polynomials(bias["factors"]).reshape(-1, ORDER),
        "probes": convert_to_polynomials(bias["probes"]).reshape(-1, ORDER),
    }


class MeshPoint:
    """A walker's position on each CV's mesh."""

    def __init__(self, positions: Sequence[Value], interval_count: int) -> None:
        self._cv_count, self._interval_count = len(positions), parameter(interval_count, Kind.INT)
        self._positions = [clip(position, 0.0, parameter(interval_count)) for position in positions]
        self._interval_indices, self._fractions = Local(self._cv_count, Kind.INT), Local(self._cv_count)
        for cv, position in enumerate(self._positions):
            self._interval_indices[cv] = interval = clip(position, 0.0, parameter(interval_count - 0.5)).cast_to(
                Kind.INT
            )
            self._fractions[cv] = position - interval

    def get_row_index(self, spline: Value | int, cv: Value | int) -> Value:
        """Return the row index in a table that has one row for each interval of each spline."""
        return spline * self._interval_count + self._interval_indices[cv]

    def evaluate_single_cv_bias(self, cv: Value | int) -> Value:
        return _evaluate_spline("probes", self.get_row_index(cv, cv), self._fractions[cv])[0]

    def evaluate_surface(self, slopes: Local | None = None) -> Value:
        """Return the sum of the terms, limited to the "ceiling" table. Add the gradient of the sum to `slopes`."""
        surface_value = Local.from_value(0.0)
        values, prefix_slopes = Local(_MAX_TERM_ORDER), Local(_MAX_TERM_ORDER)
        cvs = Table("factor_cvs", kind=Kind.INT)
        for term in repeat(Table("term_count", kind=Kind.INT)[0]):
            offset, order = Table("terms", 2, Kind.INT).read_row(term)
            prefix = Local.from_value(1.0)
            for index in repeat(order):
                cv = cvs[offset + index]
                value, slope = _evaluate_spline("factors", self.get_row_index(offset + index, cv), self._fractions[cv])
                values[index], prefix_slopes[index] = value, slope * prefix.value
                prefix.value *= value
            surface_value.value += prefix.value
            if slopes is not None:
                suffix = Local.from_value(1.0)
                for step in repeat(order):
                    index = order - 1 - step
                    slopes[cvs[offset + index]] += prefix_slopes[index] * suffix.value
                    suffix.value *= values[index]
        return minimum(surface_value.value, Table("ceiling")[0])

    def evaluate_bias(self, strength: Value, cv_index: Value) -> Value:
        """Return `strength` times the surface or, if `cv_index` >= 0, that single-CV bias, in a differentiable form."""
        slopes, row, fraction = Local(self._cv_count), Local.from_value(0, Kind.INT), Local.from_value(0.0)
        for cv in each(self._cv_count):
            slopes[cv] = 0.0
            row.value = where(cv_index == cv, self.get_row_index(cv, cv), row.value)
            fraction.value = where(cv_index == cv, self._fractions[cv], fraction.value)
        surface_value, (value, slope) = (
            self.evaluate_surface(slopes),
            _evaluate_spline("probes", row.value, fraction.value),
        )
        slope_scale = where(surface_value < Table("ceiling")[0], strength, 0.0)
        tangents = (
            where(cv_index == cv, slope, slope_scale * slopes[cv]) * (position - stop_gradient(position))
            for cv, position in enumerate(self._positions)
        )
        return where(cv_index >= 0, value, strength * surface_value) + sum_terms(tangents)


def _evaluate_spline(table_name: str, row: Value, x: Value) -> tuple[Value, Value]:
    """Return the value and the slope at `x` of the cubic polynomial in `row`."""
    constant, linear, quadratic, cubic = Table(table_name, ORDER).read_row(row)
    inner = quadratic + x * cubic
    middle = linear + x * inner
    return constant + x * middle, middle + x * (inner + x * cubic)
