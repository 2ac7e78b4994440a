"""One thread per walker. The lanes are those of a warp, whose branches and loops never diverge."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from raysample.lanes.cuda.emitter import GpuEmitter
from raysample.lanes.cuda.plan import WARP_SIZE, KernelPlan
from raysample.lanes.emitter import I32, I64
from raysample.lanes.instructions import Instruction
from raysample.lanes.program import Buffer
from raysample.lanes.values import Kind

_INSTRUCTIONS_PER_BARRIER = 1000


class ThreadEmitter(GpuEmitter):
    """A walker's elements have a stride of `WARP_SIZE`, so that the warp accesses each in one transaction.

    In a binary array, one word holds an element of all the walkers of a warp.
    """

    def __init__(self, builder: Any, plan: KernelPlan, arguments: Sequence[Any], block: Any, thread: Any) -> None:
        warp_count = plan.walkers_per_block // WARP_SIZE
        self._warp = builder.udiv(thread, I32(WARP_SIZE)) if warp_count > 1 else I32(0)
        packed_block = builder.add(builder.mul(block, I64(warp_count)), builder.zext(self._warp, I64))
        super().__init__(builder, plan, arguments, packed_block, thread)
        self._last_barrier = 0
        self._deferred_sums: list[tuple[Instruction, Any, list[Any]]] = []

    def translate_program(self) -> None:
        if cached_name := self.plan.cached_buffer:
            buffer = self.instruction_list.buffers[cached_name]
            self.copy_words(self._get_global_words(buffer), self._get_cached_words(), buffer.width)
        super().translate_program()
        if cached_name:
            self.copy_words(self._get_cached_words(), self._get_global_words(buffer), buffer.width)
        for instruction, row, partial_sums in self._deferred_sums:
            self.add_warp_sums(instruction, row, [self.builder.load(partial_sum) for partial_sum in partial_sums])

    def emit_loop(self, instruction: Instruction, count: Any) -> Any:
        """Shuffle `count`, because the assembler treats a loaded count as divergent, and a shuffled one as uniform."""
        is_constant = self.instruction_list.instructions[instruction.args[0]].op == "constant"
        return super().emit_loop(
            instruction, count if is_constant or self._loops else self.emit_first_lane(instruction, count)
        )

    def emit_end_iteration(self, instruction: Instruction) -> None:
        """Unrolled code exceeds the instruction cache, so barriers keep a block's warps on the same instructions.

        No barrier is emitted inside a branch, which only some of the warps may take.
        """
        instruction_index, is_in_branch = len(self.results), len(self._open_scopes) > len(self._loops)
        if instruction_index - self._last_barrier >= _INSTRUCTIONS_PER_BARRIER and not is_in_branch:
            self._last_barrier = instruction_index
            self.synchronize_block()

    def emit_first_lane(self, instruction: Instruction, value: Any) -> Any:
        return self.shuffle_value(value, I32(0))

    def emit_any_lane(self, instruction: Instruction, condition: Any) -> Any:
        return self.builder.icmp_unsigned("!=", self.take_ballot(condition), I32(0))

    # Sums

    def emit_accumulate(self, instruction: Instruction, row: Any, *terms: Any) -> None:
        """Atomic additions to one address are serialised, so a row that the lanes share gets only their sum."""
        row_instruction = self.instruction_list.instructions[instruction.args[0]]
        if row_instruction.is_varying:
            self.add_transposed_sums(instruction, row, terms)
        elif row_instruction.op == "constant" and self._loops:
            self._defer_sums(instruction, row, terms)
        else:
            self.add_warp_sums(instruction, row, terms)

    def add_transposed_sums(self, instruction: Instruction, row: Any, terms: Sequence[Any]) -> None:
        """Transpose `terms` in groups of 2 or 4 lanes, so that one instruction adds to adjacent columns of fewer rows.

        The L2 cache processes atomic additions by the 32-byte sector, which holds four sums.
        """
        builder, buffer, first_column = self.builder, instruction.data, 0
        while first_column < len(terms):
            size = min(1 << (len(terms) - first_column).bit_length() - 1, 4)
            tile = self._transpose_tile(list(terms[first_column : first_column + size]))
            column = builder.and_(self.lane, I32(size - 1))
            for member, term in enumerate(tile):
                member_row = (
                    self.shuffle_value(row, builder.add(builder.sub(self.lane, column), I32(member)))
                    if size > 1
                    else row
                )
                start = self.get_element_address(buffer.name, member_row, buffer.width, first_column)
                self.add_to_sums(builder.gep(start, [column], inbounds=True), term)
            first_column += size

    def _transpose_tile(self, tile: list[Any]) -> list[Any]:
        """Transpose within each group of `len(tile)` adjacent lanes: lane i receives the i-th value of each lane."""
        builder = self.builder
        for distance in (1 << bit for bit in range(len(tile).bit_length() - 1)):
            is_upper = builder.icmp_unsigned("!=", builder.and_(self.lane, I32(distance)), I32(0))
            for low in (index for index in range(len(tile)) if not index & distance):
                first, second = tile[low], tile[low + distance]
                received = self.shuffle_value(
                    builder.select(is_upper, first, second), builder.xor(self.lane, I32(distance))
                )
                tile[low] = builder.select(is_upper, received, first)
                tile[low + distance] = builder.select(is_upper, second, received)
        return tile

    def _defer_sums(self, instruction: Instruction, row: Any, terms: Sequence[Any]) -> None:
        """Accumulate `terms` in registers until the kernel ends."""
        builder = self.builder
        with builder.goto_entry_block():
            partial_sums = [builder.alloca(term.type) for term in terms]
            for partial_sum in partial_sums:
                builder.store(partial_sum.type.pointee(0), partial_sum)
        for partial_sum, term in zip(partial_sums, terms, strict=True):
            builder.store(builder.fadd(builder.load(partial_sum), term), partial_sum)
        self._deferred_sums.append((instruction, row, partial_sums))

    def add_warp_sums(self, instruction: Instruction, row: Any, terms: Sequence[Any]) -> None:
        warp_sums = [self.sum_over_warp(term) for term in terms]
        with self.builder.if_then(self.builder.icmp_signed("==", self.lane, I32(0))):
            self.add_row_to_sums(instruction, row, warp_sums)

    # Arrays

    def emit_allocate(self, instruction: Instruction) -> Any:
        builder, instruction_index = self.builder, len(self.results)
        if self.is_private(instruction_index):
            return self.allocate_private_array(instruction)
        warp_start = builder.mul(self._warp, I32(WARP_SIZE * self.plan.shared_element_count))
        array_start = builder.add(warp_start, I32(WARP_SIZE * self.plan.shared_offsets[instruction_index]))
        return self.get_shared_array(instruction, builder.add(array_start, self.lane))

    def _get_global_words(self, buffer: Buffer) -> Any:
        words = self.builder.bitcast(self.pointers[buffer.name], I32.as_pointer())
        return self.offset_pointer(words, self.builder.mul(self.block, I64(buffer.width)))

    def _get_cached_words(self) -> Any:
        """Return the start of shared memory, because a block with a cached buffer has only one warp."""
        return self.builder.bitcast(self.get_shared_memory(), I32.as_pointer())

    def copy_words(self, source: Any, target: Any, word_count: int) -> None:
        builder = self.builder
        self.synchronize_block()
        with cgutils.for_range_slice(builder, self.lane, I32(word_count), I32(WARP_SIZE), I32) as (index, _):
            self.store_element(builder.gep(target, [index]), self.load_element(builder.gep(source, [index]), Kind.INT))
        self.synchronize_block()

    def emit_walkers(self, instruction: Instruction) -> Any:
        builder, buffer = self.builder, instruction.data
        if buffer.is_binary:
            return (
                self._get_cached_words() if buffer.name == self.plan.cached_buffer else self._get_global_words(buffer)
            )
        block_start = builder.mul(self.block, I64(buffer.width))
        offset = builder.add(builder.mul(block_start, I64(WARP_SIZE)), builder.zext(self.lane, I64))
        return self.offset_pointer(self.pointers[buffer.name], offset)

    def _is_binary(self, access: Instruction) -> bool:
        array = self.instruction_list.instructions[access.args[0]]
        return array.op == "walkers" and bool(array.data.is_binary)

    def _get_address(self, access: Instruction, array: Any, index: Any) -> Any:
        stride = 1 if self.is_private(access.args[0]) or self._is_binary(access) else WARP_SIZE
        return self.builder.gep(array, [self.builder.mul(index, I32(stride), flags=["nsw"])], inbounds=True)

    def emit_load(self, instruction: Instruction, array: Any, index: Any) -> Any:
        builder, value = self.builder, self.load_element(self._get_address(instruction, array, index), instruction.kind)
        if not self._is_binary(instruction):
            return value
        return builder.and_(builder.lshr(value, self.lane), I32(1))

    def emit_store(self, instruction: Instruction, array: Any, index: Any, value: Any) -> None:
        address = self._get_address(instruction, array, index)
        if self._is_binary(instruction):
            self.store_bit(address, self.builder.icmp_unsigned("!=", value, I32(0)))
        elif self.plan.options.unrolls_terms and instruction.kind == Kind.REAL and instruction.is_varying:
            # NVVM would move each sum to its use, and spill all of its terms until then.
            is_deferrable = self.is_private(instruction.args[0]) and not isinstance(value, ir.Constant)
            self.store_element(address, self.pin_value(value) if is_deferrable else value)
        else:
            self.store_element(address, value)

    def store_bit(self, address: Any, bit: Any) -> None:
        """Every lane stores the whole word, so that each later reads its own store."""
        self.store_element(address, self.take_ballot(bit))
