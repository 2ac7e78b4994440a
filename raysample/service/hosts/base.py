"""The interface of an actor host, and its implementation with threads."""

import ctypes
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from threadpoolctl import threadpool_limits


class ActorLostError(Exception):
    """The process behind a handle has died, or cannot be reached."""


class ActorHandle(Protocol):
    def call_method(self, method: str, *args: Any) -> Future[Any]: ...

    def kill_actor(self) -> None: ...


class Host(Protocol):
    def start_server(self, actor_class: type, concurrency: int, *args: Any) -> ActorHandle:
        """Start the server on the driver's node, without reserving a CPU."""

    def start_walker(self, actor_class: type, thread_count: int, gpu_count: int, *args: Any) -> ActorHandle: ...

    def count_cpus_by_node(self) -> list[int]: ...

    def count_gpus(self) -> int: ...

    def close(self) -> None: ...


class ActorWrapper:
    """Wraps an actor instance. An exception from its constructor is raised by every method call."""

    def __init__(self, actor_class: type, *args: Any) -> None:
        self._instance: Future[Any] = Future()
        try:
            self._instance.set_result(actor_class(*args))
        except Exception as error:
            self._instance.set_exception(error)

    def invoke_method(self, method: str, *args: Any) -> Any:
        return getattr(self._instance.result(), method)(*args)


def count_local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_local_gpus() -> int:
    """Raises an error if the machine has no GPU."""
    from raysample.lanes.cuda.kernel import count_gpus

    return count_gpus()


class _ThreadHandle:
    def __init__(self, wrapper: ActorWrapper, concurrency: int) -> None:
        self._wrapper, self.executor = wrapper, ThreadPoolExecutor(concurrency, "raysample")

    def call_method(self, method: str, *args: Any) -> Future[Any]:
        try:
            return self.executor.submit(self._wrapper.invoke_method, method, *args)
        except RuntimeError:  # `kill_actor` has shut down the executor
            future: Future[Any] = Future()
            future.set_exception(ActorLostError())
            return future

    def kill_actor(self) -> None:
        """A thread cannot be killed. A walker actor exits when the server evicts it or is lost."""
        self.executor.shutdown(wait=False)


class ThreadHost:
    def __init__(self) -> None:
        self._handles: list[_ThreadHandle] = []
        # Idle BLAS threads spin on the cores that the walkers need.
        self._blas_limits = threadpool_limits(1)

    def start_server(self, actor_class: type, concurrency: int, *args: Any) -> ActorHandle:
        self._handles.append(_ThreadHandle(ActorWrapper(actor_class, *args), concurrency))
        return self._handles[-1]

    def start_walker(self, actor_class: type, thread_count: int, gpu_count: int, *args: Any) -> ActorHandle:
        return self.start_server(actor_class, 1, *args)

    def count_cpus_by_node(self) -> list[int]:
        return [count_local_cpus()]

    def count_gpus(self) -> int:
        return count_local_gpus()

    def close(self) -> None:
        for handle in self._handles:
            handle.kill_actor()
        for handle in self._handles:
            handle.executor.shutdown()
        self._blas_limits.restore_original_limits()


def trim_heap() -> None:
    """Return freed memory to the OS. glibc's per-thread arenas would retain gigabytes in the server's thread pool."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
