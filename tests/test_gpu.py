"""GPU sampling. Each test runs on a real GPU if one is present, and some also run on the mock device."""

import threading

import numpy as np
import pytest
from exact import assert_within_errors
from harness import NO_ERROR_STOP, ROOT, SMALL_LATTICE, assert_matches_exact_entropy, run_in_process
from kinds import KERNEL_CASES, assert_gpu_matches_cpu, create_run_spec, create_sampler
from mock_gpu import MockDevice

import raysample
from raysample.errors import InputError
from raysample.lanes.cuda import kernel as gpu
from raysample.service.server.bias_server import BiasServer
from raysample.storage.runs import RunStore

CUDA = "run.device=cuda"


def has_gpu():
    try:
        return bool(gpu.count_gpus())
    except InputError:
        return False


needs_gpu = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")


@pytest.fixture(params=["mock", pytest.param("real", marks=needs_gpu)])
def device(request, monkeypatch):
    return MockDevice().install_patches(monkeypatch) if request.param == "mock" else None


def test_emulated_warps_match_cpu(monkeypatch):
    """tests/test_cuda.py covers more kernel variants."""
    MockDevice(in_warps=True).install_patches(monkeypatch)
    assert_gpu_matches_cpu("ising32", monkeypatch, SMALL_LATTICE)


@needs_gpu
@pytest.mark.parametrize("kind", KERNEL_CASES)
def test_gpu_kernel_matches_cpu_kernel(kind, monkeypatch):
    assert_gpu_matches_cpu(kind, monkeypatch)


@needs_gpu
@pytest.mark.parametrize("case", ["mueller", "shell", "torus", "ala2", "duffing", "ising32", "potts16"])
def test_gpu_run_matches_cpu_run(case, tmp_path):
    results = []
    for device_name in ("cpu", "cuda"):
        overrides = "seed=1", f"run.device={device_name}"
        run = raysample.run(ROOT / "configs" / f"{case}.toml", tmp_path / device_name, local=True, overrides=overrides)
        assert run.status()["state"] == "converged"
        estimate = RunStore(run.location).load_checkpoint().estimate
        results.append((-estimate.log_weight[0], estimate.compute_log_error(estimate.log_weight, 10)))
    (expected, cpu_error), (actual, error) = results
    window = np.inf if estimate.kind == "entropy" else 8
    assert_within_errors(actual, np.hypot(error, cpu_error), expected, max_error=0.2, window=window)


def test_run_resumes_across_cpu_and_gpu(device, tmp_path):
    def resume_run(max_steps, *overrides):
        status = raysample.resume(run.location, local=True, overrides=[f"stop.steps={max_steps}", *overrides]).status()
        assert (status["state"], status["restarts"]) == ("budget", 0)
        return status

    def has_ended_early(status):
        """Under CPU load, the budget can end before the GPU kernel is compiled or equilibration is complete."""
        return status["actors"] < 2 or status["waiting_walkers"] or (device and not device.launched_thread_counts)

    run = run_in_process(tmp_path / "run", "seed=1", NO_ERROR_STOP, "stop.steps=3e7", actors=1)
    mixed_status = resume_run(3e8, CUDA, "run.cpu_actors=1", "run.walkers=1000")
    while has_ended_early(mixed_status) and mixed_status["steps"] < 4e9:
        mixed_status = resume_run(2 * mixed_status["steps"])
    assert (mixed_status["actors"], mixed_status["walkers"]) == (2, 1064)
    assert_matches_exact_entropy(run)
    cpu_status = resume_run(mixed_status["steps"] + 1e8, "run.device=cpu", "run.walkers=")
    assert (cpu_status["actors"], cpu_status["walkers"]) == (1, 64)
    assert_matches_exact_entropy(run)
    if device:
        assert set(device.launched_thread_counts) == {1024}


def test_walker_state_is_not_downloaded_from_gpu(monkeypatch):
    device = MockDevice().install_patches(monkeypatch)
    device.multiprocessor_count = 32
    run_spec = create_run_spec("ising32", SMALL_LATTICE, CUDA)
    sampler = create_sampler(run_spec, 0, [0])
    sampler.run_steps(1)
    assert (device.launched_thread_counts, device.downloaded_bytes) == ([32 * 1024], 0)
    sampler.take_samples()
    assert device.downloaded_bytes < sampler.walker_count * run_spec.walker_bytes / 4


@pytest.mark.parametrize(
    ("case", "resident_walker_count", "expected"),
    [
        (("ising32",), 2048, 132 * 1024),
        (("ising32",), 640, 132 * 640),
        (("ising32", "model.shape=[128,128]"), 2048, 16256),
        (("duffing_anneal",), 2048, 132 * 128),
        (("ala2_solvent",), 20, 132 * 20),
        (("ala4",), 8, 132),
    ],
)
def test_default_walker_count_depends_on_model_and_occupancy(case, resident_walker_count, expected):
    assert create_run_spec(*case, CUDA).count_gpu_walkers(132, resident_walker_count) == expected


def test_equilibration_continues_until_gpu_kernel_is_compiled(monkeypatch, tmp_path):
    """Compilation ends only after the server starts production. The actor registered too many walkers."""
    device, compile_event = MockDevice().install_patches(monkeypatch), threading.Event()
    device.resident_thread_count, compile_kernel, submit_tally = 512, device.compile_kernel, BiasServer.submit_tally
    monkeypatch.setattr(device, "compile_kernel", lambda plan: compile_event.wait(120) and compile_kernel(plan))

    def submit_until_production(server, tally, version):
        reply = submit_tally(server, tally, version)
        if reply.is_production and not tally.is_production:
            late_step_counts.append(tally.samples.step_count)
            late_statuses.append(server.get_report().status)
        if len(late_step_counts) > 2:
            compile_event.set()
        if tally.is_production:
            server.finish_run("stopped", "received a production tally")
        return reply

    late_step_counts, late_statuses = [], []
    monkeypatch.setattr(BiasServer, "submit_tally", submit_until_production)
    status = run_in_process(tmp_path / "run", "seed=1", CUDA, NO_ERROR_STOP).status()
    assert (status["walkers"], status["restarts"]) == (512, 0)
    assert (late_statuses[0]["walkers"], late_statuses[0]["waiting_walkers"]) == (64, 1024 - 64)
    assert min(late_step_counts[:3]) > 0


@needs_gpu
def test_ray_starts_one_actor_per_gpu(tmp_path):
    run = run_in_process(tmp_path / "run", CUDA, NO_ERROR_STOP, "stop.seconds=10", "run.cpu_actors=1", local=False)
    assert run.status()["actors"] == gpu.count_gpus() + 1
    assert_matches_exact_entropy(run)


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("local", [True, False])
def test_cuda_run_is_rejected_without_gpu(local, tmp_path):
    with pytest.raises(InputError, match="use --device cpu"):
        run_in_process(tmp_path / "run", CUDA, local=local)
    assert not (tmp_path / "run").exists()
