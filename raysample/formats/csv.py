"""Formats a Dataset as CSV."""

from typing import Any

import xarray as xr


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a `cell` that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell


def convert_to_frame(dataset: xr.Dataset) -> Any:
    dimensions = next(iter(dataset.data_vars.values())).dims
    frame = (dataset if dimensions else dataset.expand_dims("row")).to_dataframe(dimensions or None)
    return frame.reset_index(drop=not dataset.coords)


def format_csv(dataset: xr.Dataset) -> str:
    if "site" in dataset.dims and "s" in dataset and not dataset.coords:  # one row, possibly too wide for pandas
        names = (f"s[{site}]" for site in range(dataset.sizes["site"]))
        return f"energy,{','.join(names)}\n{dataset.energy.item():.10g},{','.join(map(str, dataset.s.values))}\n"
    frame = convert_to_frame(dataset).rename(columns=_escape_formula)
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = frame[column].map(_escape_formula)
    return str(frame.to_csv(index=False, na_rep="nan", float_format="%.10g", lineterminator="\n"))
