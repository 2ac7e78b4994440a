"""Intermediate estimates for a run that ended after too few assessments to show its convergence over time."""

from dataclasses import replace

import numpy as np

from raysample.methods.base import EquilibriumMethod, Method
from raysample.statistics.blocks import BlockSums, build_replicates
from raysample.statistics.estimate_history import EstimateRecord, extend_estimate_history

_MIN_RECORD_COUNT = 5
_MAX_ROW_COUNT = 20_000  # a run on a larger grid has enough assessments, and backfilling would delay checkpoints
_GROUP_COUNT = 4  # an estimator may need the variance between groups, and each group adds to the cost
_MIN_STEP_RATIO = 1.3  # between the step counts of two records


def backfill_estimate_history(
    records: list[EstimateRecord], method: Method, block_sums: BlockSums
) -> list[EstimateRecord]:
    """Add an estimate for each closed block, which holds the second half of the run up to the block's last step."""
    if not (
        isinstance(method, EquilibriumMethod)
        and 0 < len(records) < _MIN_RECORD_COUNT
        and method.row_count <= _MAX_ROW_COUNT
    ):
        return records
    all_records = list(records)
    for block in block_sums.blocks[:-1]:
        steps = block.first_step + block.step_count
        if block.sums[..., 0].any() and all(
            not 1 / _MIN_STEP_RATIO < steps / other["steps"] < _MIN_STEP_RATIO for other in records
        ):
            sums = np.stack([block.sums[offset::_GROUP_COUNT].sum(0) for offset in range(_GROUP_COUNT)])
            with np.errstate(divide="ignore", invalid="ignore"):
                estimate = method.compute_estimate(build_replicates([replace(block, sums=sums)], 0))
            all_records += extend_estimate_history(
                [], estimate, steps, records[-1]["seconds"] * steps / records[-1]["steps"]
            )
    return sorted(all_records, key=lambda record: record["steps"])
