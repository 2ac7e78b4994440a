"""Helpers for service tests: a small Ising run with an exact entropy, and subprocess management."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import raysample
from raysample.storage.runs import RunStore

ROOT = Path(__file__).parent.parent
ISING_CONFIG = ROOT / "configs" / "ising32.toml"
SMALL_LATTICE = "model.shape=[16,16]"
NO_ERROR_STOP = "stop.error=0"
RAYSAMPLE_COMMAND = sys.executable, "-m", "raysample"


def format_overrides(*overrides):
    return [argument for override in overrides for argument in ("--set", override)]


def build_run_arguments(location, *overrides):
    return ["run", ISING_CONFIG, "--out", location, *format_overrides(SMALL_LATTICE, *overrides)]


def run_in_process(location, *overrides, **options):
    return raysample.run(ISING_CONFIG, location, overrides=[SMALL_LATTICE, *overrides], **{"local": True} | options)


def assert_matches_exact_entropy(run):
    expected = np.loadtxt(ROOT / "tests" / "data" / "ising16.csv", delimiter=",", skiprows=1)
    actual = run.entropy().sel(E=expected[:, 0])
    true_error, error = np.std(actual.entropy.values - expected[:, 1]), np.sqrt(np.mean(actual.error.values**2))
    # The errors of neighbouring levels are correlated, so `true_error` has few degrees of freedom.
    assert true_error < 5 * error < 0.25, f"ln g has true error {true_error} and reported error {error}"


def assert_bitwise_equal(first, second):
    first_state, second_state = (RunStore(location).load_checkpoint().server_state for location in (first, second))
    for state in (first_state, second_state):
        del state["counters"]["sampling_seconds"], state["counters"]["cpu_seconds"]
    np.testing.assert_equal(first_state, second_state)


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def parse_strict_json(text):
    def reject_constant(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def wait_until(predicate, timeout_seconds=90.0):
    """Poll `predicate` and return its first truthy value. The default timeout allows for a high CPU load."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.05)
    return value


class Process:
    """A subprocess in its own process group. The environment variable TEST_MARK identifies its descendants."""

    def __init__(self, command, log_path, environment=None):
        self._log_path, self._marker = log_path, uuid.uuid4().hex
        # Without SPT_NOENV, Ray's processes write their titles over the environment that /proc shows.
        environment = os.environ | (environment or {}) | {"TEST_MARK": self._marker, "SPT_NOENV": "1"}
        with log_path.open("w") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=environment, start_new_session=True
            )

    @property
    def output(self):
        return self._log_path.read_text()

    def list_processes(self):
        """Return this process and all its live descendants, including orphans."""
        processes = psutil.process_iter(["environ"])
        return [process for process in processes if (process.info["environ"] or {}).get("TEST_MARK") == self._marker]

    def find_processes(self, substring):
        return [
            process
            for process in self.list_processes()
            if substring in " ".join(process.as_dict(["cmdline"])["cmdline"] or ())
        ]

    def find_actors(self):
        return self.find_processes("ray::ActorWrapper")

    def assert_exit_status(self, status, message=""):
        assert self.popen.wait(120) == status, self.output
        assert message in self.output, self.output
        assert "Traceback" not in self.output, self.output

    def assert_no_orphans(self):
        wait_until(lambda: not self.list_processes(), 20)

    def wait_for_status(self, location, predicate, timeout_seconds=90.0):
        """Return the status of the run at `location`, which this process drives, once it satisfies `predicate`."""

        def get_matching_status():
            assert self.popen.poll() is None, self.output
            store = RunStore(location)
            status = store.list_checkpoints() and store.read_status()
            return status and status["state"] == "running" and predicate(status) and status

        return wait_until(get_matching_status, timeout_seconds)

    def kill_processes(self):
        while processes := self.list_processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.popen.kill()
        self.popen.wait()


class ProcessManager:
    """Starts subprocesses, and kills the remaining ones on `close`."""

    def __init__(self, directory):
        self._directory, self._processes = directory, []

    def start_process(self, *command, environment=None):
        self._processes.append(Process(command, self._directory / f"{uuid.uuid4().hex}.log", environment))
        return self._processes[-1]

    def start_raysample(self, *arguments, environment=None):
        return self.start_process(*RAYSAMPLE_COMMAND, *arguments, environment=environment)

    def close(self):
        for process in reversed(self._processes):
            process.kill_processes()
            print(process.popen.args, process.output[-3000:], sep="\n")  # pytest shows it if the test failed
