"""Hosts the service's classes as Ray actors, on a private Ray or a cluster."""

import logging
import os
import secrets
import socket
import sys
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from raysample.errors import InputError, RaysampleError, RunError
from raysample.service.hosts.base import ActorHandle, ActorLostError, ActorWrapper, count_local_cpus, count_local_gpus

# Ray reads these when it is imported, and its processes inherit them.
_COMMON_ENV = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise `uv run` builds a second environment for the workers
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # otherwise Ray aborts the last checkpoint 3 s after SIGTERM
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    # Also applies on Linux: disables public IP detection, and binds to loopback unless the node has an address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_PRIVATE_ENV = {
    "RAY_worker_niceness": "0",
}
# Without these limits, Ray retries for many minutes on the port of another service, such as its dashboard.
_CLUSTER_ENV = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_py_gcs_connect_timeout_s": "10"}
_THREAD_LIMITS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_THREAD_RESOURCE = "raysample_thread"
_THREADS_PER_CPU = 4  # oversubscription in a private Ray, so that a laptop can run more actors than cores
_OBJECT_STORE_BYTES = 2**30


class _RayHandle:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call_method(self, method: str, *args: Any) -> Future[Any]:
        from ray.exceptions import RayError, RayTaskError

        result_future: Future[Any] = Future()
        object_ref = self._actor.invoke_method.remote(method, *args)

        def forward_result(ray_future: Future[Any]) -> None:
            error = ray_future.exception()
            if error is None:
                result_future.set_result(ray_future.result())
            elif isinstance(error, RayTaskError):
                result_future.set_exception(
                    error.cause if isinstance(error.cause, RaysampleError | ActorLostError) else error
                )
            else:
                result_future.set_exception(
                    ActorLostError(str(error).partition("\n")[0]) if isinstance(error, RayError) else error
                )

        object_ref.future().add_done_callback(forward_result)
        return result_future

    def kill_actor(self) -> None:
        import ray

        ray.kill(self._actor)


def check_ray_address(address: str) -> None:
    """Fail fast if `address` is malformed or unreachable, since Ray would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit():
        raise InputError(
            f"the Ray address is HOST:PORT or 'auto', not {address!r}; run raysample on a node of the cluster"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise RunError(f"no Ray cluster answers at {address}: {error}") from None


def is_ray_initialized() -> bool:
    """Return whether the caller has already initialized Ray in this process."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _disable_api_server() -> Any:
    """Ray's API server is not needed, and probes three cloud metadata addresses, which no setting disables."""
    return patch("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None)


class RayHost:
    """Joins the cluster at `address`, or a Ray that this process has already started, or else starts a private one."""

    def __init__(self, address: str | None, needs_gpus: bool = False) -> None:
        self._needs_gpus = needs_gpus
        self._handles: list[_RayHandle] = []
        self._exit_stack = ExitStack()
        self._is_private = self._is_external = False
        try:
            self._connect_ray(address)
        except BaseException:
            self._exit_stack.close()
            raise

    def _connect_ray(self, address: str | None) -> None:
        environment = _COMMON_ENV | _THREAD_LIMITS | (_CLUSTER_ENV if address else _PRIVATE_ENV)
        self._exit_stack.enter_context(patch.dict(os.environ, environment))
        import ray
        from ray._private import ray_constants

        self._remote_class: Any = ray.remote(ActorWrapper)
        self._is_external = is_ray_initialized()
        if self._is_external:
            return
        # In case the caller imported Ray before the variables were set.
        self._exit_stack.enter_context(
            patch.multiple(ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False, ENABLE_RAY_CLUSTER=False)
        )
        # Ray's handler would exit on SIGTERM, without the driver's last checkpoint.
        self._exit_stack.enter_context(patch("ray._private.utils.set_sigterm_handler"))
        # Ray would print its own error message for each lost actor to standard output.
        self._exit_stack.enter_context(patch("ray._private.worker.listen_error_messages", lambda *args: None))
        options = {} if address else self._configure_private_ray()
        self._exit_stack.callback(ray.shutdown)
        try:
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2]  # some of Ray's messages quote a whole traceback
            raise RunError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {reason}") from error

    def _configure_private_ray(self) -> dict[str, Any]:
        """Returns the options for `ray.init`."""
        from ray._private import services
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        self._is_private = True
        self._exit_stack.enter_context(_disable_api_server())
        # Without a token, Ray writes one to the home directory and logs a notice. Ray caches the last token read.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        AuthenticationTokenLoader.instance().reset_cache()
        self._exit_stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        # Ray must survive a signal to this process group, for the last checkpoint. On Linux the kernel terminates
        # Ray with the driver; on other platforms Ray relies on the process group for that.
        detached_popen = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
        self._exit_stack.enter_context(patch.object(services, "ConsolePopen", detached_popen))
        resources = {_THREAD_RESOURCE: _THREADS_PER_CPU * max(count_local_cpus(), 2)}
        gpu_count = count_local_gpus() if self._needs_gpus else 0
        store_bytes = _OBJECT_STORE_BYTES * max(gpu_count, 1)
        return {
            "include_dashboard": False,
            "object_store_memory": store_bytes,
            "num_gpus": gpu_count,
            "resources": resources,
        }

    def _start_actor(self, options: dict[str, Any], *args: Any) -> ActorHandle:
        self._handles.append(_RayHandle(self._remote_class.options(**options).remote(*args)))
        return self._handles[-1]

    def start_server(self, actor_class: type, concurrency: int, *args: Any) -> ActorHandle:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        affinity = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        # A restart by Ray would lose the server's state. Retries are safe, since the server drops duplicate tallies.
        options = {
            "num_cpus": 0,
            "max_concurrency": concurrency,
            "max_task_retries": 3,
            "scheduling_strategy": affinity,
        }
        return self._start_actor(options, actor_class, *args)

    def start_walker(self, actor_class: type, thread_count: int, gpu_count: int, *args: Any) -> ActorHandle:
        requirements = (
            {"num_cpus": 0, "resources": {_THREAD_RESOURCE: thread_count}}
            if self._is_private
            else {"num_cpus": thread_count}
        )
        return self._start_actor(requirements | {"num_gpus": gpu_count}, actor_class, *args)

    def _count_resource_by_node(self, resource: str) -> list[int]:
        import ray

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [int(node["Resources"].get(resource, 0)) for node in nodes if node["Alive"]]

    def count_cpus_by_node(self) -> list[int]:
        return self._count_resource_by_node("CPU")

    def count_gpus(self) -> int:
        return sum(self._count_resource_by_node("GPU"))

    def close(self) -> None:
        if self._is_external:  # otherwise `ray.shutdown` terminates the actors
            for handle in self._handles:
                handle.kill_actor()
        self._exit_stack.close()


def start_node(host: str, *options: str) -> None:
    """Run `ray start` with `options` at the address of `host`, without any connection outside the cluster."""
    os.environ.update(_COMMON_ENV)
    from ray.scripts.scripts import start

    address = socket.gethostbyname(host)
    # Child processes inherit the variable that disables public IP detection, but `ray start` cannot join with it set.
    cluster_mode_patch = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    address_patch = patch("ray._private.services.node_ip_address_from_perspective", lambda *args: address)
    with cluster_mode_patch, address_patch, _disable_api_server():
        start.main([f"--node-ip-address={address}", *options])
