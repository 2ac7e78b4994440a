"""Annealing, Hebbian adaptation and tensor ABF on Ray, killed and resumed."""

import numpy as np
import pytest
from exact import assert_free_energy
from harness import ROOT, format_overrides
from rotors import Rotors

import raysample

pytestmark = pytest.mark.system


def kill_and_resume_run(machine, run_directory, config_name, *overrides):
    config = ROOT / "configs" / f"{config_name}.toml"
    options = format_overrides("run.checkpoint_seconds=0.3", *overrides)
    driver = machine.start_raysample("run", config, "--out", run_directory, "--actors=2", *options)
    driver.wait_for_status(run_directory, lambda status: status["checkpoint_steps"] and status["sampling_seconds"] > 1)
    driver.kill_processes()
    assert not raysample.open_run(run_directory).status()["message"]
    machine.start_raysample("resume", run_directory, "--actors=1").assert_exit_status(0)
    return raysample.open_run(run_directory)


def test_annealing_resumes_from_checkpoint(machine, tmp_path):
    run = kill_and_resume_run(machine, tmp_path / "run", "duffing_anneal", "stop.seconds=5")
    assert (np.diff(run.history().temperature) < 0).all() and not run.status()["doubts"]
    assert float(run.minimum().energy) == pytest.approx(-27.725425, abs=1e-6)


def test_hebbian_adaptation_resumes_from_checkpoint(machine, tmp_path):
    run = kill_and_resume_run(machine, tmp_path / "run", "hebbian", "method.trials=6000")
    lessons = run.history().lesson.values
    assert run.status()["state"] == "converged" and lessons.tolist() == list(range(len(lessons)))


def test_tensor_abf_resumes_from_checkpoint(machine, tmp_path):
    run = kill_and_resume_run(machine, tmp_path / "run", "rotors8", "stop.error=0.07")
    assert run.status()["state"] == "converged"
    assert_free_energy(run.free_energy(["t2", "t4"]), Rotors.create_chain(8).compute_free_energy(2, 4), 0.2, window=6)
