"""The scalar state of a run."""

from dataclasses import dataclass


@dataclass
class Counters:
    bias_version: int = 0
    chunk_steps: float = 0.0  # the target steps per walker
    last_chunk_steps: float = 0.0  # the measured steps per walker
    max_chunk_seconds: float = 0.0  # 0 unless the method sets a limit
    explored_bin_count: int = 0
    equilibration_step: int = 0
    stable_refit_count: int = 0  # refits since `equilibration_step`
    next_assessment_step: int = 0
    sampling_seconds: float = 0.0
    cpu_seconds: float = 0.0
    tally_count: int = 0
    dropped_tally_count: int = 0
