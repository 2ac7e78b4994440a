"""Fault injection into the calls of in-process runs; stopping, scaling and signalling of subprocess runs."""

import os
import signal
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import xarray as xr
from harness import (
    NO_ERROR_STOP,
    ProcessManager,
    assert_bitwise_equal,
    assert_matches_exact_entropy,
    build_run_arguments,
    parse_strict_json,
    run_in_process,
    wait_until,
)
from surfaces import create_rotor_config

import raysample
from raysample.errors import RunError, StoreError
from raysample.service import supervisor
from raysample.service.hosts.base import ActorLostError, ActorWrapper
from raysample.service.server import scheduler
from raysample.service.server.run_state import RunState
from raysample.storage.runs import RunStore, RunWriter

DETERMINISTIC_OVERRIDES = "run.deterministic=true", "run.actors=2", "stop.error=0.03"


class WalkerCrash(Exception):
    """Raised in a call to the server to simulate a crash of the calling walker actor."""


class ServerCrash(Exception):
    """Raised in a call to the server to simulate a crash of the server."""


@pytest.fixture
def intercept(monkeypatch):
    """Pass every actor method call through `fault(call, method, *args)`."""
    invoke, crashed_actors = ActorWrapper.invoke_method, set()

    def install_interceptor(fault):
        def invoke_intercepted(actor, method, *args):
            try:
                if actor in crashed_actors:
                    raise ServerCrash
                return fault(lambda: invoke(actor, method, *args), method, *args)
            except ServerCrash:
                crashed_actors.add(actor)
                raise ActorLostError("killed") from None
            except WalkerCrash:
                if method == "run_sampling":
                    raise ActorLostError("killed") from None
                raise

        monkeypatch.setattr(ActorWrapper, "invoke_method", invoke_intercepted)

    return install_interceptor


def inject_once(predicate, fault, after_call=False):
    """Call `fault` at the first call that satisfies `predicate`: before it executes, or after if `after_call`."""
    trigger_lock = threading.Lock()

    def intercept_call(call, method, *args):
        if predicate(method, *args) and trigger_lock.acquire(blocking=False):
            if after_call:
                call()
            fault()
        return call()

    return intercept_call


def create_raiser(error_type, *args):
    def raise_error(*ignored):
        raise error_type(*args)

    return raise_error


def match_tally(sequence_number):
    return lambda method, *args: (
        method == "submit_tally" and args[0].sender.slot == 1 and args[0].sequence_number == sequence_number
    )


def match_method(name):
    return lambda method, *args: method == name


def list_service_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("raysample")]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("baseline") / "run", *DETERMINISTIC_OVERRIDES).location


@pytest.mark.parametrize(
    ("predicate", "crash", "after_call", "checkpoint_seconds"),
    [
        pytest.param(match_tally(9), WalkerCrash, False, 30, id="walker before tally"),
        pytest.param(match_tally(9), WalkerCrash, True, 30, id="walker after tally"),
        pytest.param(match_tally(15), ServerCrash, True, 0.02, id="server"),
        pytest.param(match_method("create_checkpoint"), ServerCrash, False, 0.02, id="server in a checkpoint"),
        pytest.param(match_method("finish_run"), ServerCrash, False, 0.02, id="server at the end"),
    ],
)
def test_deterministic_run_is_bitwise_equal_after_crash(
    tmp_path, intercept, baseline, predicate, crash, after_call, checkpoint_seconds
):
    intercept(inject_once(predicate, create_raiser(crash), after_call))
    status = run_in_process(
        tmp_path / "run", *DETERMINISTIC_OVERRIDES, f"run.checkpoint_seconds={checkpoint_seconds}"
    ).status()
    assert (status["state"], status["restarts"]) == ("converged", 1)
    assert_bitwise_equal(tmp_path / "run", baseline)


@pytest.mark.parametrize("crash", [WalkerCrash, ServerCrash])
def test_tensor_fit_is_bitwise_equal_after_crash(sample, intercept, crash):
    overrides = "run.actors=2", "stop.steps=1e7", "run.checkpoint_seconds=0.05"
    baseline = sample(create_rotor_config(), *overrides)
    intercept(inject_once(match_tally(20), create_raiser(crash), after_call=True))
    run = sample(create_rotor_config(), *overrides)
    assert run.status()["restarts"] == 1 and run.history()["rank"][-1] >= 2
    assert_bitwise_equal(run.location, baseline.location)


