"""The registered walker actors of a run, and the walker groups assigned to each."""

import heapq
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raysample.errors import RunError
from raysample.service.messages import ActorCapacity, ActorId, Tally

_MAX_LISTED_ACTORS = 16  # in the status, which is stored every second


@dataclass
class ActorRecord:
    actor_id: ActorId
    capacity: ActorCapacity
    heartbeat_time: float = field(default_factory=time.monotonic)
    registration_time: float = field(default_factory=time.monotonic)
    sequence_number: int = 0
    step_count: int = 0
    steps_per_second: float = 0.0  # the mean since registration
    bias_version: int = 0  # of the oldest bias in its last tally
    is_draining: bool = False
    has_final_reply: bool = False

    def accept_tally(self, tally: Tally) -> bool:
        """Record `tally` and return True, or return False if its sequence number is a duplicate."""
        if tally.sequence_number <= self.sequence_number:
            return False
        self.sequence_number, self.step_count = tally.sequence_number, self.step_count + tally.samples.step_count
        self.steps_per_second = self.step_count / max(self.heartbeat_time - self.registration_time, 1e-9)
        self.bias_version = tally.bias_version
        if self.step_count != tally.total_step_count:
            raise RunError(
                f"actor {tally.sender.slot} has sent {tally.total_step_count} steps; received {self.step_count}"
            )
        return True


class ActorRegistry:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self.actors: dict[int, ActorRecord] = {}  # by slot
        self.capacity_counts: Counter[ActorCapacity] = Counter()  # as of the last `assign_ranks` call
        self._min_incarnations: dict[int, int] = {}  # per slot, the minimum incarnation that may register
        self._ranks: dict[int, tuple[int, int]] = {}  # per slot, its rank and the actor count on its device

    def __len__(self) -> int:
        return len(self.actors)

    def record_heartbeat(self, actor_id: ActorId) -> ActorRecord | None:
        """Update the heartbeat time of `actor_id` and return its record, or None if it is not registered."""
        actor = self.actors.get(actor_id.slot)
        if actor is None or actor.actor_id != actor_id:
            return None
        actor.heartbeat_time = time.monotonic()
        return actor

    def reset_heartbeats(self) -> None:
        """Call after an interval in which the server could not receive heartbeats."""
        for actor in self.actors.values():
            actor.heartbeat_time = time.monotonic()

    def is_registration_allowed(self, actor_id: ActorId) -> bool:
        return actor_id.epoch == self._epoch and actor_id.incarnation >= self._min_incarnations.get(actor_id.slot, 0)

    def fence_incarnation(self, actor_id: ActorId) -> None:
        """Reject future registrations of this incarnation and of all earlier ones in its slot."""
        self._min_incarnations[actor_id.slot] = max(
            actor_id.incarnation + 1, self._min_incarnations.get(actor_id.slot, 0)
        )

    def assign_ranks(self, capacities: dict[int, ActorCapacity]) -> None:
        """Rank the slots of `capacities` within each device. The rank determines a slot's groups."""
        self.capacity_counts, self._ranks = Counter(capacities.values()), {}
        for device in {capacity.device for capacity in capacities.values()}:
            slots = sorted(slot for slot, capacity in capacities.items() if capacity.device == device)
            self._ranks |= {slot: (rank, len(slots)) for rank, slot in enumerate(slots)}

    def get_group_ids(self, slot: int, group_count: int) -> list[int]:
        """Partition the groups among the actors of each device, which keeps tallies small and group weights equal."""
        rank, actor_count = self._ranks.get(slot, (0, 1))
        return list(range(rank % group_count, group_count, actor_count))

    def count_walkers(self, max_per_actor: int) -> int:
        return sum(
            min(capacity.walker_count, max_per_actor) * count for capacity, count in self.capacity_counts.items()
        )

    def count_walkers_awaiting_kernels(self, equilibration_walker_count: int) -> int:
        return sum(
            max(capacity.walker_count - equilibration_walker_count, 0) * count
            for capacity, count in self.capacity_counts.items()
            if capacity.is_compiling
        )

    def list_slowest_actors(self, bias_version: int) -> list[dict[str, Any]]:
        now = time.monotonic()
        slowest = heapq.nsmallest(_MAX_LISTED_ACTORS, self.actors.values(), key=lambda actor: actor.steps_per_second)
        return [
            {
                "actor": actor.actor_id.slot,
                "steps": actor.step_count,
                "steps_per_second": actor.steps_per_second,
                "silent_seconds": now - actor.heartbeat_time,
                "biases_behind": bias_version - actor.bias_version,
            }
            for actor in sorted(slowest, key=lambda actor: actor.actor_id.slot)
        ]
