"""The bias server. It merges each tally exactly once, and replies with the latest bias."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from raysample.arrays import Arrays
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import RunError
from raysample.methods.scheduled import ScheduledMethod
from raysample.service.hosts.base import trim_heap
from raysample.service.messages import ActorCapacity, ActorId, ServerReply, ServerReport, Tally
from raysample.service.server import startup
from raysample.service.server.backfill import backfill_estimate_history
from raysample.service.server.convergence import ConvergenceReport
from raysample.service.server.equilibrium import EquilibriumRunState
from raysample.service.server.registry import ActorRecord, ActorRegistry
from raysample.service.server.scheduled import ScheduledRunState
from raysample.service.server.scheduler import Scheduler
from raysample.statistics.estimate_history import extend_estimate_history
from raysample.storage.checkpoint import Checkpoint

_UNLIMITED = 2**31 - 1
_LARGE_REFIT_BYTES = 2**21


def _get_convergence_status(assessment: ConvergenceReport) -> dict[str, Any]:
    return {
        "error": assessment.error if math.isfinite(assessment.error) else None,
        "doubts": assessment.failed_checks,
        "coverage": assessment.metrics.get("coverage", 0.0),
        "measures": {name: value for name, value in assessment.metrics.items() if math.isfinite(value)},
        "assessed_steps": assessment.step_count,
    }


class BiasServer:
    """Every public method may be called from many threads. Refits and assessments run outside the lock."""

    def __init__(self, checkpoint: Checkpoint, epoch: int) -> None:
        self._config = Config.from_dict(checkpoint.config, checkpoint.files)
        self._run_spec = RunSpec(self._config)
        state_class = ScheduledRunState if isinstance(self._run_spec.method, ScheduledMethod) else EquilibriumRunState
        self._run_state = state_class.restore_state(self._run_spec, checkpoint.server_state, checkpoint.history)
        self._estimate_history = checkpoint.estimate_history
        self._registry, self._scheduler, self._condition = ActorRegistry(epoch), Scheduler(), threading.Condition()
        self._state, self._message = "running", ""
        self._assessment: ConvergenceReport | None = None
        self._restored_status = {name: checkpoint.status[name] for name in _get_convergence_status(ConvergenceReport())}
        self._restored_counts: tuple[int, int] = checkpoint.status["actors"], checkpoint.status["walkers"]
        self._last_clock_time = time.monotonic()
        self._refitting_actor: ActorRecord | None = None  # the actor whose call runs the refit
        self._is_assessing = False
        self._steps_at_refit = self._run_state.block_sums.step_count

    # Calls from walkers

    def register_actor(self, actor_id: ActorId, capacity: ActorCapacity | None = None) -> ServerReply:
        with self._condition:
            actor = self._registry.record_heartbeat(actor_id)  # Ray may deliver a call twice
            if not (actor or self._registry.is_registration_allowed(actor_id)) or self._state != "running":
                return ServerReply.create_eviction()
            if actor is None:
                self._advance_clock()
                self._registry.fence_incarnation(actor_id)
                capacity = capacity or ActorCapacity("cpu", self._config.cpu_walker_count)
                version = self._run_state.counters.bias_version
                actor = self._registry.actors[actor_id.slot] = ActorRecord(actor_id, capacity, bias_version=version)
                self._reassign_ranks()
            reply = self._build_reply(actor, known_version=-1)
            reply.walker_state = None if reply.is_production else self._get_initial_state(actor_id.slot)
            return reply

    def get_initial_states(self, slot: int, group_ids: list[int]) -> Arrays:
        """Return the reservoir from which the actor in `slot` resamples its production walkers."""
        with self._condition:
            reservoir, saved_states = self._run_state.startup.reservoir, dict(self._run_state.walker_states)
        slots = sorted(saved_states, key=lambda other: (other != slot, other))
        return startup.select_initial_states(self._run_spec, reservoir, map(saved_states.__getitem__, slots), group_ids)

    def record_heartbeat(self, actor_id: ActorId) -> bool:
        """Return False if `actor_id` is not registered or the run has ended."""
        with self._condition:
            return self._registry.record_heartbeat(actor_id) is not None and self._state == "running"

    def submit_tally(self, tally: Tally, known_version: int) -> ServerReply:
        start_time = time.thread_time()
        with self._condition:
            actor = self._registry.record_heartbeat(tally.sender)
            if actor is None or not actor.accept_tally(tally):
                self._run_state.counters.dropped_tally_count += 1
                return self._build_reply(actor, known_version) if actor else ServerReply.create_eviction()
            if actor.capacity.is_compiling and tally.is_production:
                actor.capacity = ActorCapacity(actor.capacity.device, tally.samples.walker_count)
                self._reassign_ranks()
            self._merge_tally(tally)
            self._check_budget()
            self._scheduler.record_merge(time.thread_time() - start_time, tally.samples.rows.nbytes)
            if actor.has_final_reply:
                self._remove_actor(tally.sender.slot)
            needs_refit = self._state == "running" and self._refitting_actor is None and self._is_refit_due()
            self._refitting_actor = actor if needs_refit else self._refitting_actor
        if needs_refit:
            self._refit_bias()
        with self._condition:
            if self._state == "running" and not self._is_assessing and self._is_assessment_due():
                self._is_assessing = True
                threading.Thread(target=self._run_guarded, args=[self._assess_in_background], daemon=True).start()
            self._run_state.counters.cpu_seconds += time.thread_time() - start_time
            return self._build_reply(actor, known_version)

    # Calls from the supervisor

    def drain_actor(self, actor_id: ActorId) -> None:
        """Make an actor submit its remaining samples and exit. It may not have registered yet."""
        with self._condition:
            self._registry.fence_incarnation(actor_id)
            if actor := self._registry.record_heartbeat(actor_id):
                actor.is_draining = True

    def evict_actor(self, actor_id: ActorId) -> None:
        """Unregister an actor that is presumed dead, so that its further tallies are dropped."""
        with self._condition:
            self._registry.fence_incarnation(actor_id)
            if self._registry.record_heartbeat(actor_id):
                self._remove_actor(actor_id.slot)

    def finish_run(self, state: str, message: str) -> None:
        with self._condition:
            if self._state == "running":
                self._state, self._message = state, message
                self._condition.notify_all()

    def get_report(self, wait_seconds: float = 0.0) -> ServerReport:
        """Return the report after `wait_seconds`, or as soon as the run ends."""
        with self._condition:
            self._condition.wait_for(lambda: self._state != "running", wait_seconds)
            registry, timeout = self._registry, self._scheduler.get_heartbeat_timeout(len(self._registry))
            cutoff_time = time.monotonic() - timeout
            live_actors = (
                record
                for record in registry.actors.values()
                if record.heartbeat_time > cutoff_time or record is self._refitting_actor
            )
            load_metrics = self._scheduler.get_load_metrics(len(registry)) | {
                "slowest_actors": registry.list_slowest_actors(self._run_state.counters.bias_version)
            }
            return ServerReport(
                self._get_status() | load_metrics, {actor.actor_id.incarnation for actor in live_actors}, timeout
            )

    def get_latest_results(self) -> Checkpoint | None:
        """Return the cached assessment, so that monitoring adds no load to the server."""
        with self._condition:
            if self._assessment is None:
                return None
            history, assessment = list(self._run_state.history), self._assessment
            return Checkpoint(
                self._config.table,
                {},
                self._get_status(),
                history,
                assessment.estimate,
                result_tables=assessment.result_tables,
            )

    def create_checkpoint(self) -> Checkpoint:
        with self._condition:
            run_state, assessment, status = self._run_state.copy(), self._assessment, self._get_status()
            records, walker_count = self._estimate_history, self._count_walkers()
        if assessment is None or assessment.step_count != run_state.block_sums.step_count:
            assessment = run_state.assess_convergence(walker_count)
            run_state.record_history(assessment)
        assessment = run_state.finalize_report(assessment, walker_count)
        summary = assessment.summary | status["summary"]
        status |= _get_convergence_status(assessment) | {
            "checkpoint_steps": run_state.block_sums.step_count,
            "summary": summary,
        }
        config, estimate, result_tables = self._config, assessment.estimate, assessment.result_tables
        records = extend_estimate_history(records, estimate, assessment.step_count, run_state.counters.sampling_seconds)
        records = backfill_estimate_history(records, self._run_spec.method, run_state.block_sums)
        table, state = config.resolve_defaults(), run_state.serialize_state()
        return Checkpoint(table, config.files, status, run_state.history, estimate, state, result_tables, records)

    # Under the lock

    def _remove_actor(self, slot: int) -> None:
        self._advance_clock()
        del self._registry.actors[slot]
        self._reassign_ranks()

    def _reassign_ranks(self) -> None:
        """A run that has no actors, or has ended, keeps its last actor and walker counts."""
        if self._state == "running" and self._registry:
            self._registry.assign_ranks({slot: actor.capacity for slot, actor in self._registry.actors.items()})

    def _count_walkers(self) -> int:
        """Return the number of active walkers, or the last known number if no actor is registered."""
        max_count = self._run_spec.equilibration_walker_count if self._run_state.is_equilibrating else _UNLIMITED
        return (
            self._registry.count_walkers(max_count)
            or self._restored_counts[1]
            or min(self._config.cpu_walker_count, max_count)
        )

    def _get_initial_state(self, slot: int) -> dict[str, Any] | None:
        """A new actor starts from equilibrated walkers; otherwise it would reintroduce the initialization error."""
        states = self._run_state.walker_states
        return states.get(slot) or (states[sorted(states)[slot % len(states)]] if states else None)

    def _advance_clock(self) -> None:
        now = time.monotonic()
        if self._registry:
            self._run_state.counters.sampling_seconds += now - self._last_clock_time
        self._last_clock_time = now

    def _merge_tally(self, tally: Tally) -> None:
        is_outdated = self._run_state.startup.production_step and not tally.is_production
        if tally.walker_state and not is_outdated:  # copy, or Ray would pin the entire tally in its object store
            self._run_state.walker_states[tally.sender.slot] = {
                name: np.array(rows) for name, rows in tally.walker_state.items()
            }
        if self._state != "converged":  # the stop decision must remain valid for the stored sums
            self._advance_clock()
            self._run_state.merge_samples(tally.samples)

    def _check_budget(self) -> None:
        if reason := self._config.describe_exhausted_budget(
            self._run_state.block_sums.step_count, self._run_state.counters.sampling_seconds
        ):
            self.finish_run("budget", reason)

    def _is_refit_due(self) -> bool:
        run_state, walker_count = self._run_state, self._count_walkers()
        new_steps = run_state.block_sums.step_count - self._steps_at_refit
        round_count = new_steps / (run_state.get_chunk_steps(walker_count) * walker_count)
        return new_steps > 0 and self._scheduler.is_refit_due(round_count, run_state.get_refit_delay_ratio())

    def _is_assessment_due(self) -> bool:
        return self._scheduler.is_assessment_due(
            self._run_state.block_sums.step_count >= self._run_state.counters.next_assessment_step
        )

    def _build_reply(self, actor: ActorRecord, known_version: int) -> ServerReply:
        run_state, stop = self._run_state, self._config.stop
        steps_per_sweep, walker_count = self._run_spec.dynamics.steps_per_sweep, self._count_walkers()
        actor.heartbeat_time, version = time.monotonic(), run_state.counters.bias_version
        actor.has_final_reply = actor.is_draining or self._state != "running"
        min_seconds, max_seconds = run_state.adjust_chunk_seconds(
            *self._scheduler.get_chunk_seconds(len(self._registry))
        )
        if stop.seconds:
            max_seconds = min(
                max_seconds,
                stop.seconds - run_state.counters.sampling_seconds - (actor.heartbeat_time - self._last_clock_time),
            )
        max_sweeps = _UNLIMITED
        if stop.steps:  # other actors have chunks in progress, so allocate half of the remaining steps
            steps_left = stop.steps - run_state.block_sums.step_count
            step_limit = (
                steps_left if len(self._registry) == 1 else min(max(steps_left / 2, stop.steps / 200), steps_left)
            )
            max_sweeps = min(max(math.ceil(step_limit / (walker_count * steps_per_sweep)), 1), _UNLIMITED)
        bias = run_state.get_walker_bias() if version != known_version and not actor.has_final_reply else None
        sweep_count = math.ceil(run_state.get_chunk_steps(walker_count) / steps_per_sweep)
        group_ids = self._registry.get_group_ids(actor.actor_id.slot, self._run_spec.group_count)
        reply = ServerReply(
            version, bias, group_ids, sweep_count, min_seconds, max_seconds, max_sweeps, actor.has_final_reply
        )
        reply.is_equilibrating = run_state.is_equilibrating
        reply.is_production = bool(run_state.startup.production_step)
        reply.is_filling_reservoir = reply.is_equilibrating and bool(run_state.startup.bias_freeze_step)
        return reply

    def _get_status(self) -> dict[str, Any]:
        run_state = self._run_state
        counters, walker_count = run_state.counters, self._count_walkers()
        actor_count = self._registry.capacity_counts.total() or self._restored_counts[0] or 1
        if not run_state.is_equilibrating:
            walker_count -= self._registry.count_walkers_awaiting_kernels(self._run_spec.equilibration_walker_count)
        waiting_count = max(self._registry.count_walkers(_UNLIMITED) - walker_count, 0)
        wait_reason = "the pilots to mix" if run_state.is_equilibrating else "the GPU's kernel to compile"
        if self._state == "running" and not self._registry:
            actor_count = walker_count = waiting_count = 0
        return (_get_convergence_status(self._assessment) if self._assessment else self._restored_status) | {
            "state": self._state,
            "message": self._message,
            "steps": run_state.block_sums.step_count,
            "actors": actor_count,
            "walkers": walker_count,
            "waiting_walkers": waiting_count,
            "summary": {"waiting": f"{waiting_count:,} walkers, for {wait_reason}"} if waiting_count else {},
            "sampling_seconds": counters.sampling_seconds,
            "cpu_seconds": counters.cpu_seconds,
            "round_trips": run_state.count_round_trips(),
            "bias_version": counters.bias_version,
            "tallies": counters.tally_count,
            "dropped_tallies": counters.dropped_tally_count,
        }

    # Outside the lock

    def _run_guarded(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self.finish_run("failed", str(error) if isinstance(error, RunError) else f"internal error: {error!r}")

    def _refit_bias(self) -> None:
        start_time = time.thread_time()
        with self._condition:
            bias, (recent_sums, weighted_sums) = self._run_state.bias, self._run_state.begin_refit()
            self._steps_at_refit = self._run_state.block_sums.step_count
            is_bias_frozen = self._run_state.startup.bias_freeze_step
        if sum(array.nbytes for array in recent_sums.values()) > _LARGE_REFIT_BYTES:
            trim_heap()
        bias = bias if is_bias_frozen else self._run_spec.refit_bias(bias, recent_sums, weighted_sums)
        with self._condition:
            self._run_state.end_refit(bias, weighted_sums, self._count_walkers())
            self._run_spec.check_totals(self._run_state.block_sums.sum_late_blocks())
            self._scheduler.record_refit(time.thread_time() - start_time)
            self._refitting_actor = None

    def _assess_in_background(self) -> None:
        start_time = time.thread_time()
        with self._condition:
            run_state, walker_count = self._run_state.copy(), self._count_walkers()
        assessment = run_state.assess_convergence(walker_count)
        self._scheduler.record_assessment(time.thread_time() - start_time)
        with self._condition:
            if self._state == "running":
                if (
                    run_state.get_stop_decision(assessment)
                    and assessment.step_count != self._run_state.block_sums.step_count
                ):
                    assessment = self._run_state.assess_convergence(walker_count)
                    self._registry.reset_heartbeats()
                self._apply_assessment(assessment)
            self._run_state.counters.cpu_seconds += time.thread_time() - start_time
            self._is_assessing = False

    def _apply_assessment(self, assessment: ConvergenceReport) -> None:
        self._assessment = assessment
        self._run_state.record_history(assessment)
        seconds = self._run_state.counters.sampling_seconds
        self._estimate_history = extend_estimate_history(
            self._estimate_history, assessment.estimate, assessment.step_count, seconds
        )
        self._run_state.schedule_assessment(assessment)
        if stop_decision := self._run_state.get_stop_decision(assessment):
            self.finish_run(*stop_decision)
