"""All calls to the CUDA driver. This module needs the `cuda` extra and a GPU."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numba_cuda  # noqa: F401  Without it, `numba.cuda` is numba's own older target.
from cuda.bindings.driver import CUfunction_attribute
from numba import cuda
from numba.cuda.cudadrv.driver import device_memset, device_pointer, driver

from raysample.arrays import Array
from raysample.errors import InputError, RunError
from raysample.lanes.cuda.build import KERNEL_NAME, load_or_compile_kernel
from raysample.lanes.cuda.plan import KernelPlan


def count_gpus() -> int:
    gpu_count = len(cuda.gpus) if cuda.is_available() else 0
    if not gpu_count:
        reason = " ".join(str(cuda.cuda_error() or "CUDA finds no device, or cannot load NVVM.").split())
        raise InputError(f"run.device: no NVIDIA GPU can be used on this machine, so use --device cpu. {reason}")
    return gpu_count


@contextmanager
def _translate_cuda_errors(operation: str) -> Iterator[None]:
    """Convert any exception to `RunError`, because CUDA's errors come from three libraries and share no base class."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        remedy = (
            "lower run.walkers" if "OUT_OF_MEMORY" in reason else "`raysample resume RUN --device cpu` resumes the run"
        )
        raise RunError(f"the GPU failed to {operation} ({reason}); {remedy}") from error


class _CudaFunction:
    def __init__(self, plan: KernelPlan, machine_code: bytes) -> None:
        self._threads_per_block, self._shared_bytes = plan.threads_per_block, plan.shared_bytes_per_block
        self._function = driver.cuModuleGetFunction(driver.cuModuleLoadData(machine_code), KERNEL_NAME.encode())
        shared_limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.cuFuncSetAttribute(self._function, shared_limit, self._shared_bytes)
        self.resident_block_count = int(
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                self._function, self._threads_per_block, self._shared_bytes
            )
        )

    def launch_kernel(self, block_count: int, arguments: Sequence[int]) -> None:
        grid, block = (block_count, 1, 1), (self._threads_per_block, 1, 1)
        parameters = tuple(arguments), (ctypes.c_int64,) * len(arguments)
        with _translate_cuda_errors("run the kernel"):
            driver.cuLaunchKernel(self._function, *grid, *block, self._shared_bytes, 0, parameters, 0)
            cuda.synchronize()


class CudaDevice:
    def __init__(self, gpu_index: int) -> None:
        with _translate_cuda_errors("start"):
            device = cuda.select_device(gpu_index)
            self.multiprocessor_count = int(device.MULTIPROCESSOR_COUNT)
            self.max_shared_bytes_per_block = int(device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            major, minor = device.compute_capability
            self._capability = major, minor

    def compile_kernel(self, plan: KernelPlan) -> bytes:
        return load_or_compile_kernel(plan, self._capability)

    def load_kernel(self, plan: KernelPlan, machine_code: bytes) -> _CudaFunction:
        with _translate_cuda_errors("load the kernel, for which its driver must support CUDA 13"):
            return _CudaFunction(plan, machine_code)

    def upload_array(self, array: Array) -> Any:
        with _translate_cuda_errors("allocate memory"):
            return cuda.to_device(array)

    def download_array(self, memory: Any, start: int, stop: int) -> Array:
        with _translate_cuda_errors("copy to the host"):
            array: Array = memory[start:stop].copy_to_host()
        return array

    def clear_memory(self, memory: Any) -> None:
        with _translate_cuda_errors("clear its sums"):
            device_memset(memory, 0, memory.nbytes)

    def get_address(self, memory: Any) -> int:
        return int(device_pointer(memory))
