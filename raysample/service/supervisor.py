"""Keeps a bias server and the target number of walker actors running, and replaces those that fail."""

import itertools
import logging
import math
import time
from collections import Counter
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any, Literal

from raysample.config.settings import Config, Device
from raysample.errors import RaysampleError, RunError
from raysample.service.hosts.base import ActorHandle, ActorLostError, Host
from raysample.service.messages import ActorId, ServerReport
from raysample.service.server.bias_server import BiasServer
from raysample.service.server.lock_step import LockStepServer
from raysample.service.walker import WalkerActor
from raysample.storage.checkpoint import Checkpoint

_EPOCHS_PER_LEASE = 10**6
SERVER_THREAD_COUNT = 8
_MAX_FAILURES_WITHOUT_PROGRESS = 5  # of the server, or per actor
_SERVER_TIMEOUT_SECONDS = 60.0
_PLACEMENT_WARNING_SECONDS = 15.0
_CAPACITY_REFRESH_SECONDS = 2.0
_STARTUP_BARRIER_SECONDS = 2.0
_SHUTDOWN_TIMEOUT_SECONDS = 5.0
log = logging.getLogger(__name__)


@dataclass
class _Slot:
    actor: ActorHandle
    stage: Literal["placing", "preparing", "sampling"]
    pending_call: Future[Any]
    gpu_index: int | None  # the index among the GPU actors
    actor_id: ActorId | None = None
    hostname: str = ""
    is_draining: bool = False
    start_time: float = 0.0  # the time of the last `run_sampling` call

    @property
    def device(self) -> Device:
        return "cpu" if self.gpu_index is None else "cuda"


