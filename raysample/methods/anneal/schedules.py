"""Cooling schedules: the dwell time at each temperature, up to a common factor."""

import csv
import math
import re
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.formats.bonds import enumerate_rows, replace_decimal_commas

_MIN_STAGE_COUNT, _MAX_STAGE_COUNT = 128, 512
_MAX_RELATIVE_STEP = 0.04  # as a fraction of the temperature
_MAX_TIME_RATIO = 30.0  # the limit on a relaxation time's ratio to the mean; in a frozen lattice the time is 0 / 0


def create_temperatures(initial: float, final: float) -> Array:
    step_count = min(max(math.ceil(math.log(initial / final) / _MAX_RELATIVE_STEP), _MIN_STAGE_COUNT), _MAX_STAGE_COUNT)
    return np.geomspace(initial, final, step_count + 1)


def compute_dwell_times(temperatures: Array, relaxation_times: Array) -> Array:
    """Apply eq. (26): the cooling rate is δT over the relaxation time. Unknown `relaxation_times` use the mean."""
    decrements, times = -np.diff(temperatures), relaxation_times[:-1]
    is_known = np.isfinite(times)
    mean_time = np.average(times[is_known], weights=decrements[is_known]) if times[is_known].any() else 1.0
    return np.asarray(
        decrements * np.clip(np.where(is_known, times / mean_time, 1.0), 1 / _MAX_TIME_RATIO, _MAX_TIME_RATIO)
    )


def advance_position(position: float, fraction: float, dwell_times: Array) -> float:
    """Return the fractional temperature index after `fraction` of the time that remains at `position`."""
    indices, elapsed = np.arange(len(dwell_times) + 1), np.append(0.0, np.cumsum(dwell_times))
    start_time = np.interp(position, indices, elapsed)
    return float(
        len(dwell_times)
        if fraction >= 1
        else np.interp(start_time + fraction * (elapsed[-1] - start_time), elapsed, indices)
    )


class ReferenceThermo(NamedTuple):
    """Reference values at each cooling temperature; NaN where unknown."""

    heat_capacity: Array
    cooling_rate: Array


def read_thermo(text: str, path: str, temperatures: Array) -> ReferenceThermo:
    """Parse `text`, a table that `export thermo` writes, and interpolate it at `temperatures`."""
    header: list[str] = []
    names: list[str] = []
    rows: list[list[float]] = []
    for line_number, line, _ in enumerate_rows(text, path):
        if not header:
            separator = next((delimiter for delimiter in "\t;," if delimiter in re.sub('".*?"', "", line)), " ")
        reader = csv.reader([replace_decimal_commas(line)], delimiter=separator, skipinitialspace=True)
        cells = [cell.strip().lower().replace(" ", "_") for cell in next(reader)]
        if header:
            try:
                row = dict(zip(header, cells, strict=True))
                rows.append([float(row[name]) for name in names])
            except ValueError:
                expected = f"{len(header)} cells, with numbers for {', '.join(names)}"
                raise InputError(f"{path}, line {line_number}: expected {expected}") from None
        elif "temperature" in cells and set(ReferenceThermo._fields) & set(cells):
            header, names = cells, [name for name in ("temperature", *ReferenceThermo._fields) if name in cells]
    if not rows:
        raise InputError(
            f"{path} needs a column temperature, a column cooling_rate or heat_capacity, and rows under them, "
            "as `raysample export RUN thermo` writes"
        )
    table = np.array(rows)
    columns = dict(zip(names, table[table[:, 0].argsort()].T, strict=True))
    for name, column in columns.items():
        if not (np.isfinite(column) & (column > 0)).all():
            raise InputError(f"{path}: every {name} must be a positive number")
    file_temperatures, nan_column = columns["temperature"], np.full(len(rows), np.nan)
    if not ((temperatures >= file_temperatures[0]) & (temperatures <= file_temperatures[-1])).any():
        raise InputError(
            f"{path} covers the temperatures {file_temperatures[0]:g} to {file_temperatures[-1]:g}, "
            f"but the cooling runs from {temperatures[0]:g} to {temperatures[-1]:g}"
        )
    return ReferenceThermo(
        *(
            np.interp(temperatures, file_temperatures, columns.get(name, nan_column), np.nan, np.nan)
            for name in ReferenceThermo._fields
        )
    )
