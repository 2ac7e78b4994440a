"""Merges accumulators. The prefix of an array's name selects the operation.

`log_*` holds logarithms, `list_*` a row sample for the result, and `fresh_*` rows for the next refit only. All other
arrays are added.
"""

import math
from collections.abc import Iterable

import numpy as np

from raysample.arrays import Arrays, create_golden_sequence

_MAX_ROW_SAMPLE_SIZE = 2**18  # array elements
_MAX_REFIT_ONLY_BYTES = 2**24


def merge_accumulator(totals: Arrays, accumulator: Arrays) -> None:
    for name, array in accumulator.items():
        if name not in totals:
            totals[name] = np.array(array)
        elif name.startswith("log_"):
            np.logaddexp(totals[name], array, out=totals[name])
        elif name.startswith("list_"):
            rows = np.concatenate([totals[name], array])
            # Rows are ordered by walker, so a fixed stride would always select the same walkers.
            stride = 1 + rows.size // _MAX_ROW_SAMPLE_SIZE
            totals[name] = rows[create_golden_sequence(len(rows)) < 1 / stride] if stride > 1 else rows
        elif name.startswith("fresh_"):
            if totals[name].nbytes < _MAX_REFIT_ONLY_BYTES:
                totals[name] = np.concatenate([totals[name], array])
        else:
            totals[name] += array


def sum_accumulators(accumulators: Iterable[Arrays]) -> Arrays:
    totals: Arrays = {}
    for accumulator in accumulators:
        merge_accumulator(totals, accumulator)
    return totals


def drop_prefixed_keys(accumulator: Arrays, prefix: str) -> Arrays:
    return {name: array for name, array in accumulator.items() if not name.startswith(prefix)}


def scale_accumulator(accumulator: Arrays, factor: float) -> Arrays:
    """Return the sums in `accumulator`, scaled to `factor` times the number of samples."""
    sums = drop_prefixed_keys(accumulator, "list_").items()
    return {name: array + math.log(factor) if name.startswith("log_") else array * factor for name, array in sums}
