"""An actor's walkers. The service only advances them under a bias, takes their samples, and saves and loads state."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.config.run_spec import RunSpec
from raysample.errors import RunError
from raysample.lanes import RandomStreams, seed_streams
from raysample.lanes.buffers import CompiledKernel
from raysample.methods.base import LARGE_WALKER_COUNT
from raysample.methods.minimum import MIN_ENERGY_KEY, MIN_STATE_KEY
from raysample.samplers import reservoir as reservoirs
from raysample.samplers.native.gpu_loader import GpuLoader
from raysample.samplers.reservoir import GROUP
from raysample.statistics.accumulators import merge_accumulator
from raysample.statistics.samples import Samples

_MAX_POSITION, _CHECKED_WALKER_COUNT = 1e9, 1024
_MAX_POSITION_FACTOR = 1e3  # times the largest bound or initial value, for a model far from the origin
_SPARSE_FRACTION = 0.3  # if a smaller fraction of the rows is nonzero, only those rows are sent
_SLICE_STEPS, _TERMS_PER_UNIT_COST = 2**20, 64  # a slice of a model with more terms has fewer steps
_RECORDED_STATES_PER_TALLY = 16  # per equilibration walker


def compile_kernel(run_spec: RunSpec) -> CompiledKernel[Any]:
    from raysample.lanes.cpu.kernel import CpuKernel  # numba is slow to import, and the server does not need it

    run = run_spec.config.run
    return CpuKernel(run_spec.program, run.precision, -(-run_spec.config.cpu_walker_count // run.threads))


class _ThreadBatch:
    """The walkers of one thread, with the arrays that only that thread writes."""

    def __init__(self, kernel: CompiledKernel[Any], run_spec: RunSpec, state: Arrays) -> None:
        self.walker_count = len(state[RandomStreams.BUFFER_NAME])
        self.state_names = [name for name in state if name in kernel.buffers]
        self.arrays = {name: kernel.pack_state(name, state[name]) for name in self.state_names}
        self.arrays |= {name: kernel.allocate_sums(name, rows) for name, rows in run_spec.get_sum_row_counts().items()}
        for name in {"record", MIN_ENERGY_KEY, MIN_STATE_KEY} & kernel.buffers.keys():  # not saved in checkpoints
            self.arrays[name] = kernel.allocate_state(name, self.walker_count)


class NativeSampler:
    """Runs on GPU `gpu_index`, if given. Equilibration walkers may still run on the CPU while its kernel compiles."""

    def __init__(self, run_spec: RunSpec, gpu_index: int | None = None) -> None:
        self.run_spec, self._thread_count = run_spec, run_spec.config.run.threads
        self._executor = ThreadPoolExecutor(self._thread_count) if self._thread_count > 1 else None
        self._uses_cpu_equilibration = gpu_index is None or bool(
            run_spec.equilibration_walker_count and not run_spec.uses_gpu_equilibration
        )
        self._gpu_loader = None if gpu_index is None else GpuLoader(run_spec, gpu_index)
        if self._uses_cpu_equilibration:
            self.kernel = self._cpu_kernel = compile_kernel(run_spec)
        elif self._gpu_loader:
            self.kernel = self._gpu_loader.get_kernel()
        self.walker_count = self.max_walker_count
        self._bias: Arrays = {}
        extents = np.abs(
            [
                (coordinate.low, coordinate.high, coordinate.initial_value)
                for coordinate in getattr(run_spec.model, "coordinates", ())
            ]
        )
        self._max_position = max(
            _MAX_POSITION, _MAX_POSITION_FACTOR * np.max(extents, initial=0, where=np.isfinite(extents))
        )

    @property
    def max_walker_count(self) -> int:
        return self._gpu_loader.walker_count if self._gpu_loader else self.run_spec.config.cpu_walker_count

    @property
    def slice_sweep_count(self) -> int:
        step_cost = max(self.run_spec.program.max_term_count // _TERMS_PER_UNIT_COST, 1)
        return max(_SLICE_STEPS // (step_cost * self.run_spec.dynamics.steps_per_sweep * self.walker_count), 1)

    def wait_for_backend(self, timeout_seconds: float) -> bool:
        return self._gpu_loader is None or self._gpu_loader.wait_for_kernel(timeout_seconds)

    def load_state(
        self,
        seed_key: Sequence[int],
        saved_state: Arrays | None,
        keep_streams: bool = False,
        is_equilibrating: bool = False,
    ) -> None:
        gpu_loader = None if is_equilibrating and self._uses_cpu_equilibration else self._gpu_loader
        self.kernel = gpu_loader.get_kernel() if gpu_loader else self._cpu_kernel
        self._method = self.run_spec.gpu_method if gpu_loader else self.run_spec.method
        self.walker_count = (
            min(self.run_spec.equilibration_walker_count, self.max_walker_count)
            if is_equilibrating
            else self.max_walker_count
        )
        seed_key = [self.run_spec.config.seed, *seed_key]
        state = saved_state or self.run_spec.create_initial_state(
            self.walker_count, np.random.default_rng([*seed_key, 1])
        )
        state = {name: rows for name, rows in state.items() if name != GROUP}
        if not (keep_streams and len(state.get(RandomStreams.BUFFER_NAME, ())) == self.walker_count):
            if reservoirs.count_rows(state) != self.walker_count:
                state = reservoirs.select_rows(state, np.arange(self.walker_count) % reservoirs.count_rows(state))
            state[RandomStreams.BUFFER_NAME] = seed_streams(self.walker_count, seed_key)
        partitions = np.array_split(np.arange(self.walker_count), 1 if gpu_loader else self._thread_count)
        self._batches = [
            _ThreadBatch(self.kernel, self.run_spec, reservoirs.select_rows(state, slice(indices[0], indices[-1] + 1)))
            for indices in partitions
        ]
        self._group_ids: list[int] = []
        self._set_min_energy(np.inf)
        self._reset_samples()

    def load_from_reservoir(self, seed_key: Sequence[int], reservoir: Arrays, group_ids: list[int]) -> None:
        rng = np.random.default_rng([self.run_spec.config.seed, *seed_key, 2])
        self.load_state(seed_key, reservoirs.resample_walkers(reservoir, group_ids, self.max_walker_count, rng))
        if self._bias:
            self.set_bias(self._bias)

    def save_state(self, max_count: int | None = None) -> Arrays:
        names = [*self._batches[0].state_names, *[GROUP] * bool(self._group_ids)]
        state = {name: self._unpack_state(name, max_count) for name in names}
        return state | {GROUP: np.array(self._group_ids, np.int32)[state[GROUP]]} if self._group_ids else state

    def _unpack_state(self, name: str, max_count: int | None = None) -> Array:
        arrays, remaining_count = [], max_count or self.walker_count
        for batch in self._batches:
            if remaining_count > 0:
                arrays.append(self.kernel.unpack_state(batch.arrays[name], min(batch.walker_count, remaining_count)))
            remaining_count -= batch.walker_count
        return np.concatenate(arrays)

    def _set_min_energy(self, energy: float) -> None:
        self._min_energy = energy
        for batch in self._batches:
            batch.arrays[MIN_ENERGY_KEY] = self.kernel.pack_state(
                MIN_ENERGY_KEY, np.full((batch.walker_count, 1), energy)
            )

    def _take_min_energy_state(self) -> Array | None:
        energies = self._unpack_state(MIN_ENERGY_KEY)[:, 0]
        index = int(energies.argmin())
        if not energies[index] < self._min_energy:
            return None
        self._set_min_energy(energies[index])
        for batch in self._batches:
            if index < batch.walker_count:
                break
            index -= batch.walker_count
        return np.append(
            np.float64(self._min_energy), self.kernel.unpack_state(batch.arrays[MIN_STATE_KEY], index + 1, index)
        )

    def _reset_samples(self) -> None:
        self._accumulators: Arrays = {}
        self._records: list[Array] = []
        self._recorded_states: list[Arrays] = []
        self._sweep_count = self._reduced_sweep_count = 0
        self._cpu_seconds = 0.0

    def set_groups(self, group_ids: list[int]) -> None:
        if group_ids == self._group_ids:
            return
        self._group_ids, offset = list(group_ids), 0
        for batch in self._batches:
            lanes = np.arange(self.kernel.count_blocks(batch.walker_count) * self.kernel.lane_count)
            group_indices = np.where(lanes < batch.walker_count, (offset + lanes) % len(group_ids), -1)
            batch.arrays[GROUP] = self.kernel.pack_state(GROUP, group_indices[:, None])
            batch.arrays["grouped"] = self.kernel.allocate_sums(
                "grouped", 1 + len(group_ids) * self.run_spec.method.row_count
            )
            offset += batch.walker_count

    def set_bias(self, bias: Arrays) -> None:
        start_time = time.thread_time()
        self._reduce_sums()
        self._bias = bias
        tables = self.run_spec.build_tables(bias)
        self._tables = {
            name: self.kernel.upload_table(name, tables[name]) for name in tables if name in self.kernel.buffers
        }
        self._cpu_seconds += time.thread_time() - start_time

    def run_steps(self, sweep_count: int) -> None:
        shared_tables = self._tables | {"sweeps": self.kernel.upload_table("sweeps", np.array([sweep_count]))}

        def run_batch(batch: _ThreadBatch) -> float:
            start_time = time.thread_time()
            self.kernel(batch.walker_count, shared_tables | batch.arrays)
            return time.thread_time() - start_time

        self._cpu_seconds += sum(
            (self._executor.map if self._executor and len(self._batches) > 1 else map)(run_batch, self._batches)
        )
        self._sweep_count += sweep_count
        if not self._records_last_launch_only:
            self._copy_records()

    @property
    def _records_last_launch_only(self) -> bool:
        """Whether one kernel launch yields enough records for a tally, which then uses only the last launch."""
        return self.walker_count >= min(self._method.records_per_tally, LARGE_WALKER_COUNT)

    def _copy_records(self) -> None:
        if "record" in self.kernel.buffers:
            max_count = self._method.records_per_tally
            positions = self._unpack_state("position", max_count)[
                :, : len(getattr(self.run_spec.model, "coordinates", ()))
            ]
            self._records.append(np.hstack([self._unpack_state("record", max_count), positions]))

    def record_walker_states(self, sweep_count: int) -> None:
        state, step_count = self.save_state(), sweep_count * self.run_spec.dynamics.steps_per_sweep
        # The random stream's state serves as a uniform random number, and is identical in a resumed run.
        uniform = (state[RandomStreams.BUFFER_NAME][:, 0].view(np.uint32) + 0.5) / 2**32
        weights = {
            reservoirs.WEIGHT: np.full(self.walker_count, float(step_count)),
            reservoirs.PRIORITY: step_count / uniform,
        }
        self._recorded_states.append(state | weights)
        max_count = min(
            _RECORDED_STATES_PER_TALLY * self.walker_count, reservoirs.compute_capacity(self.run_spec.walker_bytes)
        )
        if sum(map(reservoirs.count_rows, self._recorded_states)) > 2 * max_count:
            self._recorded_states = [
                reservoirs.subsample_rows(reservoirs.concatenate_rows(self._recorded_states), max_count)
            ]

    def _merge_thread_sums(self, name: str) -> Array:
        """Return the sum of buffer `name` over all threads. The caller must clear the first thread's buffer."""
        total = self.kernel.read_sums(self._batches[0].arrays[name])
        for batch in self._batches[1:]:
            total += self.kernel.read_sums(batch.arrays[name])
            self.kernel.clear_sums(batch.arrays[name])
        return total

    def _reduce_sums(self) -> None:
        if self._sweep_count > self._reduced_sweep_count:
            sums = {name: self._merge_thread_sums(name) for name in self.run_spec.get_sum_row_counts()}
            merge_accumulator(self._accumulators, self.run_spec.reduce_sums(sums, self._bias))
            for name in sums:
                self.kernel.clear_sums(self._batches[0].arrays[name])
            self._reduced_sweep_count = self._sweep_count

    def take_samples(self) -> Samples:
        start_time = time.thread_time()
        self._reduce_sums()
        grouped = self._merge_thread_sums("grouped")[1:]
        nonzero_rows = np.flatnonzero(grouped[:, 0])
        row_indices = nonzero_rows if len(nonzero_rows) < _SPARSE_FRACTION * len(grouped) else None
        rows = grouped.copy() if row_indices is None else grouped[row_indices]
        self.kernel.clear_sums(self._batches[0].arrays["grouped"], None if row_indices is None else 1 + row_indices)
        self._check_divergence(rows)
        if self._sweep_count and self._records_last_launch_only:
            self._copy_records()
        if self._records:
            stride = -(-len(self._records) * len(self._records[0]) // self._method.records_per_tally)
            self._accumulators |= self._method.reduce_records(np.concatenate(self._records[::-stride]))
        step_count = self._sweep_count * self.run_spec.dynamics.steps_per_sweep * self.walker_count
        min_state, cpu_seconds = self._take_min_energy_state(), self._cpu_seconds + time.thread_time() - start_time
        samples = Samples(
            step_count,
            self._group_ids,
            row_indices,
            rows,
            self._accumulators,
            cpu_seconds,
            min_state,
            self.walker_count,
        )
        samples.reservoir = reservoirs.concatenate_rows(self._recorded_states)
        self._reset_samples()
        return samples

    def _check_divergence(self, rows: Array) -> None:
        positions = (
            self._unpack_state("position", _CHECKED_WALKER_COUNT) if "position" in self.kernel.buffers else np.zeros(1)
        )
        if not abs(positions).max() < self._max_position:
            raise RunError(
                f"a walker ran away: a coordinate is NaN or exceeds {self._max_position:g} in magnitude, so "
                "the energy is unbounded below, or does not confine a coordinate. Set min and max for that coordinate"
            )
        if not np.isfinite(rows.sum()):
            column = self.run_spec.method.columns[np.isfinite(rows.sum(0)).argmin()]
            raise RunError(
                f"the {column} is not finite: the energy, its force or an observable is NaN, overflows or is "
                "unbounded at a sampled state"
            )
