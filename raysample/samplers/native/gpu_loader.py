"""An actor's GPU kernel, which compiles in the background."""

import sys
import threading
from concurrent.futures import Future, wait
from typing import Any

from raysample.config.run_spec import RunSpec
from raysample.lanes.cuda import kernel as gpu_kernels


class GpuLoader:
    """Create and use an instance in a single thread, which owns the GPU context."""

    def __init__(self, run_spec: RunSpec, gpu_index: int) -> None:
        self._run_spec, self._device = run_spec, gpu_kernels.open_gpu(gpu_index)
        self._plan = run_spec.plan_gpu_kernel(self._device.max_shared_bytes_per_block)
        self._kernel: gpu_kernels.GpuKernel | None = None
        self._machine_code: Future[Any] = Future()
        # A daemon thread, so that a run that converges during equilibration does not wait for the compiler.
        threading.Thread(target=self._compile_kernel, daemon=True).start()

    def _compile_kernel(self) -> None:
        try:
            self._machine_code.set_result(self._device.compile_kernel(self._plan))
        except Exception as error:
            self._machine_code.set_exception(error)

    def get_kernel(self) -> gpu_kernels.GpuKernel:
        """Block until the kernel is compiled, and load it."""
        self._kernel = self._kernel or gpu_kernels.GpuKernel(self._plan, self._machine_code.result(), self._device)
        return self._kernel

    def wait_for_kernel(self, timeout_seconds: float) -> bool:
        """Return whether the kernel is loaded, after waiting at most `timeout_seconds` for the compiler."""
        return bool(self._kernel or (wait([self._machine_code], timeout_seconds).done and self.get_kernel()))

    @property
    def walker_count(self) -> int:
        """An upper bound until the kernel is loaded, and its occupancy is known."""
        resident_walker_count = self._kernel.resident_walker_count if self._kernel else sys.maxsize
        return self._run_spec.count_gpu_walkers(self._device.multiprocessor_count, resident_walker_count)
