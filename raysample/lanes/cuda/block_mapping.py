"""One thread block per walker. Its threads divide the `parallel` loops, and execute all other code redundantly."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import reduce
from typing import Any

from numba.core import cgutils

from raysample.lanes.cuda.barriers import find_barriers
from raysample.lanes.cuda.emitter import GpuEmitter
from raysample.lanes.cuda.plan import WARP_SIZE, KernelPlan
from raysample.lanes.emitter import I32, I64
from raysample.lanes.instructions import Instruction
from raysample.lanes.values import Kind

_MAX_FIXED_POINT_TERM = 2.0**24  # times the resolution


class BlockEmitter(GpuEmitter):
    """Shared memory supports atomic integer addition, but adds reals by a much slower compare-and-swap loop.

    Each element of an array with a resolution is therefore the sum of a real and a fixed-point number. The fixed-point
    number accumulates the terms below `_MAX_FIXED_POINT_TERM` times the resolution.
    """

    def __init__(self, builder: Any, plan: KernelPlan, arguments: Sequence[Any], block: Any, thread: Any) -> None:
        super().__init__(builder, plan, arguments, block, thread)
        self._barriers, self._thread_count = find_barriers(plan), plan.threads_per_walker
        self._is_parallel = False
        self._first_idle_thread = 0  # the first thread of the least loaded warp since the last barrier

    def translate_instruction(self, instruction: Instruction) -> Any:
        if len(self.results) in self._barriers:
            self.synchronize_block()
            self._first_idle_thread = 0
        return super().translate_instruction(instruction)

    def _assign_threads(self, thread_count: int) -> int:
        """Return the first thread for the next loop or addition. Round-robin warp assignment lets these overlap."""
        first_thread = self._first_idle_thread
        self._first_idle_thread = (first_thread + -(-thread_count // WARP_SIZE) * WARP_SIZE) % self._thread_count
        return first_thread

    def _execute_once(self, thread: int = 0) -> AbstractContextManager[Any]:
        """Restrict the enclosed code to `thread`, except in a parallel loop, where each iteration has one thread."""
        if self._is_parallel:
            return nullcontext()
        branch: AbstractContextManager[Any] = self.builder.if_then(
            self.builder.icmp_signed("==", self.thread, I32(thread))
        )
        return branch

    def emit_parallel(self, instruction: Instruction, count: Any) -> Any:
        builder, bound = self.builder, self.instruction_list.instructions[instruction.args[0]]
        first_thread = self._assign_threads(bound.data if bound.op == "constant" else 0)
        first_index = builder.and_(builder.sub(self.thread, I32(first_thread)), I32(self._thread_count - 1))
        scope, self._is_parallel = ExitStack(), True
        index, _ = scope.enter_context(
            cgutils.for_range_slice(builder, first_index, count, I32(self._thread_count), I32)
        )
        scope.callback(setattr, self, "_is_parallel", False)
        self._open_scopes.append(scope)
        return index

    def emit_thread_sum(self, instruction: Instruction, partial_sum: Any) -> Any:
        """Every thread adds the warps' sums in the same order, so all get bitwise identical totals."""
        builder, warp_sums, warp_sum = self.builder, self.get_shared_memory(), self.sum_over_warp(partial_sum)
        with builder.if_then(builder.icmp_signed("==", self.lane, I32(0))):
            self.store_element(builder.gep(warp_sums, [builder.udiv(self.thread, I32(WARP_SIZE))]), warp_sum)
        self.synchronize_block()
        addresses = (builder.gep(warp_sums, [I32(warp)]) for warp in range(self._thread_count // WARP_SIZE))
        total = reduce(builder.fadd, [self.load_element(address, Kind.REAL) for address in addresses])
        self.synchronize_block()
        self._first_idle_thread = 0
        return total

    def emit_first_lane(self, instruction: Instruction, value: Any) -> Any:
        """Return `value`, because a block holds only one walker."""
        return value

    emit_any_lane = emit_first_lane

    def emit_accumulate(self, instruction: Instruction, row: Any, *terms: Any) -> None:
        with self._execute_once():
            self.add_row_to_sums(instruction, row, terms)

    def emit_allocate(self, instruction: Instruction) -> Any:
        array_index = len(self.results)
        if self.is_private(array_index):
            return self.allocate_private_array(instruction)
        if self._is_parallel:
            raise ValueError("an array that is allocated inside a parallel loop must have constant indices")
        return self.get_shared_array(instruction, I32(self.plan.shared_offsets[array_index]))

    def emit_walkers(self, instruction: Instruction) -> Any:
        buffer = instruction.data
        start = self.builder.mul(self.block, I64(buffer.width))
        return self.builder.gep(self.pointers[buffer.name], [start], inbounds=True)

    def emit_resolution(self, instruction: Instruction, array: Any) -> None:
        """Emit nothing, because `plan.resolutions` already holds the resolution."""

    def _get_fixed_point_address(self, access: Instruction, address: Any) -> Any:
        size = self.instruction_list.instructions[access.args[0]].data
        return self.builder.bitcast(self.builder.gep(address, [I32(size)], inbounds=True), I32.as_pointer())

    def _get_resolution(self, access: Instruction) -> float | None:
        return None if self.is_private(access.args[0]) else self.plan.resolutions.get(access.args[0])

    def emit_load(self, instruction: Instruction, array: Any, index: Any) -> Any:
        builder, address = self.builder, self.builder.gep(array, [index], inbounds=True)
        value = self.load_element(address, instruction.kind)
        if resolution := self._get_resolution(instruction):
            units = self.load_element(self._get_fixed_point_address(instruction, address), Kind.INT)
            return builder.fadd(value, builder.fmul(builder.sitofp(units, value.type), value.type(resolution)))
        return value

    def emit_store(self, instruction: Instruction, array: Any, index: Any, value: Any) -> None:
        address = self.builder.gep(array, [index], inbounds=True)
        with nullcontext() if self.is_private(instruction.args[0]) else self._execute_once():
            self.store_element(address, value)
            if self._get_resolution(instruction):
                self.store_element(self._get_fixed_point_address(instruction, address), I32(0))

    def emit_add_to(self, instruction: Instruction, array: Any, index: Any, term: Any) -> None:
        builder, address = self.builder, self.builder.gep(array, [index], inbounds=True)
        if self.is_private(instruction.args[0]):
            self.store_element(address, builder.fadd(self.load_element(address, instruction.kind), term))
            return
        with self._execute_once(0 if self._is_parallel else self._assign_threads(1)):
            if not (resolution := self._get_resolution(instruction)):
                self.add_atomically(address, term)
                return
            scaled = builder.fmul(term, term.type(1 / resolution))
            is_large = builder.fcmp_unordered(
                ">=", self.call_intrinsic("fabs", [scaled]), term.type(_MAX_FIXED_POINT_TERM)
            )
            units = self.round_to_integer(builder.select(is_large, term.type(0), scaled))
            builder.atomic_rmw("add", self._get_fixed_point_address(instruction, address), units, "monotonic")
            with builder.if_then(is_large, likely=False):  # includes NaN
                self.add_atomically(address, term)
