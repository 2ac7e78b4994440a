"""Makes `plot` callable on the exports, which remain plain Datasets: xarray treats a subclass as a different type."""

import warnings
from functools import cache
from typing import Any

import xarray as xr
from xarray.plot.accessor import DatasetPlotAccessor


class _PlotAccessor(DatasetPlotAccessor):
    def __call__(self, column: str | None = None) -> Any:
        """Return a figure of this result, or of its `column`. For other Datasets the call raises, as in xarray."""
        if "doubts" not in self._ds.attrs:
            return super().__call__()
        from raysample.plotting.figures import create_figure
        from raysample.plotting.plots import create_panels

        return create_figure(create_panels(self._ds, column))


@cache
def register_plot() -> None:
    with warnings.catch_warnings(action="ignore"):  # xarray warns when its own accessor is replaced
        xr.register_dataset_accessor("plot")(_PlotAccessor)  # type: ignore[no-untyped-call]
