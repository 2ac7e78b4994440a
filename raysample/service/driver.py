"""The process that owns a run. It hosts the service, handles signals and requests, and is the store's only writer."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import Interrupted, RaysampleError, RunError, StoreError
from raysample.rates import RateEstimator
from raysample.samplers.native.sampler import compile_kernel
from raysample.service.hosts.base import ActorLostError, Host, ThreadHost, count_local_gpus
from raysample.service.hosts.ray import RayHost, is_ray_initialized
from raysample.service.supervisor import Supervisor
from raysample.storage.checkpoint import Checkpoint
from raysample.storage.lease import HEARTBEAT_SECONDS, LeaseLostError
from raysample.storage.runs import RunWriter
from raysample.versions import get_versions

Observer = Callable[[dict[str, Any]], None]
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
_POLL_SECONDS = 0.25
_STORE_TIMEOUT_SECONDS = 20.0
log = logging.getLogger(__name__)


def _get_status_settings(config: Config) -> dict[str, Any]:
    """Return the config values that are published in the status."""
    return {
        "stop": config.stop.model_dump() | {"error": config.target_error},
        "deterministic": config.run.deterministic,
        "checkpoint_seconds": config.run.checkpoint_seconds,
    }


def create_initial_status(config: Config) -> dict[str, Any]:
    status: dict[str, Any] = {"state": "running", "message": "", "error": None, "doubts": [], "coverage": 0.0}
    counter_keys = (
        "steps",
        "assessed_steps",
        "checkpoint_steps",
        "actors",
        "walkers",
        "waiting_walkers",
        "round_trips",
        "bias_version",
        "restarts",
    )
    return (
        status
        | dict.fromkeys((*counter_keys, "tallies", "dropped_tallies", "sampling_seconds", "cpu_seconds"), 0)
        | {"measures": {}}
        | _get_status_settings(config)
    )


def check_device(config: Config, local: bool, address: str | None) -> None:
    """Reject run.device = 'cuda' on a local machine without GPUs. A cluster may add GPU nodes later."""
    if config.run.device == "cuda" and (local or not (address or is_ray_initialized())):
        count_local_gpus()


class Driver:
    def __init__(self, run_spec: RunSpec, writer: RunWriter, checkpoint: Checkpoint, observer: Observer | None) -> None:
        self._run_spec, self._config, self._writer, self._observer = run_spec, run_spec.config, writer, observer
        self._checkpoint = checkpoint
        self._status: dict[str, Any] = checkpoint.status | {
            "state": "running",
            "message": "",
            "actors": 0,
            "walkers": 0,
        }
        self._status |= _get_status_settings(self._config)
        self._requests: dict[str, int] = {}
        self._next_checkpoint_time = 0.0
        self._signal: int | None = None
        self._store_error: RunError | None = None
        self._supervisor: Supervisor | None = None
        self._rate_estimator, self._checkpoint_time = RateEstimator(), time.time()

    @property
    def status(self) -> dict[str, Any]:
        return self._status

    def get_latest_results(self) -> Checkpoint:
        """Return the latest estimate without computing a new one. Thread-safe."""
        supervisor = self._supervisor
        return replace((supervisor and supervisor.get_latest_results()) or self._checkpoint, status=self._status)

    def execute_run(self, local: bool, address: str | None) -> None:
        """Run until a stop rule, a request or a signal ends the run. The final status is written to the lease."""
        with self._catch_signals():
            try:
                with self._run_heartbeat_thread():
                    if stop_decision := self._get_initial_stop_decision():
                        self._end_at_checkpoint(*stop_decision)
                    else:
                        with closing(self._start_host(local, address)) as host:
                            try:
                                self._supervise_actors(host)
                            finally:
                                self._supervisor = None  # a call after Ray's shutdown would start a new Ray
                    self._save_result()
            except BaseException as error:
                self._end_at_checkpoint("failed", str(error) or repr(error))
                raise
            finally:
                self._release_lease()
        if self._status["state"] == "failed":
            raise RunError(self._status["message"])
        if self._signal:
            raise Interrupted(self._signal, f"{self._status['message']}; `raysample resume` continues the run")

    def _end_at_checkpoint(self, state: str, message: str) -> None:
        self._status = self._checkpoint.status | {"state": state, "message": message}

    def _get_initial_stop_decision(self) -> tuple[str, str] | None:
        status, config = self._checkpoint.status, self._config
        is_same_window = status["stop"]["window"] == config.stop.window
        if status["state"] == "converged" and not config.method.uses_error_target:
            return "converged", status["message"]
        if status["state"] == "converged" and status["error"] <= config.target_error and is_same_window:
            return "converged", "the run had already converged; set a smaller stop.error to continue"
        if reason := config.describe_exhausted_budget(status["steps"], status["sampling_seconds"]):
            return "budget", f"{reason}; increase it to continue"
        return None

    def _release_lease(self) -> None:
        try:
            self._writer.lease.write_heartbeat(self._status)
        except RunError:
            if self._status["state"] != "failed":
                raise

    def _start_host(self, local: bool, address: str | None) -> Host:
        if local:
            return ThreadHost()
        if self._config.run.device == "cpu" or (
            self._run_spec.equilibration_walker_count and not self._run_spec.uses_gpu_equilibration
        ):
            threading.Thread(target=self._precompile_kernel, daemon=True).start()
        return RayHost(address, self._config.run.device == "cuda")

    def _precompile_kernel(self) -> None:
        """Fill the kernel cache while Ray starts."""
        with suppress(RaysampleError):  # the walker actors raise the same error, and report it
            compile_kernel(self._run_spec)

    @contextmanager
    def _catch_signals(self) -> Iterator[None]:
        def record_signal(signal_number: int, frame: object) -> None:
            self._signal = self._signal or signal_number

        signals = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, record_signal) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def _run_heartbeat_thread(self) -> Iterator[None]:
        stop_event = threading.Event()

        def write_heartbeats() -> None:
            last_success_time = time.monotonic()
            while not stop_event.wait(HEARTBEAT_SECONDS):
                try:
                    self._writer.lease.write_heartbeat(self._status | {"state": "running"})
                    self._requests, last_success_time = self._writer.read_requests(), time.monotonic()
                except (StoreError, LeaseLostError) as error:
                    if (
                        isinstance(error, LeaseLostError)
                        or time.monotonic() > last_success_time + _STORE_TIMEOUT_SECONDS
                    ):
                        self._store_error = error
                        return

        thread = threading.Thread(target=write_heartbeats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _get_stop_decision(self) -> tuple[str, str] | None:
        if self._store_error:
            raise self._store_error
        if self._signal:
            return "stopped", f"stopped by {signal.Signals(self._signal).name}"
        if "stop" in self._requests:
            return "stopped", "stopped on request"
        return None if self._status["state"] == "running" else (self._status["state"], self._status["message"])

    def _supervise_actors(self, host: Host) -> None:
        supervisor = self._supervisor = Supervisor(host, self._config, self._checkpoint, self._writer.lease.number)
        self._next_checkpoint_time = time.monotonic() + self._config.run.checkpoint_seconds
        while True:
            stop_decision = self._get_stop_decision()
            try:
                if stop_decision:
                    self._save_checkpoint(supervisor.finish_run(*stop_decision), supervisor)
                    self._status = self._checkpoint.status
                    return
                self._poll_actors(supervisor)
                self._save_checkpoint_if_due(supervisor)
            except ActorLostError as error:
                # A signal to every process of a job also terminates Ray.
                if (self._signal or self._status["state"] == "failed") and (stop_decision := self._get_stop_decision()):
                    log.warning("the bias server was lost, so the run ends at its last checkpoint")
                    self._end_at_checkpoint(*stop_decision)
                    return
                supervisor.restore_server(error)
                self._status = self._status | {"state": "running", "message": ""}
            if self._observer:
                self._observer(self._status)

    def _get_driver_status(self, supervisor: Supervisor) -> dict[str, Any]:
        """Return the status entries that are not available to the server."""
        return {"restarts": supervisor.restart_count} | _get_status_settings(self._config)

    def _poll_actors(self, supervisor: Supervisor) -> None:
        supervisor.target_actor_count = self._requests.get("scale", supervisor.target_actor_count)
        try:
            status = supervisor.poll_actors(min(_POLL_SECONDS, self._config.run.checkpoint_seconds))
        except RaysampleError as error:
            status = self._status | {"state": "failed", "message": str(error)}
        checkpoint_status = {
            "checkpoint_steps": self._checkpoint.status["steps"],
            "checkpoint_time": self._checkpoint_time,
        }
        rate_status = {"steps_per_second": self._rate_estimator.update_rate(time.monotonic(), status["steps"])}
        self._status = status | self._get_driver_status(supervisor) | checkpoint_status | rate_status

    def _save_checkpoint_if_due(self, supervisor: Supervisor) -> None:
        start_time, has_new_steps = time.monotonic(), self._status["steps"] > self._checkpoint.status["steps"]
        if self._status["state"] == "running" and has_new_steps and start_time > self._next_checkpoint_time:
            checkpoint: Checkpoint = supervisor.call_server("create_checkpoint")
            if checkpoint.status["state"] == "running":  # a server restored from a final state would keep sampling
                self._save_checkpoint(checkpoint, supervisor)
            duration = time.monotonic() - start_time
            self._next_checkpoint_time = start_time + max(self._config.run.checkpoint_seconds, 2 * duration)

    def _save_checkpoint(self, checkpoint: Checkpoint, supervisor: Supervisor) -> None:
        checkpoint.status |= self._get_driver_status(supervisor) | {"versions": get_versions()}
        self._writer.save_checkpoint(checkpoint)
        self._checkpoint = supervisor.checkpoint = checkpoint
        self._checkpoint_time = time.time()

    def _save_result(self) -> None:
        from raysample.analysis.results import Results

        if (self._checkpoint.estimate is not None or self._checkpoint.main_table_name) and self._status[
            "state"
        ] != "failed":
            self._writer.save_result(Results(replace(self._checkpoint, status=self._status)).get_main_result())