def test_walker_crash_loses_only_unsent_chunk_and_duplicates_are_dropped(tmp_path, intercept):
    sent_step_counts, crash_once = [], inject_once(match_tally(5), create_raiser(WalkerCrash))

    def deliver_twice(call, method, *args):
        if method != "submit_tally":
            return call()
        reply = crash_once(call, method, *args)
        sent_step_counts.append(args[0].samples.step_count)
        if not reply.is_final:
            duplicate_reply = call()
            reply = replace(duplicate_reply, bias=duplicate_reply.bias or reply.bias)
        return reply

    intercept(deliver_twice)
    run = run_in_process(tmp_path / "run", NO_ERROR_STOP, "stop.steps=2e9", actors=2)
    assert (run.status()["steps"], run.status()["restarts"]) == (sum(sent_step_counts), 1)
    assert run.status()["dropped_tallies"] > len(sent_step_counts) / 2
    assert_matches_exact_entropy(run)


@pytest.mark.parametrize(
    "predicate", [match_method("register_actor"), match_tally(5)], ids=["before registration", "during sampling"]
)
def test_supervisor_replaces_actor_after_heartbeat_timeout(
    tmp_path, intercept, monkeypatch, caplog, baseline, predicate
):
    monkeypatch.setattr(scheduler, "_HEARTBEAT_TIMEOUT_SECONDS", 1.5)
    intercept(inject_once(predicate, lambda: wait_until(lambda: "has gone silent" in caplog.text)))
    assert run_in_process(tmp_path / "run", *DETERMINISTIC_OVERRIDES).status()["restarts"] >= 1
    assert_bitwise_equal(tmp_path / "run", baseline)


def test_supervisor_replaces_unresponsive_server(tmp_path, intercept, monkeypatch, caplog, baseline):
    def block_server():
        wait_until(lambda: "no answer in" in caplog.text)
        raise ServerCrash

    monkeypatch.setattr(supervisor, "_SERVER_TIMEOUT_SECONDS", 1.0)
    intercept(inject_once(match_method("get_report"), block_server))
    assert run_in_process(tmp_path / "run", *DETERMINISTIC_OVERRIDES).status()["restarts"] == 1
    assert_bitwise_equal(tmp_path / "run", baseline)


def test_bias_ten_versions_stale_gives_correct_entropy(tmp_path, intercept, monkeypatch):
    biases, stale_versions, end_refit = [], [], RunState.end_refit
    monkeypatch.setattr(RunState, "end_refit", lambda self, *args: biases.append(self.bias) or end_refit(self, *args))

    def return_stale_bias(call, method, *args):
        reply = call()
        if method == "submit_tally" and args[0].sender.slot == 1 and reply.bias is not None:
            stale_versions.append(reply.bias_version)
            return replace(reply, bias=biases[max(reply.bias_version - 10, 0)])
        return reply

    intercept(return_stale_bias)
    run = run_in_process(tmp_path / "run", *DETERMINISTIC_OVERRIDES)
    assert len(stale_versions) > 20
    assert run.status()["state"] == "converged"
    assert_matches_exact_entropy(run)


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("register_actor", create_raiser(WalkerCrash), "actors keep dying"),
        ("submit_tally", create_raiser(ServerCrash), "server keeps dying"),
        ("prepare_backend", create_raiser(MemoryError), "failed: MemoryError"),
    ],
)
def test_persistent_fault_fails_run(tmp_path, intercept, method, fault, message):
    intercept(lambda call, called_method, *args: fault() if called_method == method else call())
    with pytest.raises(RunError, match=message):
        run_in_process(tmp_path / "run", actors=1)
    assert RunStore(tmp_path / "run").read_status()["state"] == "failed"
    assert not list_service_threads()


def test_persistent_store_error_fails_run(tmp_path, monkeypatch):
    monkeypatch.setattr(RunWriter, "save_checkpoint", create_raiser(StoreError, "the disk is full"))
    with pytest.raises(StoreError, match="the disk is full"):
        run_in_process(tmp_path / "run", NO_ERROR_STOP, "run.checkpoint_seconds=0.1", actors=2)
    status = RunStore(tmp_path / "run").read_status()
    assert (status["state"], status["steps"]) == ("failed", 0)
    assert not list_service_threads()


