"""The functions that users' expressions can call."""

import math
from collections.abc import Callable

from raysample.lanes.values import (
    Operand,
    Value,
    as_value,
    atan2,
    cos,
    exp,
    floor,
    log,
    maximum,
    minimum,
    rint,
    sin,
    sinh,
    sqrt,
    tanh,
)


def _compute_cosh(x: Operand) -> Value:
    exponential = exp(abs(as_value(x)))
    return 0.5 * exponential + 0.5 / exponential


def _compute_complement(x: Operand) -> Value:
    return sqrt((1.0 - x) * (1.0 + x))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sqrt": sqrt,
    "exp": exp,
    "log": log,
    "log10": lambda x: log(x) / math.log(10),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "sinh": sinh,
    "cosh": _compute_cosh,
    "tanh": tanh,
    "asin": lambda x: atan2(x, _compute_complement(x)),
    "acos": lambda x: atan2(_compute_complement(x), x),
    "atan": lambda x: atan2(x, 1.0),
    "atan2": atan2,
    "abs": lambda x: abs(as_value(x)),
    "floor": floor,
    "rint": rint,
    "min": minimum,
    "max": maximum,
}
