"""The array arguments of a kernel, in host or device memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.lanes.instructions import InstructionList, get_parameter_buffer_name
from raysample.lanes.program import Buffer
from raysample.lanes.values import Kind

_CACHE_LINE_BYTES = 64


def get_buffer_dtype(buffer: Buffer, instruction_list: InstructionList) -> np.dtype[Any]:
    if buffer.role == "sums":
        return np.dtype(np.float64)
    return np.dtype(
        instruction_list.precision.dtype if buffer.kind == Kind.REAL else "i1" if buffer.kind == Kind.BYTE else "i4"
    )


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory: Array = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return np.asarray(memory[start : start + byte_count].view(dtype).reshape(shape))


class CompiledKernel[DeviceArrayT](ABC):
    """Runs a program on any number of walkers, padded with copies to complete blocks of `lane_count` walkers.

    `DeviceArrayT` is the type of an array in the device's memory.
    """

    def __init__(self, constant_tables: Arrays, instruction_list: InstructionList, lane_count: int) -> None:
        self._instruction_list, self.buffers, self.lane_count = instruction_list, instruction_list.buffers, lane_count
        tables = constant_tables | {
            get_parameter_buffer_name(kind): np.array(row) for kind, row in instruction_list.parameters.items()
        }
        self._constant_tables = {name: self.upload_table(name, contents) for name, contents in tables.items()}

    @abstractmethod
    def _upload_array(self, buffer: Buffer, array: Array) -> DeviceArrayT: ...

    @abstractmethod
    def _download_blocks(self, packed: DeviceArrayT, first_block: int, end_block: int) -> Array: ...

    @abstractmethod
    def _launch_blocks(self, block_count: int, arrays: list[DeviceArrayT]) -> None: ...

    @abstractmethod
    def allocate_sums(self, name: str, row_count: int) -> DeviceArrayT: ...

    @abstractmethod
    def read_sums(self, sums: DeviceArrayT) -> Array:
        """Return the sums with shape (row, column). The result may share memory with `sums`."""

    @abstractmethod
    def clear_sums(self, sums: DeviceArrayT, used_rows: Array | None = None) -> None:
        """Set `sums` to zero. `used_rows`, if given, lists the only rows that can be nonzero."""

    def count_blocks(self, walker_count: int) -> int:
        return -(-walker_count // self.lane_count)

    def upload_table(self, name: str, contents: Array) -> DeviceArrayT:
        """Upload `contents`, with one row per index, in the padded layout that the kernel reads."""
        buffer, rows = self.buffers[name], np.reshape(contents, (len(contents), -1))
        table = allocate_aligned_zeros((len(rows), buffer.width), get_buffer_dtype(buffer, self._instruction_list))
        table[:, : rows.shape[1]] = rows
        return self._upload_array(buffer, table)

    def _allocate_host_state(self, name: str, walker_count: int) -> Array:
        buffer = self.buffers[name]
        return allocate_aligned_zeros(
            (self.count_blocks(walker_count), buffer.width, self.lane_count),
            get_buffer_dtype(buffer, self._instruction_list),
        )

    def allocate_state(self, name: str, walker_count: int) -> DeviceArrayT:
        return self._upload_array(self.buffers[name], self._allocate_host_state(name, walker_count))

    def pack_state(self, name: str, state: Array) -> DeviceArrayT:
        """Upload `state`, converted from shape (walker, variable) to (block, variable, lane)."""
        buffer, block_count, packed = (
            self.buffers[name],
            self.count_blocks(len(state)),
            self._allocate_host_state(name, len(state)),
        )
        padded = (
            np.resize(state, (block_count * self.lane_count, buffer.width))
            if len(state) < block_count * self.lane_count
            else state
        )
        packed[:] = padded.reshape(block_count, self.lane_count, buffer.width).transpose(0, 2, 1)
        return self._upload_array(buffer, packed)

    def unpack_state(self, packed: DeviceArrayT, walker_count: int, start: int = 0) -> Array:
        """Return the state of walkers `start` to `walker_count - 1`, with shape (walker, variable)."""
        block, lane = divmod(start, self.lane_count)
        packed_blocks = self._download_blocks(packed, block, self.count_blocks(walker_count))
        rows = packed_blocks.transpose(0, 2, 1).reshape(len(packed_blocks) * self.lane_count, packed_blocks.shape[1])
        return rows[lane : lane + walker_count - start].copy()

    def __call__(self, walker_count: int, arrays: Mapping[str, DeviceArrayT]) -> None:
        arguments = {**self._constant_tables, **arrays}
        self._launch_blocks(self.count_blocks(walker_count), [arguments[name] for name in self.buffers])
