"""Recovery after all processes of a run are killed, or its disk is full."""

import random
import time

import pytest
from harness import NO_ERROR_STOP, assert_matches_exact_entropy, build_run_arguments, format_overrides

import raysample
from raysample.storage.runs import RunStore

pytestmark = pytest.mark.system


def test_run_resumes_after_sigkill_at_twenty_random_times(machine, tmp_path, caplog):
    run_directory, rng, saved_steps = tmp_path / "run", random.Random(1), 0
    # With checkpoints this frequent, a write is in progress for about half of the sampling time.
    arguments = build_run_arguments(run_directory, NO_ERROR_STOP, "run.checkpoint_seconds=0.01", "run.actors=2")
    for kill_index in range(20):
        driver = machine.start_raysample(*arguments, *["--local"] * (kill_index % 5 != 4))
        if kill_index % 4 != 3:  # otherwise the kill occurs during imports, lease acquisition or actor startup
            driver.wait_for_status(
                run_directory, lambda status, saved_steps=saved_steps: status["checkpoint_steps"] > saved_steps
            )
        time.sleep(rng.uniform(0, 2))
        assert driver.popen.poll() is None, driver.output
        driver.kill_processes()
        saved_steps, previous_steps = RunStore(run_directory).load_checkpoint().status["steps"], saved_steps
        assert saved_steps >= previous_steps
        arguments = ["resume", run_directory]
    machine.start_raysample(
        "resume", run_directory, "--local", *format_overrides("stop.error=0.01")
    ).assert_exit_status(0, "converged")
    assert "damaged" not in caplog.text
    assert not list(run_directory.glob("checkpoints/.*"))
    assert_matches_exact_entropy(raysample.open_run(run_directory))


def test_full_disk_leaves_last_checkpoint_intact(machine, tmp_path):
    machine.run_shell("mkdir /run/disk; mount -t tmpfs -o size=8m none /run/disk")
    machine.start_raysample(
        *build_run_arguments("/run/disk/run", NO_ERROR_STOP, "stop.steps=1e8"), "--local"
    ).assert_exit_status(0)
    checksums = machine.run_shell("cd /run/disk/run/checkpoints; sha256sum *")
    # Leave 32 KiB free, which is enough for the lease but not for a checkpoint.
    machine.run_shell("cd /run/disk; fallocate -l $(($(df -B1 --output=avail . | tail -n 1) - 32768)) filler")
    options = format_overrides("stop.steps=", "run.checkpoint_seconds=0.5")
    driver = machine.start_raysample("resume", "/run/disk/run", *options)
    driver.assert_exit_status(1, "raysample: cannot write to /run/disk/run: No space left on device")
    machine.start_raysample("status", "/run/disk/run").assert_exit_status(0, "failed: cannot write")
    assert machine.run_shell("cd /run/disk/run/checkpoints; sha256sum $(ls -A)") == checksums
    driver.assert_no_orphans()
    machine.run_shell("rm /run/disk/filler")
    machine.start_raysample(
        "resume", "/run/disk/run", *format_overrides("stop.steps=", "stop.error=0.02"), "--local"
    ).assert_exit_status(0)
    machine.run_shell(f"cp -r /run/disk/run {tmp_path}")
    assert_matches_exact_entropy(raysample.open_run(tmp_path / "run"))
