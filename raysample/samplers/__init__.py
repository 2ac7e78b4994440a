"""The code that advances walkers and tallies their samples."""

from raysample.config.run_spec import RunSpec
from raysample.samplers.native.sampler import NativeSampler
from raysample.samplers.protocol import Sampler


def create_sampler(run_spec: RunSpec, gpu_index: int | None = None) -> Sampler:
    """`gpu_index` is the actor's index among the GPU actors, or None for a CPU actor."""
    return NativeSampler(run_spec, gpu_index)
