"""Array type aliases, and array helpers that several packages use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]


def create_golden_sequence(count: int) -> Array:
    """Return multiples of the golden ratio modulo 1. Any contiguous or strided slice of them covers [0, 1) evenly."""
    return np.arange(count) * ((1 + 5**0.5) / 2) % 1


def flatten_other_axes(values: Array, axis: int) -> Array:
    """Reshape `values` to one row per index along `axis`, with all other axes flattened."""
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
