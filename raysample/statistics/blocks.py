"""The sums of all merged samples, in a few time blocks that double in length."""

from dataclasses import dataclass, field, replace

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.statistics.accumulators import drop_prefixed_keys, merge_accumulator, scale_accumulator, sum_accumulators
from raysample.statistics.samples import Replicates, Samples

_MAX_BLOCK_COUNT = 4  # so a result drops at least the first sixteenth of a run
# Blocks also end at these multiples of the step at which the bias converged, so that two blocks hold only later
# samples by twice that step. The first is above 1, or every refit of the exploration would allocate a block.
_BOUNDARY_FACTORS = 1.03, 1.5


def add_rows(sums: Array, samples: Samples) -> None:
    """Add the rows of `samples` to `sums`, which has the shape (group, row, column)."""
    _, row_count, column_count = sums.shape
    if samples.row_indices is None:
        for group, group_rows in zip(samples.group_ids, samples.rows.reshape(-1, row_count, column_count), strict=True):
            sums[group] += group_rows
    else:
        sums[np.array(samples.group_ids)[samples.row_indices // row_count], samples.row_indices % row_count] += (
            samples.rows
        )


@dataclass
class Block:
    first_step: int
    sums: Array  # (group, row, column)
    step_count: int = 0
    totals: Arrays = field(default_factory=dict)

    def copy(self) -> Block:
        return replace(self, sums=self.sums.copy(), totals=sum_accumulators([self.totals]))


@dataclass
class BlockSums:
    """Expired blocks are merged into `expired_sums`, which retains only their accumulators."""

    shape: tuple[int, int, int]
    blocks: list[Block] = field(default_factory=list)
    expired_sums: Arrays = field(default_factory=dict)
    sums_since_refit: Arrays = field(default_factory=dict)  # since the bias was last refitted

    @property
    def step_count(self) -> int:
        return self.blocks[-1].first_step + self.blocks[-1].step_count if self.blocks else 0

    def _is_block_complete(self, equilibration_step: int) -> bool:
        first_step = self.blocks[-1].first_step
        has_crossed_boundary = any(
            first_step < factor * equilibration_step <= self.step_count for factor in _BOUNDARY_FACTORS
        )
        return has_crossed_boundary or self.step_count >= 2 * first_step

    def add_samples(self, samples: Samples, equilibration_step: int = 0) -> None:
        if not self.blocks or self._is_block_complete(equilibration_step):
            self.blocks.append(Block(self.step_count, np.zeros(self.shape)))
            if len(self.blocks) > _MAX_BLOCK_COUNT:
                merge_accumulator(self.expired_sums, drop_prefixed_keys(self.blocks.pop(0).totals, "list_"))
        block = self.blocks[-1]
        add_rows(block.sums, samples)
        block.step_count += samples.step_count
        merge_accumulator(block.totals, drop_prefixed_keys(samples.accumulators, "fresh_"))
        merge_accumulator(self.sums_since_refit, drop_prefixed_keys(samples.accumulators, "list_"))

    def compute_time_weighted_sums(self) -> Arrays:
        """Sum all accumulators, weighted by the square of their time, since early samples are not equilibrated."""
        times = [block.first_step + block.step_count / 2 for block in self.blocks]
        weighted_sums = [
            scale_accumulator(block.totals, (time / times[-1]) ** 2)
            for block, time in zip(self.blocks, times, strict=True)
        ]
        return sum_accumulators(
            [
                *weighted_sums,
                scale_accumulator(self.expired_sums, (max(self.blocks[0].first_step, 1) / 2 / times[-1]) ** 2),
            ]
        )

    def get_late_blocks(self) -> list[Block]:
        """Return at least two blocks, which cover the retained part of the second half of the run."""
        late_count = sum(2 * (block.first_step + block.step_count) > self.step_count for block in self.blocks)
        return self.blocks[-max(late_count, 2) :]

    def sum_late_blocks(self) -> Arrays:
        """Sum the accumulators of the late blocks."""
        late_blocks = self.get_late_blocks()
        totals = sum_accumulators(drop_prefixed_keys(block.totals, "list_") for block in late_blocks)
        # Walkers rarely report the window autocorrelation, and missing data must not count as evidence of mixing.
        for block in reversed(self.blocks[: -len(late_blocks)]):
            if "memory" in totals and not totals["memory"].any():
                totals["memory"] += block.totals["memory"]
        return totals

    def sum_accumulator(self, name: str) -> Array | None:
        """Sum the accumulator `name` over the entire run, or return None if it is absent."""
        arrays = [
            totals[name] for totals in (self.expired_sums, *(block.totals for block in self.blocks)) if name in totals
        ]
        return np.sum(arrays, 0) if arrays else None

    def copy(self) -> BlockSums:
        """Only the last block is mutable, so the others are shared. The large `fresh_*` rows are omitted."""
        blocks = [*self.blocks[:-1], *(block.copy() for block in self.blocks[-1:])]
        return BlockSums(
            self.shape,
            blocks,
            sum_accumulators([self.expired_sums]),
            sum_accumulators([drop_prefixed_keys(self.sums_since_refit, "fresh_")]),
        )


def build_replicates(blocks: list[Block], split: int) -> Replicates:
    """Sum all `blocks`, then all without each group, then the blocks before `split`, then the remaining blocks."""
    by_group = sum((block.sums for block in blocks[1:]), blocks[0].sums)
    counts = by_group[..., 0].sum(1)
    groups = np.flatnonzero(counts)
    halves = [blocks[:split], blocks[split:]] if split else []
    sums = np.empty((1 + len(groups) + len(halves), *by_group.shape[1:]))
    by_group.sum(0, out=sums[0])
    for replicate, group in enumerate(groups, 1):
        np.subtract(sums[0], by_group[group], out=sums[replicate])
    for replicate, half in enumerate(halves, 1 + len(groups)):
        sums[replicate] = sum(block.sums.sum(0) for block in half)
    totals = [sum_accumulators(block.totals for block in subset) for subset in (blocks, *halves)]
    return Replicates(sums, [totals[0]] * len(groups) + totals, counts[groups] / max(counts.sum(), 1))
