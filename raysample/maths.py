"""Functions for Python models: operations that numpy cannot apply to per-walker values."""

import numpy as np
from numpy.typing import ArrayLike

from raysample.lanes import Kind, Operand, Table, Value, as_value, clip


def lookup(table: ArrayLike, *indices: Operand) -> Operand:
    """Return `table[indices]`, where each walker has its own indices."""
    array = np.asarray(table, float)
    int_indices = [as_value(index, Kind.INT) for index in indices]
    if all(index.op == "constant" for index in int_indices):
        return float(array[tuple(index.data for index in int_indices)])
    flat_index: Value = as_value(0, Kind.INT)
    for index, size in zip(int_indices, array.shape, strict=True):
        flat_index = flat_index * size + clip(index, 0, size - 1)
    try:
        return Table.from_array(array.ravel())[flat_index]
    except LookupError:  # a continuous model's functions also run outside any kernel
        raise TypeError("only a discrete model can use lookup, which has no gradient") from None
