"""Resuming a run from a checkpoint."""

import shutil

import pytest
import xarray as xr
from harness import NO_ERROR_STOP, assert_bitwise_equal, assert_matches_exact_entropy, read_directory, run_in_process

import raysample
from raysample.errors import InputError

ONE_ROUND = "stop.steps=1"
LOCK_STEP = "run.deterministic=true", "run.actors=2"


def resume_run(run, *overrides, **options):
    return raysample.resume(run.location, local=True, overrides=overrides, **options)


@pytest.mark.parametrize(("config", "override"), [("ising32.toml", "model.shape=[16,16]"), ("duffing.toml", "seed=2")])
def test_twenty_resumed_rounds_equal_uninterrupted_run(sample, config, override):
    resumed = sample(config, override, *LOCK_STEP, NO_ERROR_STOP, ONE_ROUND)
    for _ in range(19):
        resume_run(resumed, f"stop.steps={resumed.status()['steps'] + 1}")
    assert resumed.status()["bias_version"] == 20
    uninterrupted = sample(config, override, *LOCK_STEP, NO_ERROR_STOP, f"stop.steps={resumed.status()['steps']}")
    assert_bitwise_equal(resumed.location, uninterrupted.location)
    xr.testing.assert_identical(resumed.entropy(), uninterrupted.entropy())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cv.x.bins=32", "cv.x.bins = 32: the run was made with 64"),
        ("dynamics.temperature=20", "dynamics.temperature = 20.0: the run was made with 15.0"),
    ],
)
def test_resume_rejects_changed_immutable_settings(sample, override, message):
    run = sample("mueller.toml", ONE_ROUND)
    before = read_directory(run.location)
    with pytest.raises(InputError, match=message):
        resume_run(run, override)
    assert read_directory(run.location) == before


def test_resume_accepts_changed_actor_thread_and_walker_counts(tmp_path):
    run = run_in_process(tmp_path / "run", NO_ERROR_STOP, "stop.steps=5e7", actors=2)
    first_status = run.status()
    assert first_status["state"] == "budget"
    resume_run(run, "stop.steps=2e8", "run.walkers=24", actors=3)
    assert run.status()["steps"] >= 2e8
    assert run.status()["sampling_seconds"] > first_status["sampling_seconds"]
    resume_run(run, "stop.steps=", "stop.error=0.02", "run.threads=3", "run.walkers=100", actors=1)
    assert (run.status()["state"], run.status()["walkers"]) == ("converged", 100)
    assert_matches_exact_entropy(run)


@pytest.mark.parametrize(("rule", "state"), [("stop.error=0.05", "converged"), ("stop.steps=5e7", "budget")])
def test_resuming_finished_run_only_restores_result(tmp_path, rule, state):
    run = run_in_process(tmp_path / "run", NO_ERROR_STOP, rule, actors=1)
    checkpoints, steps = read_directory(tmp_path / "run" / "checkpoints"), run.status()["steps"]
    shutil.rmtree(tmp_path / "run" / "result.zarr")
    for _ in range(2):
        resume_run(run)
        xr.testing.assert_identical(xr.open_zarr(tmp_path / "run" / "result.zarr"), run.entropy())
    assert (run.status()["state"], run.status()["steps"]) == (state, steps)
    assert read_directory(tmp_path / "run" / "checkpoints") == checkpoints


def test_run_rejects_existing_output_directory(tmp_path):
    run_in_process(tmp_path / "run", ONE_ROUND)
    before = read_directory(tmp_path)
    with pytest.raises(InputError, match="already exists"):
        run_in_process(tmp_path / "run", ONE_ROUND)
    assert read_directory(tmp_path) == before
