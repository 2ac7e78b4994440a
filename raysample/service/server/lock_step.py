"""The bias server of a deterministic run."""

import time

from raysample.service.messages import ActorCapacity, ActorId, ServerReply, Tally
from raysample.service.server.bias_server import BiasServer
from raysample.service.server.registry import ActorRecord
from raysample.storage.checkpoint import Checkpoint

_MAX_ROUND_STEPS = 2**25  # per actor; approximately the most steps that a stop can lose or overshoot
_ROUND_TIMEOUT_SECONDS = 1.0


class LockStepServer(BiasServer):
    """Merges one tally per slot in each round, in slot order. No decision depends on the clock."""

    def __init__(self, checkpoint: Checkpoint, epoch: int) -> None:
        super().__init__(checkpoint, epoch)
        self._slot_count = self._config.run.actors or 1
        self._round_tallies: dict[int, Tally] = {}
        self._reassign_ranks()

    def register_actor(self, actor_id: ActorId, capacity: ActorCapacity | None = None) -> ServerReply:
        with self._condition:
            reply = super().register_actor(actor_id, capacity)
            if not reply.is_evicted:  # the actor repeats the previous incarnation's chunk bit for bit
                self._round_tallies.pop(actor_id.slot, None)
                reply.is_exact_resume = actor_id.slot in self._run_state.walker_states
                reply.walker_state = self._run_state.walker_states.get(actor_id.slot, reply.walker_state)
            return reply

    def submit_tally(self, tally: Tally, known_version: int) -> ServerReply:
        with self._condition:
            actor = self._registry.record_heartbeat(tally.sender)
            if actor and self._state == "running" and actor.accept_tally(tally):
                self._round_tallies[tally.sender.slot] = tally
                if len(self._round_tallies) == self._slot_count:
                    self._complete_round()

            def is_round_complete() -> bool:
                return self._run_state.counters.bias_version > tally.bias_version or self._state != "running"

            self._condition.wait_for(is_round_complete, _ROUND_TIMEOUT_SECONDS)
            if actor is None or self._state != "running":
                return ServerReply.create_eviction()
            reply = self._build_reply(actor, known_version)
            reply.is_round_pending = not is_round_complete()
            return reply

    def _complete_round(self) -> None:
        start_time = time.thread_time()
        for slot in range(self._slot_count):
            self._merge_tally(self._round_tallies.pop(slot))
        self._scheduler.record_merge(time.thread_time() - start_time, 0)
        self._refit_bias()
        if self._run_state.block_sums.step_count >= self._run_state.counters.next_assessment_step:
            self._apply_assessment(self._run_state.assess_convergence(self._count_walkers()))
        self._check_budget()
        self._registry.reset_heartbeats()
        self._run_state.counters.cpu_seconds += time.thread_time() - start_time
        self._condition.notify_all()

    def _reassign_ranks(self) -> None:
        self._registry.assign_ranks(
            dict.fromkeys(range(self._slot_count), ActorCapacity("cpu", self._config.cpu_walker_count))
        )

    def _build_reply(self, actor: ActorRecord, known_version: int) -> ServerReply:
        reply = super()._build_reply(actor, known_version)
        total_steps_per_sweep = self._run_spec.dynamics.steps_per_sweep * self._count_walkers()
        reply.sweep_count = min(reply.sweep_count, max(_MAX_ROUND_STEPS * self._slot_count // total_steps_per_sweep, 1))
        return reply
