"""The walker actor. It samples continuously, with at most one unanswered tally request to the server."""

import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config, Device
from raysample.samplers import create_sampler
from raysample.samplers import reservoir as reservoirs
from raysample.samplers.protocol import Sampler
from raysample.service.hosts.base import ActorHandle, ActorLostError
from raysample.service.messages import ActorCapacity, ActorId, ServerReply, Tally

_SLICE_SECONDS, _MIN_SLICE_SECONDS = 0.02, 0.002  # the interval between polls of the pending reply
_SHORT_CHUNK_SECONDS = 0.02
_REPLY_TIMEOUT_SECONDS = 0.1
_STATE_SECONDS, _STATE_BYTES_PER_SECOND = 2.0, 4e6
_RECORDED_STATES_PER_CHUNK = 8


class WalkerActor:
    def __init__(self, table: Mapping[str, Any], files: Mapping[str, str], gpu_index: int | None = None) -> None:
        """`gpu_index` is the actor's index among the GPU actors, or None for a CPU actor."""
        self._config, self._gpu_index = Config.from_dict(table, files), gpu_index
        self._sampler: Sampler | None = None
        self._sweeps_per_second = 0.0

    def get_hostname(self) -> str:
        """A remote call returns only after the actor has been scheduled on a node."""
        return socket.gethostname()

    def prepare_backend(self) -> None:
        """Compile the kernel, or load it."""
        if self._sampler is None:
            self._run_spec = RunSpec(self._config)
            self._sampler = create_sampler(self._run_spec, self._gpu_index)

    def run_sampling(self, server: ActorHandle, actor_id: ActorId) -> None:
        """Sample until the server sends a final reply, evicts this actor, or is lost."""
        with suppress(ActorLostError):
            self._run_sampling_loop(server, actor_id)

    def _run_sampling_loop(self, server: ActorHandle, actor_id: ActorId) -> None:
        self.prepare_backend()
        assert self._sampler is not None
        sampler, is_lock_step = self._sampler, self._config.run.deterministic
        device: Device = "cpu" if self._gpu_index is None else "cuda"
        is_compiling = not sampler.wait_for_backend(0.0)
        reply: ServerReply = server.call_method(
            "register_actor", actor_id, ActorCapacity(device, sampler.max_walker_count, is_compiling)
        ).result()
        if reply.is_evicted:
            return
        self._server, self._actor_id, self._reply = server, actor_id, reply
        self._production_groups: list[int] = []
        self._seed_count = 0
        while not (reply.is_equilibrating or sampler.wait_for_backend(_STATE_SECONDS)):
            if not server.call_method("record_heartbeat", actor_id).result():
                return
        if not reply.is_production or self._has_matching_state(sampler, reply):
            sampler.load_state(
                self._create_seed_key(), reply.walker_state, reply.is_exact_resume, reply.is_equilibrating
            )
            self._production_groups = reply.group_ids if reply.is_production else []
        else:
            self._resample_walkers(sampler)
        self._apply_reply(sampler, reply)
        pending_reply: Future[ServerReply] | None = None
        sequence_number, step_count, next_save_time = 0, 0, 0.0
        while not self._reply.is_evicted:
            if self._needs_resampling and not self._reply.is_final:
                self._resample_walkers(sampler)
            sampler.set_groups(self._production_groups or self._reply.group_ids)
            bias_version, start_time = self._reply.bias_version, time.monotonic()
            self._run_fixed_chunk(sampler) if is_lock_step else self._run_timed_chunk(sampler, pending_reply)
            if self._reply.is_evicted:
                return
            now, is_final, samples = time.monotonic(), self._reply.is_final, sampler.take_samples()
            sequence_number, step_count = sequence_number + 1, step_count + samples.step_count
            tally = Tally(
                actor_id,
                sequence_number,
                step_count,
                bias_version,
                samples,
                is_production=bool(self._production_groups),
            )
            if is_lock_step or is_final or now > next_save_time:
                # Production walkers are restored by resampling, so a subset of their states is sufficient.
                max_count = (
                    reservoirs.compute_capacity(self._run_spec.walker_bytes)
                    if self._production_groups and not is_lock_step
                    else None
                )
                tally.walker_state = sampler.save_state(max_count)
                state_bytes = sum(rows.nbytes for rows in tally.walker_state.values())
                next_save_time = now + max(_STATE_SECONDS, state_bytes / _STATE_BYTES_PER_SECOND)
            pending_reply = server.call_method("submit_tally", tally, self._reply.bias_version)
            if is_lock_step or is_final:
                while pending_reply.result().is_round_pending:
                    pending_reply = server.call_method("submit_tally", tally, self._reply.bias_version)
                if is_final:
                    return
            elif self._run_spec.method.is_synchronous:
                wait([pending_reply])
            elif now - start_time < _SHORT_CHUNK_SECONDS:
                # Chunks are short while the bias changes quickly; waiting for the new bias is then more efficient.
                wait([pending_reply], _REPLY_TIMEOUT_SECONDS)
            if pending_reply.done():
                self._apply_reply(sampler, pending_reply.result())
                pending_reply = None

    def _create_seed_key(self) -> tuple[int, ...]:
        """Return a key for random streams that no other walkers of the run have used."""
        if self._config.run.deterministic:
            return 0, self._actor_id.slot, self._reply.bias_version
        self._seed_count += 1
        return *self._actor_id, self._seed_count

    @staticmethod
    def _has_matching_state(sampler: Sampler, reply: ServerReply) -> bool:
        labels = reservoirs.assign_groups(reply.group_ids, sampler.max_walker_count)
        return reply.walker_state is not None and np.array_equal(reply.walker_state[reservoirs.GROUP][:, 0], labels)

    @property
    def _needs_resampling(self) -> bool:
        """Equilibration walkers continue until the production kernel has compiled."""
        assert self._sampler is not None
        return (
            self._reply.is_production
            and self._reply.group_ids != self._production_groups
            and self._sampler.wait_for_backend(0.0)
        )

    def _resample_walkers(self, sampler: Sampler) -> None:
        self._production_groups, self._sweeps_per_second = self._reply.group_ids, 0.0
        reservoir = self._server.call_method(
            "get_initial_states", self._actor_id.slot, self._production_groups
        ).result()
        sampler.load_from_reservoir(self._create_seed_key(), reservoir, self._production_groups)

    def _get_max_slice_sweeps(self, chunk_sweeps: int) -> int:
        """Equilibration walkers record their states after each slice, so they need several slices per chunk."""
        return -(-chunk_sweeps // (_RECORDED_STATES_PER_CHUNK if self._reply.is_filling_reservoir else 1))

    def _run_slice(self, sampler: Sampler, sweep_count: int) -> None:
        sampler.run_steps(sweep_count)
        if self._reply.is_filling_reservoir:
            sampler.record_walker_states(sweep_count)

    def _apply_reply(self, sampler: Sampler, reply: ServerReply) -> None:
        self._reply = reply
        if reply.bias is not None:
            sampler.set_bias(reply.bias)

    def _run_fixed_chunk(self, sampler: Sampler) -> None:
        slice_sweeps = min(sampler.slice_sweep_count, self._get_max_slice_sweeps(self._reply.sweep_count))
        heartbeat_time = time.monotonic()
        for sweeps_done in range(0, self._reply.sweep_count, slice_sweeps):
            self._run_slice(sampler, min(slice_sweeps, self._reply.sweep_count - sweeps_done))
            if time.monotonic() > heartbeat_time + _STATE_SECONDS:  # a round has no time limit
                heartbeat_time = time.monotonic()
                if not self._server.call_method("record_heartbeat", self._actor_id).result():
                    self._reply = replace(self._reply, is_evicted=True)
                    return

    def _run_timed_chunk(self, sampler: Sampler, pending_reply: Future[ServerReply] | None) -> None:
        """Sample for the chunk length in the last reply, and continue until `pending_reply` has arrived."""
        start_time, sweeps_done = time.monotonic(), 0
        while True:
            if pending_reply is not None and (pending_reply.done() or sweeps_done >= self._reply.max_sweep_count):
                self._apply_reply(sampler, pending_reply.result())
                pending_reply = None
            reply, elapsed = self._reply, time.monotonic() - start_time
            is_complete = (
                sweeps_done >= reply.sweep_count and elapsed >= reply.min_seconds
            ) or elapsed >= reply.max_seconds
            is_complete |= self._needs_resampling
            if pending_reply is None and (
                reply.is_evicted
                or reply.is_final
                or sweeps_done >= reply.max_sweep_count
                or (sweeps_done and is_complete)
            ):
                self._reply = replace(reply, max_sweep_count=reply.max_sweep_count - sweeps_done)
                return
            slice_seconds = min(_SLICE_SECONDS, max(reply.max_seconds - elapsed, _MIN_SLICE_SECONDS))
            slice_sweeps = max(int(self._sweeps_per_second * slice_seconds), 1)
            target_count = min(
                max(reply.sweep_count - sweeps_done, sweeps_done // 2, 1),
                self._get_max_slice_sweeps(max(reply.sweep_count, sweeps_done)),
            )
            sweep_count = min(slice_sweeps, target_count, reply.max_sweep_count - sweeps_done)
            slice_start = time.perf_counter()
            self._run_slice(sampler, sweep_count)
            duration = time.perf_counter() - slice_start
            # A short slice is mostly overhead, so it may raise the rate estimate but not lower it.
            self._sweeps_per_second = max(
                sweep_count / duration, self._sweeps_per_second * (duration < _SLICE_SECONDS / 4)
            )
            sweeps_done += sweep_count
