"""Converts the result tables stored in a checkpoint to Dataset arguments."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raysample.arrays import Arrays
from raysample.errors import InputError
from raysample.storage.checkpoint import Checkpoint

DatasetArguments = tuple[dict[str, Any], dict[str, Any]]  # the variables and the coordinates


def create_missing_error(checkpoint: Checkpoint, name: str = "") -> InputError:
    """Create the error that explains why a run has no table `name`, or no estimate if `name` is empty."""
    if name and name != "minimum" and checkpoint.result_tables:
        return InputError(f"only a hebbian run has {name}")
    if checkpoint.main_table_name:
        return InputError(f"this run has no such result; export {', '.join(checkpoint.result_tables)} or history")
    return InputError(f"this run has no result yet: no checkpoint holds a sample{'' if name else ' on its grid'}")


def split_table(name: str, table: Arrays) -> DatasetArguments:
    if name == "minimum":  # one row, in which a discrete model's sites are one array
        return {label: ("site", row) if row.dtype.kind == "i" else row[0] for label, row in table.items()}, {}
    if name == "couplings":
        return {label: ("bond", values) for label, values in table.items()}, {}
    (index, index_values), *columns = table.items()
    return {label: (index, values) for label, values in columns}, {index: index_values}


def interpolate_thermo(thermo: Arrays, temperature: ArrayLike | None) -> Arrays:
    """Interpolate the table of an annealing run at `temperature`. If that is None, return the table unchanged."""
    if temperature is None:
        return thermo
    requested, sampled = np.atleast_1d(np.array(temperature, float)), thermo["temperature"]
    for value in requested[~((requested >= sampled[0]) & (requested <= sampled[-1]))][:1]:
        raise InputError(f"this cooling has no temperature {value:g}; it covers {sampled[0]:.3g} to {sampled[-1]:.3g}")
    return {name: np.interp(requested, sampled, values) for name, values in thermo.items()} | {"temperature": requested}
