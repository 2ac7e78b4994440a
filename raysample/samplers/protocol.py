"""The interface between a walker actor and the code that advances its walkers."""

from collections.abc import Sequence
from typing import Protocol

from raysample.arrays import Arrays
from raysample.statistics.samples import Samples


class Sampler(Protocol):
    """The walkers of one actor. A state is a table with one row per walker, and holds no pickle.

    Call `load_state`, `set_groups` and `set_bias` before the first `run_steps`.
    """

    walker_count: int  # since the last load

    @property
    def max_walker_count(self) -> int:
        """The number of production walkers. It is an upper bound until `wait_for_backend` returns True."""

    @property
    def slice_sweep_count(self) -> int:
        """A sweep count for `run_steps` that returns in time for a heartbeat, and does not depend on the clock."""

    def wait_for_backend(self, timeout_seconds: float) -> bool:
        """Return whether production walkers can be loaded. Equilibration walkers can be loaded at any time."""

    def load_state(
        self,
        seed_key: Sequence[int],
        saved_state: Arrays | None,
        keep_streams: bool = False,
        is_equilibrating: bool = False,
    ) -> None:
        """Reset to `saved_state`, or to the model's initial state. Each `seed_key` gives distinct random streams.

        With `keep_streams`, a `saved_state` of the same walker count continues its own streams.
        """

    def load_from_reservoir(self, seed_key: Sequence[int], reservoir: Arrays, group_ids: list[int]) -> None:
        """Reset to `max_walker_count` walkers, each resampled from its own group in `reservoir`, and keep the bias."""

    def set_groups(self, group_ids: list[int]) -> None:
        """Assign the walkers to `group_ids` in turn. Call only between `take_samples` and the next `run_steps`."""

    def set_bias(self, bias: Arrays) -> None:
        """Apply `bias` to later steps. Pending samples keep the weights of the bias that they were drawn under."""

    def run_steps(self, sweep_count: int) -> None:
        """Advance every walker by `sweep_count` sweeps, and tally the samples."""

    def record_walker_states(self, sweep_count: int) -> None:
        """Add the walker states to the reservoir of the next samples, weighted by their last `sweep_count` sweeps."""

    def take_samples(self) -> Samples:
        """Return the samples since the previous call, and reset the accumulators."""

    def save_state(self, max_count: int | None = None) -> Arrays:
        """Return a copy of the state of the first `max_count` walkers, or of all walkers if it is None."""
