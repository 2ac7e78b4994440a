"""Subsampling of sweeps, for methods in which a tally costs more than a sweep."""

from collections.abc import Iterator

from raysample.lanes import Kind, Local, Value, scale_sums, when
from raysample.space.expressions import Quantities


def subsample_sweeps(sweeps: Iterator[Quantities], sweep_count: Value, interval: int) -> Iterator[Quantities]:
    """Kernel code: yield every `interval`-th sweep, counting back from the last. `interval` is a power of two.

    Each is weighted by the number of sweeps that it represents, so the expectation of the sums is unchanged.
    """
    if interval == 1:
        yield from sweeps
        return
    remaining_count, untallied_count = (
        Local.from_value(sweep_count, Kind.INT, varying=False),
        Local.from_value(0.0, varying=False),
    )
    for quantities in sweeps:
        remaining_count.value -= 1
        untallied_count.value += 1.0
        with when((remaining_count.value & (interval - 1)) == 0), scale_sums(untallied_count.value):
            yield quantities
            untallied_count.value = 0.0