def test_signal_stops_run_at_checkpoint_after_server_crash(tmp_path, intercept):
    def signal_after_checkpoint(status):
        if status["checkpoint_steps"]:
            signal.raise_signal(signal.SIGTERM)

    intercept(inject_once(match_method("finish_run"), create_raiser(ServerCrash)))
    with pytest.raises(raysample.Interrupted):
        run_in_process(
            tmp_path / "run", NO_ERROR_STOP, "run.checkpoint_seconds=0.3", actors=1, observer=signal_after_checkpoint
        )
    run = raysample.open_run(tmp_path / "run")
    assert run.status()["state"] == run.history().attrs["state"] == "stopped"
    assert run.status()["steps"] == run.history().attrs["steps"] > 0


@pytest.fixture
def processes(tmp_path):
    with closing(ProcessManager(tmp_path)) as manager:
        yield manager


def start_sampling(processes, location, *overrides):
    driver = processes.start_raysample(
        *build_run_arguments(location, NO_ERROR_STOP, *overrides), "--local", "--actors", 1
    )
    return driver, driver.wait_for_status(location, lambda status: status["steps"])


def test_status_scale_and_stop_work_from_another_process(tmp_path, processes):
    location = tmp_path / "run"
    driver, _ = start_sampling(processes, location)
    status_process = processes.start_raysample("status", location, "--json")
    status_process.assert_exit_status(0)
    assert parse_strict_json(status_process.output)["state"] == "running"
    for actor_count in 3, 1:
        processes.start_raysample("scale", location, actor_count).assert_exit_status(0)
        observed_status = driver.wait_for_status(
            location, lambda status, actor_count=actor_count: status["actors"] == actor_count
        )
    processes.start_raysample("resume", location, "--local").assert_exit_status(
        2, "is being written by another process"
    )
    processes.start_raysample("stop", location).assert_exit_status(0, "stopped on request")
    driver.assert_exit_status(0)
    run = raysample.open_run(location)
    assert run.status()["steps"] > observed_status["steps"]
    assert run.status()["restarts"] == run.status()["dropped_tallies"] == 0
    assert_matches_exact_entropy(run)
    processes.start_raysample("scale", location, 2).assert_exit_status(2, "is not running")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signal_saves_checkpoint_and_exits(tmp_path, processes, signal_number):
    driver, observed_status = start_sampling(processes, tmp_path / "run")
    driver.popen.send_signal(signal_number)
    driver.assert_exit_status(128 + signal_number, f"stopped by {signal_number.name}")
    assert xr.open_zarr(tmp_path / "run" / "result.zarr").attrs["steps"] > observed_status["steps"]


def test_killed_run_is_lost_until_resumed(tmp_path, processes):
    driver, _ = start_sampling(processes, tmp_path / "run")
    driver.kill_processes()
    status_process = processes.start_raysample("status", tmp_path / "run", "--json")
    status_process.assert_exit_status(0)
    assert parse_strict_json(status_process.output).items() >= {"state": "lost", "steps": 0, "error": None}.items()
    assert raysample.resume(tmp_path / "run", local=True, overrides=["stop.steps=1e6"]).status()["state"] == "budget"


def test_suspended_driver_exits_after_losing_lease(tmp_path, processes):
    location = tmp_path / "run"
    driver, _ = start_sampling(processes, location, "run.checkpoint_seconds=0.5")
    os.kill(driver.popen.pid, signal.SIGSTOP)
    start_time, observer_times = time.monotonic(), []
    run = raysample.resume(
        location,
        local=True,
        overrides=[f"stop.steps={RunStore(location).load_checkpoint().status['steps'] + 10**8}"],
        observer=lambda _: observer_times.append(time.monotonic()),
    )
    assert observer_times[0] - start_time < 15
    status = run.status()
    os.kill(driver.popen.pid, signal.SIGCONT)
    driver.assert_exit_status(1)
    assert run.status() == status
    assert run.history().attrs["steps"] == status["steps"]
