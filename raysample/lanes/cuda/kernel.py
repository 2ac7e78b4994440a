"""A program compiled for a GPU, whose arrays stay in the GPU's memory between calls."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.lanes.buffers import CompiledKernel
from raysample.lanes.cuda.plan import WARP_SIZE, KernelPlan
from raysample.lanes.program import Buffer

_MAX_COPY_COUNT, _MAX_COPY_ELEMENTS = 64, 2**18


class DeviceFunction(Protocol):
    """A kernel that a GPU has loaded."""

    resident_block_count: int  # the number of blocks that one multiprocessor runs concurrently

    def launch_kernel(self, block_count: int, arguments: Sequence[int]) -> None:
        """Launch `block_count` blocks, and wait until all their threads have finished."""


class Device(Protocol):
    """One GPU, bound to the thread that opened it. Its arrays are one-dimensional."""

    multiprocessor_count: int
    max_shared_bytes_per_block: int

    def compile_kernel(self, plan: KernelPlan) -> Any:
        """Return the machine code for `load_kernel`. Any thread may call this."""

    def load_kernel(self, plan: KernelPlan, machine_code: Any) -> DeviceFunction: ...

    def upload_array(self, array: Array) -> Any: ...

    def download_array(self, memory: Any, start: int, stop: int) -> Array: ...

    def clear_memory(self, memory: Any) -> None: ...

    def get_address(self, memory: Any) -> int: ...


def count_gpus() -> int:
    """Count this machine's GPUs. Raise `InputError` if there are none."""
    try:
        from raysample.lanes.cuda import device
    except ImportError as error:
        raise InputError(
            f"run.device: 'cuda' needs the cuda extra ({error}). Install raysample[cuda], or use --device cpu"
        ) from None
    return device.count_gpus()


def open_gpu(gpu_index: int) -> Device:
    """Open GPU `gpu_index` modulo the GPU count, because Ray exposes only its assigned GPU to each actor."""
    gpu_index %= count_gpus()
    from raysample.lanes.cuda.device import CudaDevice

    return CudaDevice(gpu_index)


class DeviceArray(NamedTuple):
    memory: Any
    shape: tuple[int, ...]
    copy_count: int = 1  # copies of the sums; warps are assigned to them round-robin to reduce atomic contention
    is_bit_packed: bool = False  # whether each byte holds eight lanes


class GpuKernel(CompiledKernel[DeviceArray]):
    def __init__(self, plan: KernelPlan, machine_code: Any, device: Device) -> None:
        self._device, self._function = device, device.load_kernel(plan, machine_code)
        self.resident_walker_count = self._function.resident_block_count * plan.walkers_per_block  # per multiprocessor
        super().__init__(plan.constant_tables, plan.instruction_list, min(plan.walkers_per_block, WARP_SIZE))
        self._packed_blocks_per_block = plan.walkers_per_block // self.lane_count

    def count_blocks(self, walker_count: int) -> int:
        """Count the packed blocks, rounded up to fill complete CUDA blocks."""
        return -(-super().count_blocks(walker_count) // self._packed_blocks_per_block) * self._packed_blocks_per_block

    def _upload_array(self, buffer: Buffer, array: Array) -> DeviceArray:
        is_bit_packed = buffer.is_binary and self.lane_count == WARP_SIZE
        array = np.packbits(array, bitorder="little").reshape(*array.shape[:2], -1) if is_bit_packed else array
        memory = self._device.upload_array(array.ravel() if array.size else np.zeros(1, array.dtype))
        return DeviceArray(memory, array.shape, is_bit_packed=is_bit_packed)

    def _download_blocks(self, packed: DeviceArray, first_block: int, end_block: int) -> Array:
        shape, size = (end_block - first_block, *packed.shape[1:]), math.prod(packed.shape[1:])
        if not size:
            return np.zeros(shape, np.float32)
        array = self._device.download_array(packed.memory, first_block * size, end_block * size).reshape(shape)
        if packed.is_bit_packed:
            return np.unpackbits(array, bitorder="little").view(np.int8).reshape(*shape[:2], WARP_SIZE)
        return array

    def _launch_blocks(self, block_count: int, arrays: list[DeviceArray]) -> None:
        arguments = []
        for buffer, array in zip(self.buffers.values(), arrays, strict=True):
            arguments.append(self._device.get_address(array.memory))
            if buffer.role == "sums":
                arguments += [array.copy_count - 1, 8 * math.prod(array.shape)]
        self._function.launch_kernel(block_count // self._packed_blocks_per_block, arguments)

    def allocate_sums(self, name: str, row_count: int) -> DeviceArray:
        shape = row_count, self.buffers[name].width
        copy_limit = max(_MAX_COPY_ELEMENTS // math.prod(shape), 1)
        copy_count = min(1 << (copy_limit.bit_length() - 1), _MAX_COPY_COUNT)
        return DeviceArray(self._device.upload_array(np.zeros(copy_count * math.prod(shape))), shape, copy_count)

    def read_sums(self, sums: DeviceArray) -> Array:
        array = self._device.download_array(sums.memory, 0, sums.copy_count * math.prod(sums.shape))
        return np.asarray(array.reshape(sums.copy_count, *sums.shape).sum(0))

    def clear_sums(self, sums: DeviceArray, used_rows: Array | None = None) -> None:
        self._device.clear_memory(sums.memory)