class Supervisor:
    def __init__(self, host: Host, config: Config, checkpoint: Checkpoint, lease_number: int) -> None:
        self._host, self._config = host, config
        self.target_actor_count = config.run.actors  # None: as many as the cluster's resources allow
        self.checkpoint = checkpoint  # the latest checkpoint, from which a failed server is restored
        self.restart_count: int = checkpoint.status["restarts"]
        self._epochs, self._incarnations = itertools.count(lease_number * _EPOCHS_PER_LEASE), itertools.count(1)
        self._slots: dict[int, _Slot] = {}
        self._step_count, self._failure_count = checkpoint.status["steps"], 0
        self._server_failure_counts: Counter[int] = Counter()  # keyed by the step count of the restored checkpoint
        self._server_timeout = _SERVER_TIMEOUT_SECONDS
        self._last_active_time = self._all_placed_time = time.monotonic()
        self._capacity, self._next_capacity_time, self._first_ready_time = 1, 0.0, math.inf
        self._start_server()
        self._scale_actors()

    def _start_server(self) -> None:
        run, self._epoch = self._config.run, next(self._epochs)
        server_class, thread_count = (
            (LockStepServer, SERVER_THREAD_COUNT + (run.actors or 1))
            if run.deterministic
            else (BiasServer, SERVER_THREAD_COUNT)
        )
        self._server = self._host.start_server(
            server_class, thread_count, replace(self.checkpoint, config=self._config.table), self._epoch
        )
        self._server_start_time = math.inf

    def call_server(self, method: str, *args: Any) -> Any:
        """Call `method` on the server. It runs on the driver's node, so a timeout is treated as a server failure."""
        start_time, future = time.monotonic(), self._server.call_method(method, *args)
        is_done = wait([future], self._server_timeout).done
        elapsed = time.monotonic() - start_time
        self._server_timeout = max(self._server_timeout, 10 * elapsed)  # calls are slow on a large grid
        if not is_done:
            raise ActorLostError(f"no answer in {elapsed:.0f} s")
        return future.result()

    def get_latest_results(self) -> Checkpoint | None:
        """Thread-safe. Returns None if the server is lost or has no assessment yet."""
        try:
            results: Checkpoint | None = self._server.call_method("get_latest_results").result(_SERVER_TIMEOUT_SECONDS)
        except ActorLostError, TimeoutError:  # `poll_actors` detects the same failure
            return None
        return results

    def restore_server(self, cause: ActorLostError) -> None:
        step_count = self.checkpoint.status["steps"]
        self.restart_count += 1
        self._server_failure_counts[step_count] += 1
        if self._server_failure_counts[step_count] > _MAX_FAILURES_WITHOUT_PROGRESS:
            raise RunError(f"the bias server keeps dying before a checkpoint after step {step_count:,}: {cause}")
        log.warning("the bias server died (%s); restoring it from step %s", cause, f"{step_count:,}")
        self._server.kill_actor()
        self._start_server()

    def poll_actors(self, wait_seconds: float) -> dict[str, Any]:
        """Run one supervision iteration, and return the server's status."""
        startup_calls = [slot.pending_call for slot in self._slots.values() if slot.stage != "sampling"]
        if startup_calls and len(startup_calls) == len(self._slots):
            wait(startup_calls, wait_seconds, "FIRST_COMPLETED")
        report: ServerReport = self.call_server("get_report", wait_seconds / 10 if startup_calls else wait_seconds)
        now = time.monotonic()
        if report.status["steps"] > self._step_count:
            self._failure_count = 0
        self._step_count = report.status["steps"]
        if report.status["state"] == "running":
            self._server_start_time = min(self._server_start_time, now)
            for index, slot in list(self._slots.items()):
                if slot.pending_call.done():
                    self._advance_slot(index, slot)
                elif self._has_heartbeat_timed_out(slot, report, now):
                    self._replace_actor(index, f"has gone silent: no heartbeat in {report.heartbeat_timeout:.0f} s")
            self._scale_actors()
            self._check_placement()
        for row in report.status["slowest_actors"]:
            row["node"] = self._slots[row["actor"]].hostname if row["actor"] in self._slots else ""
        return report.status | {"wanted_actors": sum(self._get_target_counts().values())}

    def _has_heartbeat_timed_out(self, slot: _Slot, report: ServerReport, now: float) -> bool:
        """Also true for an actor that has not registered with this server within the heartbeat timeout."""
        lacks_heartbeat = slot.actor_id is not None and slot.actor_id.incarnation not in report.live_incarnations
        return lacks_heartbeat and now > max(slot.start_time, self._server_start_time) + report.heartbeat_timeout

    def _advance_slot(self, index: int, slot: _Slot) -> None:
        try:
            slot.pending_call.result()
        except ActorLostError as error:
            self._replace_actor(index, f"was lost ({error})")
            return
        except RaysampleError:
            raise
        except Exception as error:  # such as MemoryError; the samples of the other actors must still be saved
            raise RunError(f"actor {index} failed: {error!r}") from error
        if slot.stage == "placing":
            slot.stage = "preparing"
            slot.hostname = slot.pending_call.result()
            slot.pending_call = slot.actor.call_method("prepare_backend")
        elif slot.is_draining:
            self._remove_actor(index)
        elif not self._is_waiting_at_barrier():  # the kernel is compiled, or the previous server was lost
            slot.stage, slot.actor_id = "sampling", ActorId(self._epoch, index, next(self._incarnations))
            slot.pending_call = slot.actor.call_method("run_sampling", self._server, slot.actor_id)
            slot.start_time = time.monotonic()

    def _is_waiting_at_barrier(self) -> bool:
        """Wait briefly for all starting actors to be ready; otherwise a short run would use only the first."""
        self._first_ready_time = min(self._first_ready_time, time.monotonic())
        is_all_ready = all(slot.stage != "placing" and slot.pending_call.done() for slot in self._slots.values())
        is_any_sampling = any(slot.stage == "sampling" for slot in self._slots.values())
        return (
            not (is_all_ready or is_any_sampling)
            and time.monotonic() < self._first_ready_time + _STARTUP_BARRIER_SECONDS
        )

    def _remove_actor(self, index: int) -> None:
        slot = self._slots.pop(index)
        if slot.actor_id:
            self._server.call_method("evict_actor", slot.actor_id)
        slot.actor.kill_actor()

    def _replace_actor(self, index: int, reason: str) -> None:
        self._remove_actor(index)
        self.restart_count, self._failure_count = self.restart_count + 1, self._failure_count + 1
        if self._failure_count > _MAX_FAILURES_WITHOUT_PROGRESS * (len(self._slots) + 1):
            raise RunError(f"actors keep dying without submitting samples. Last failure: actor {index} {reason}")
        log.warning("actor %d %s; replacing it", index, reason)

    def _get_target_counts(self) -> dict[Device, int]:
        run = self._config.run
        if self.target_actor_count is None and time.monotonic() > self._next_capacity_time:
            cpu_actor_count = sum(cpu_count // run.threads for cpu_count in self._host.count_cpus_by_node())
            self._capacity = self._host.count_gpus() if run.device == "cuda" else cpu_actor_count
            self._next_capacity_time = time.monotonic() + _CAPACITY_REFRESH_SECONDS
        target_count = self.target_actor_count or max(self._capacity, 1)
        return {"cuda": target_count, "cpu": run.cpu_actors} if run.device == "cuda" else {"cpu": target_count}

    def _scale_actors(self) -> None:
        for device, count in self._get_target_counts().items():
            self._scale_device_actors(device, count)

    def _scale_device_actors(self, device: Device, target_count: int) -> None:
        config = self._config
        slots = {index: slot for index, slot in self._slots.items() if slot.device == device and not slot.is_draining}
        # Remove idle actors first: after a node is lost, they are the actors that cannot be scheduled.
        ranked_slots = sorted((slot.stage != "sampling", index) for index, slot in slots.items())
        for is_idle, index in ranked_slots[target_count:]:
            if is_idle:
                self._remove_actor(index)
            else:
                self._slots[index].is_draining = True
                self._server.call_method("drain_actor", self._slots[index].actor_id)
        free_indices = (index for index in itertools.count() if index not in self._slots)
        for index in itertools.islice(free_indices, max(target_count - len(ranked_slots), 0)):
            gpu_index = None
            if device == "cuda":
                used_gpus = {slot.gpu_index for slot in self._slots.values() if not slot.is_draining}
                gpu_index = next(candidate for candidate in itertools.count() if candidate not in used_gpus)
            resource_counts = config.run.threads, int(gpu_index is not None)
            actor = self._host.start_walker(WalkerActor, *resource_counts, config.table, config.files, gpu_index)
            self._slots[index] = _Slot(actor, "placing", actor.call_method("get_hostname"), gpu_index)

    def _check_placement(self) -> None:
        now, run = time.monotonic(), self._config.run
        unplaced_count = sum(slot.stage == "placing" for slot in self._slots.values())
        is_stalled = unplaced_count == len(self._slots) or (unplaced_count and run.deterministic)
        self._last_active_time = self._last_active_time if is_stalled else now
        self._all_placed_time = self._all_placed_time if unplaced_count else now
        lacks_gpu = any(slot.stage == "placing" and slot.gpu_index is not None for slot in self._slots.values())
        requirements = f"{'a free GPU and ' * lacks_gpu}{run.threads} free CPU(s)"
        message = (
            f"{unplaced_count} of {len(self._slots)} actors cannot be placed: each needs {requirements} on one node"
        )
        if now - self._last_active_time > run.placement_seconds:
            raise RunError(f"{message}. Timed out after run.placement_seconds = {run.placement_seconds:g}")
        if now - self._all_placed_time > _PLACEMENT_WARNING_SECONDS:
            log.warning("%s; they will start when resources are available", message)
            self._all_placed_time = math.inf

    def finish_run(self, state: str, message: str) -> Checkpoint:
        """Stop sampling, and return a checkpoint that includes the final tally of each actor."""
        self.call_server("finish_run", state, message)
        wait(
            [slot.pending_call for slot in self._slots.values() if slot.stage == "sampling"], _SHUTDOWN_TIMEOUT_SECONDS
        )
        checkpoint: Checkpoint = self.call_server("create_checkpoint")
        return checkpoint
