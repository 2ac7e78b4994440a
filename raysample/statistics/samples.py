"""Tallied samples: those of one chunk, and the jackknife replicates of many."""

from dataclasses import dataclass
from typing import NamedTuple

from raysample.arrays import Array, Arrays


@dataclass
class Samples:
    """Additive sums, already corrected for the bias."""

    step_count: int
    group_ids: list[int]
    row_indices: Array | None  # the indices of `rows` among the groups' rows, or None if all are present
    rows: Array
    accumulators: Arrays
    cpu_seconds: float
    min_energy_state: Array | None = None  # an energy and its state, if it is below the sender's previous minimum
    walker_count: int = 1  # the number of walkers that produced the samples
    reservoir: Arrays | None = None  # a sample of the states that these walkers visited


class Replicates(NamedTuple):
    """The sums of all samples, then those without each walker group, then those of any further time ranges."""

    sums: Array  # (replicate, row, column)
    totals: list[Arrays]  # the accumulators of each replicate
    group_fractions: Array  # of the samples, in each group
