"""A program compiled by numba for this CPU."""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils
from numba.extending import intrinsic

from raysample.arrays import Array
from raysample.lanes.buffers import CompiledKernel, allocate_aligned_zeros, get_buffer_dtype
from raysample.lanes.cache import compile_cached_kernel
from raysample.lanes.cpu.emitter import VectorEmitter
from raysample.lanes.emitter import get_array_pointers
from raysample.lanes.instructions import InstructionList
from raysample.lanes.maths import PRECISIONS
from raysample.lanes.program import Buffer, Program


@cache
def get_lanes_per_register() -> int:
    """Return the number of 32-bit lanes in a vector register."""
    features = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


def _select_lane_count(instruction_count: int, walker_count: int, max_register_count: int) -> int:
    """Several registers per value hide latency. Long programs hide it without them, and compile slowly."""
    register_count = min(4 if instruction_count < 3000 else 2 if instruction_count < 8000 else 1, max_register_count)
    return min(
        register_count * get_lanes_per_register(), max(get_lanes_per_register(), 1 << (walker_count - 1).bit_length())
    )


class CpuKernel(CompiledKernel[Array]):
    """A CPU kernel whose lane count is selected for `walker_count` walkers."""

    def __init__(self, program: Program, precision: str, walker_count: int) -> None:
        instruction_list = InstructionList(program, PRECISIONS[precision])
        lane_count = _select_lane_count(len(instruction_list.instructions), walker_count, program.max_register_count)
        super().__init__(program.constant_tables, instruction_list, lane_count)

        def define_intrinsic(typing_context: Any, block_count: Any, arrays: Any) -> Any:
            def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
                pointers = get_array_pointers(context, builder, instruction_list, arrays, args[1])
                with cgutils.for_range(builder, args[0]) as block:
                    VectorEmitter(
                        builder, instruction_list, pointers, block.index, lane_count, get_lanes_per_register()
                    ).translate_program()

            return numba.void(block_count, arrays), generate_code

        arrays = [numba.from_dtype(get_buffer_dtype(buffer, instruction_list))[::1] for buffer in self.buffers.values()]
        description = repr((precision, lane_count, self.buffers, instruction_list.instructions))
        self._advance_walkers = compile_cached_kernel(
            description, intrinsic(define_intrinsic), numba.void(numba.int64, numba.types.Tuple(arrays))
        )

    def _upload_array(self, buffer: Buffer, array: Array) -> Array:
        return array

    def _download_blocks(self, packed: Array, first_block: int, end_block: int) -> Array:
        return packed[first_block:end_block]

    def _launch_blocks(self, block_count: int, arrays: list[Array]) -> None:
        self._advance_walkers(block_count, tuple(array.reshape(-1) for array in arrays))

    def allocate_sums(self, name: str, row_count: int) -> Array:
        return allocate_aligned_zeros((row_count, self.buffers[name].width), np.float64)

    def read_sums(self, sums: Array) -> Array:
        return sums

    def clear_sums(self, sums: Array, used_rows: Array | None = None) -> None:
        sums[slice(None) if used_rows is None else used_rows] = 0
