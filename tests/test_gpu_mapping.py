"""How walkers map to a GPU's threads and memory, on the mock device."""

import numpy as np
import pytest
from harness import SMALL_LATTICE
from hypothesis import given
from hypothesis import strategies as st
from kinds import assert_gpu_matches_cpu, create_peptide_run_spec, create_run_spec, create_sampler
from mock_gpu import MockDevice

from raysample.errors import InputError
from raysample.lanes import Kind, Local, ParallelSum, PerWalker, Table, parallel, repeat, run_concurrently
from raysample.lanes.cache import load_or_build_binary
from raysample.lanes.cuda import block_mapping
from raysample.lanes.cuda.barriers import find_barriers
from raysample.lanes.cuda.kernel import GpuKernel
from raysample.lanes.cuda.plan import plan_kernel
from raysample.lanes.program import RecordingOptions
from raysample.methods.minimum import MIN_STATE_KEY
from raysample.models.terms import Rows

CUDA = "run.device=cuda"
SIZE, ROUND_COUNT = 100, 5


def run_in_block(body, inputs, threads_per_walker, precision="double"):
    plan, device = plan_kernel(body, precision, RecordingOptions(threads_per_walker), 2**16), MockDevice()
    kernel = GpuKernel(plan, device.compile_kernel(plan), device)
    arrays = {"values": kernel.pack_state("values", inputs)}
    kernel(len(inputs), arrays)
    return kernel.unpack_state(arrays["values"], len(inputs))


def record_dependent_loops():
    """Each statement reads elements that other threads wrote in the previous statement."""
    values, scattered = PerWalker("values", SIZE), Local(SIZE)
    targets = Table.from_array(np.arange(SIZE) ** 2 % SIZE, Kind.INT)
    for _ in repeat(ROUND_COUNT):
        scattered.fill_elements(1.0)
        for index in parallel(SIZE):
            scattered.add_term(targets[index], values[index])
        scattered[SIZE - 1] += scattered[0]
        squares = ParallelSum()
        for index in parallel(SIZE):
            squares.add_term(scattered[index] ** 2)
        scale = Local.from_value(squares.get_total() ** -0.5).value
        for index in parallel(SIZE):
            values[index] = scattered[SIZE - 1 - index] * scale


def compute_dependent_loops(values):
    for _ in range(ROUND_COUNT):
        scattered = 1 + np.bincount(np.arange(SIZE) ** 2 % SIZE, values, SIZE)
        scattered[-1] += scattered[0]
        values = scattered[::-1] / np.linalg.norm(scattered)
    return values


@pytest.mark.parametrize("threads_per_walker", [1, 32, 128])
def test_parallel_loops_agree_with_numpy(threads_per_walker):
    inputs = np.random.default_rng(0).normal(size=(3, SIZE))
    actual = run_in_block(record_dependent_loops, inputs, threads_per_walker)
    np.testing.assert_allclose(actual, list(map(compute_dependent_loops, inputs)), rtol=1e-12)


def test_emulation_detects_missing_barriers(monkeypatch):
    monkeypatch.setattr(block_mapping, "find_barriers", lambda plan: set())
    monkeypatch.setattr(MockDevice, "_compiled", {})
    inputs = np.random.default_rng(0).normal(size=(3, SIZE))
    actual = run_in_block(record_dependent_loops, inputs, 128)
    assert not np.allclose(actual, list(map(compute_dependent_loops, inputs)))


