"""Classifies exported Datasets by shape, for code that displays them independently of the method."""

import numpy as np
import xarray as xr


def get_numeric_columns(dataset: xr.Dataset) -> list[str]:
    return [str(name) for name, values in dataset.items() if values.dtype.kind in "fiu"]


def get_main_column(dataset: xr.Dataset) -> str:
    return get_numeric_columns(dataset)[0]


def get_value_columns(dataset: xr.Dataset) -> list[str]:
    """Return the numeric columns, except for error columns and the time columns of a history."""
    numeric, time_columns = get_numeric_columns(dataset), ["steps", "seconds"] * ("assessment" in dataset.dims)
    return [name for name in numeric if name not in {*time_columns, *(f"{column}_error" for column in numeric)}]


def get_varying_columns(history: xr.Dataset) -> list[str]:
    """Return the value columns that have at least two distinct finite values."""
    finite = {name: history[name].values[np.isfinite(history[name].values)] for name in get_value_columns(history)}
    return [name for name, values in finite.items() if len(values) > 1 and np.ptp(values)]


def is_grid(dataset: xr.Dataset) -> bool:
    """Return whether each dimension of `dataset` is a CV."""
    return bool(dataset.dims) and all("periodic" in dataset[name].attrs for name in dataset.dims)


def is_profile_table(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` is a long-format table of one-dimensional profiles."""
    return {"cv", "centre"} <= set(dataset.variables) and not is_grid(dataset)


def find_optimal_bin(dataset: xr.Dataset) -> dict[str, int]:
    """Return the indices of the bin with the maximum entropy, or the minimum free energy."""
    values = dataset[get_main_column(dataset)]
    flat_index = np.nan_to_num(values.values * (1 if values.name == "entropy" else -1), nan=-np.inf).argmax()
    return dict(zip(map(str, values.dims), map(int, np.unravel_index(flat_index, values.shape)), strict=True))


def split_profiles(dataset: xr.Dataset) -> list[xr.Dataset]:
    """Split a long-format table of profiles into one Dataset for each CV."""
    names, centres = dataset["cv"].values, dataset["centre"].values
    columns = {column: values for column, values in dataset.items() if column not in ("cv", "centre")}
    return [
        xr.Dataset(
            {column: (name, values.values[names == name], values.attrs) for column, values in columns.items()},
            {name: (name, centres[names == name], {"periodic": 0})},
            dataset.attrs,
        )
        for name in dict.fromkeys(map(str, names))
    ]
