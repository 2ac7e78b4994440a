"""numpy dispatch for `Value`, so that user models can apply numpy functions to per-walker values."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from raysample.lanes.functions import FUNCTIONS
from raysample.lanes.values import Value, as_value, exp, log, maximum, minimum, sqrt, where

_OPERATORS = {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_OPERATORS |= {"logical_and": "and_", "logical_or": "or_", "logical_not": "invert"}
UFUNCS: dict[str, Callable[..., Any]] = {
    **{name.replace("a", "arc", 1) if name[:2] in ("as", "ac", "at") else name: f for name, f in FUNCTIONS.items()},
    **{name: getattr(operator, method) for name, method in _OPERATORS.items()},
    "maximum": maximum,
    "minimum": minimum,
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "fabs": FUNCTIONS["abs"],
    "sign": lambda x: where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "conjugate": as_value,
    "hypot": lambda x, y: sqrt(x * x + y * y),
    "log1p": lambda x: log(1.0 + x),
    "expm1": lambda x: exp(x) - 1.0,
    "logaddexp": lambda x, y: maximum(x, y) + log(1.0 + exp(-abs(x - y))),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / math.pi)),
}


class ValueArray(np.ndarray[Any, Any]):
    """An array of `Value`s, on which comparisons and selections also stay symbolic."""

    def __array_ufunc__(self, *args: Any, **options: Any) -> Any:
        return apply_ufunc(*args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return apply_function(function, args, options)


def _unwrap_values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_unwrap_values, argument))
    return np.asarray(argument, object) if isinstance(argument, Value | ValueArray) else argument


def wrap_object_array(result: Any) -> Any:
    """View an object array as a `ValueArray`, or unwrap it if it is 0-dimensional. Other results pass through."""
    if isinstance(result, np.ndarray) and result.dtype == object:
        return result.view(ValueArray) if result.ndim else result.item()
    return result


def apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if ufunc.__name__ in UFUNCS:
        ufunc = np.frompyfunc(UFUNCS[ufunc.__name__], ufunc.nin, 1, identity=None)
    return wrap_object_array(
        getattr(ufunc, method)(
            *_unwrap_values(inputs), **{key: _unwrap_values(value) for key, value in options.items()}
        )
    )


def apply_function(function: Any, args: Any, options: Any) -> Any:
    if function is np.where:
        return wrap_object_array(np.frompyfunc(where, 3, 1)(*_unwrap_values(args)))
    if function in (np.round, np.around) and len(args) == 1 and not options:
        return np.rint(*args)
    # Run numpy's implementation, whose ufunc calls dispatch back to `apply_ufunc`.
    as_arrays = (np.asarray(arg, object).view(ValueArray) if isinstance(arg, Value) else arg for arg in args)
    return wrap_object_array(function._implementation(*as_arrays, **options))