def test_loops_without_conflicts_have_no_barrier_between_them():
    def record_kernel():
        values = PerWalker("values", SIZE, in_place=True)
        for index in parallel(SIZE):
            values.add_term(index, Table("terms")[index])
        for index in parallel(SIZE):
            values.add_term(SIZE - 1 - index, Table("terms")[index])
        with run_concurrently():
            for index in parallel(SIZE // 2):
                values[index] *= 2.0
            for index in parallel(SIZE // 2):
                values[SIZE // 2 + index] *= 3.0

    plan = plan_kernel(record_kernel, "single", RecordingOptions(64), 2**16)
    assert [plan.instruction_list.instructions[position].op for position in find_barriers(plan)] == ["concurrent"]


def test_total_first_used_in_parallel_loop_is_rejected():
    def record_kernel():
        values, squares = PerWalker("values", SIZE), ParallelSum()
        total = squares.get_total()
        for index in parallel(SIZE):
            values[index] = total

    with pytest.raises(ValueError, match="inside a parallel loop"):
        find_barriers(plan_kernel(record_kernel, "single", RecordingOptions(64), 2**16))


@given(
    st.lists(st.tuples(*[st.integers(0, 11)] * 3), min_size=1, max_size=300, unique=True),
    st.integers(0, 2),
    st.sampled_from([32, 64, 512]),
)
def test_split_runs_visit_each_row_once(atoms, fixed_count, thread_count):
    rows = Rows(np.array(atoms), np.zeros((len(atoms), 0)), fixed_count)
    runs, order, stride = rows.split_runs(thread_count)
    visited = [
        (*fixed_atoms, *rows.atoms[order[first + offset * stride], fixed_count:])
        for first, count, *fixed_atoms in runs
        for offset in range(count)
    ]
    assert sorted(visited) == sorted(atoms)


def test_emulated_block_matches_cpu(monkeypatch):
    """tests/test_cuda.py covers more kernel variants."""
    device = MockDevice().install_patches(monkeypatch)
    assert_gpu_matches_cpu("ala2_solvent", monkeypatch)
    assert device.launched_thread_counts[0] >= 8 * 32


def test_threads_per_walker_increase_with_molecule_size():
    counts = [create_peptide_run_spec(residue_count, False).gpu_threads_per_walker for residue_count in (1, 2, 9)]
    assert counts[0] == 1 and 32 <= counts[1] < counts[2]


def test_molecule_that_exceeds_shared_memory_is_rejected():
    with pytest.raises(InputError, match=r"bytes of shared memory, and this GPU has 1,024"):
        create_run_spec("ala4", CUDA).plan_gpu_kernel(max_shared_bytes_per_block=1024)


def test_fixed_point_sums_keep_small_large_and_nan_terms():
    def record_kernel():
        values, sums = PerWalker("values", SIZE), Local(SIZE)
        sums.declare_resolution(resolution)
        sums.fill_elements(0.5)
        for index in parallel(SIZE):
            sums.add_term(index >> 2, values[index])
        values.copy_from(sums)

    resolution, rng = 2.0**-12, np.random.default_rng(0)
    inputs = (rng.normal(size=(1, SIZE)) * np.geomspace(1e-3, 1e9, SIZE)).astype(np.float32)
    inputs[0, 0] = np.nan
    expected = 0.5 + np.bincount(np.arange(SIZE) // 4, inputs[0], SIZE)
    np.testing.assert_allclose(
        run_in_block(record_kernel, inputs, 64, "single")[0], expected, rtol=1e-5, atol=2 * resolution
    )


def test_ising_walker_has_one_bit_for_each_spin(monkeypatch):
    MockDevice().install_patches(monkeypatch)
    run_spec = create_run_spec("ising32", CUDA, "run.walkers=64")
    sampler, state = create_sampler(run_spec, 0, [0]), run_spec.create_initial_state(64, np.random.default_rng(0))
    sampler.load_state([1], state)
    sampler.set_groups([0])
    (batch,), buffers = sampler._batches, sampler.kernel.buffers
    state_names = [name for name in buffers if buffers[name].role == "walkers" and name != MIN_STATE_KEY]
    assert sum(batch.arrays[name].memory.device_array.nbytes for name in state_names) <= 200 * 64
    np.testing.assert_array_equal(sampler.save_state()["state"], state["state"], strict=True)


@pytest.mark.parametrize("sweep_count", [1, 16, 37])
def test_sparse_transition_counts_include_every_sweep(sweep_count, monkeypatch):
    MockDevice().install_patches(monkeypatch)
    sampler = create_sampler(create_run_spec("ising32", SMALL_LATTICE, CUDA, "run.walkers=40"), 0, [0, 1])
    sampler.run_steps(sweep_count)
    samples = sampler.take_samples()
    assert samples.rows[:, 0].sum() == samples.accumulators["pooled"][:, 0].sum() == 40 * sweep_count


def test_tensor_tally_has_visits_and_forces_from_all_gpu_walkers(monkeypatch):
    device, walker_count = MockDevice().install_patches(monkeypatch), 6400
    sampler = create_sampler(create_run_spec("tensor-abf-langevin", CUDA, f"run.walkers={walker_count}"), 0, [0])
    sampler.run_steps(4)
    assert device.downloaded_bytes == 0
    accumulators = sampler.take_samples().accumulators
    assert len(accumulators["fresh_forces"]) == 2 * walker_count
    assert len(accumulators["fresh_visits"]) > 3 * walker_count


def test_cache_rebuilds_truncated_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSAMPLE_CACHE", str(tmp_path))
    assert load_or_build_binary("kernel", lambda: b"first\nbuild") == b"first\nbuild"
    assert load_or_build_binary("kernel", lambda: b"second") == b"first\nbuild"
    (entry,) = tmp_path.glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert load_or_build_binary("kernel", lambda: b"third") == b"third"
