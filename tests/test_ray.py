"""Runs on the private Ray that raysample starts for itself."""

import os
import signal
import socket
from contextlib import closing

import pytest
from harness import (
    NO_ERROR_STOP,
    ProcessManager,
    assert_bitwise_equal,
    assert_matches_exact_entropy,
    build_run_arguments,
    run_in_process,
    wait_until,
)

import raysample
from raysample.errors import InputError, RunError
from raysample.storage.runs import RunStore


@pytest.fixture
def processes(tmp_path):
    with closing(ProcessManager(tmp_path)) as manager:
        yield manager


def test_run_survives_actor_kills_and_checkpoints_on_sigterm(tmp_path, processes):
    run_directory, home = tmp_path / "run", tmp_path / "home"
    home.mkdir()
    driver = processes.start_raysample(
        *build_run_arguments(run_directory, NO_ERROR_STOP), "--actors", 2, environment={"HOME": str(home)}
    )
    driver.wait_for_status(run_directory, lambda status: status["actors"] == 2 and status["steps"])
    actors = driver.find_actors()
    assert len(actors) == 3
    for actor in actors:
        actor.kill()
    status_before_signal = driver.wait_for_status(
        run_directory, lambda status: status["restarts"] >= 3 and status["steps"] > 1e9
    )
    os.killpg(driver.popen.pid, signal.SIGTERM)
    driver.assert_exit_status(128 + signal.SIGTERM)
    run = raysample.open_run(run_directory)
    assert run.status()["steps"] > status_before_signal["steps"]
    assert_matches_exact_entropy(run)
    driver.assert_no_orphans()
    assert not list(home.iterdir())
    expected_fragments = (
        "starting the actors",
        " steps | ",
        "; replacing it",
        "; restoring it",
        "raysample: stopped by SIGTERM",
    )
    assert [
        line for line in driver.output.splitlines() if not any(fragment in line for fragment in expected_fragments)
    ] == []


def test_sigterm_during_ray_startup_stops_run_cleanly(tmp_path, processes):
    driver = processes.start_raysample(*build_run_arguments(tmp_path / "run", NO_ERROR_STOP))
    wait_until(lambda: driver.find_processes("gcs_server"))
    os.killpg(driver.popen.pid, signal.SIGTERM)
    driver.assert_exit_status(128 + signal.SIGTERM, "stopped by SIGTERM")
    assert RunStore(tmp_path / "run").read_status()["state"] == "stopped"
    driver.assert_no_orphans()


def test_unschedulable_actors_fail_run_with_message(tmp_path, processes):
    arguments = build_run_arguments(tmp_path / "run", "run.threads=1024", "run.placement_seconds=1")
    driver = processes.start_raysample(*arguments)
    driver.assert_exit_status(1, "1 of 1 actors cannot be placed: each needs 1024 free CPU(s)")
    driver.assert_no_orphans()


def test_ray_and_thread_hosts_are_bitwise_equal(tmp_path):
    """The Ray run is resumed once, to check that one process can start Ray twice."""
    lock_step = "run.deterministic=true", "run.actors=2", "run.threads=2", NO_ERROR_STOP
    environment = dict(os.environ)
    run_in_process(tmp_path / "threads", *lock_step, "stop.steps=4e7")
    run_in_process(tmp_path / "ray", *lock_step, "stop.steps=1e7", local=False)
    raysample.resume(tmp_path / "ray", overrides=["stop.steps=4e7"])
    assert_bitwise_equal(tmp_path / "ray", tmp_path / "threads")
    assert dict(os.environ) == environment


def test_unreachable_ray_address_is_rejected_before_any_write(tmp_path, monkeypatch):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{non_listening_socket.getsockname()[1]}")
        with pytest.raises(RunError, match="no Ray cluster answers"):
            run_in_process(tmp_path / "run", local=False)
        with pytest.raises(InputError, match="HOST:PORT"):
            run_in_process(tmp_path / "run", local=False, address="ray://127.0.0.1:10001")
        assert not (tmp_path / "run").exists()
        assert run_in_process(tmp_path / "run", "stop.steps=1e6").status()["state"] == "budget"  # --local ignores it
