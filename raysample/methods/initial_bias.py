"""The result of a previous calculation, used as the initial bias of a run."""

from typing import NamedTuple

from raysample.arrays import Array


class InitialBias(NamedTuple):
    """Arrays on the new run's grid. They initialize the bias and contribute no samples to the result."""

    counts: Array  # (bin,); zero where there is no data
    gradients: Array | None = None  # (bin, CV): free-energy gradients, in energy units per CV unit
    entropy: Array | None = None  # (bin,)
