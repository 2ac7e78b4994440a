"""The CPU's cross-lane operations: gathering each walker's table row, and accumulating into its row of sums."""

from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from raysample.lanes.emitter import I32, I64, Emitter
from raysample.lanes.instructions import Instruction, InstructionList
from raysample.lanes.program import get_padded_width
from raysample.lanes.values import Kind

_COLUMNS_PER_GROUP = 8


def _get_alignment(instruction: Instruction) -> int:
    return 1 if instruction.kind <= Kind.BYTE else 4


class VectorEmitter(Emitter):
    """Emits vectors of `lane_count` walkers, with `lanes_per_register` walkers in each register.

    Rows and columns are transposed by shuffles of two registers at a time, because LLVM lowers wider shuffles poorly.
    """

    def __init__(
        self,
        builder: Any,
        instruction_list: InstructionList,
        pointers: Mapping[str, Any],
        block: Any,
        lane_count: int,
        lanes_per_register: int,
    ) -> None:
        super().__init__(builder, instruction_list, pointers, block)
        self.lane_count, self.lanes_per_register = lane_count, lanes_per_register

    def get_lane_type(self, element_type: Any) -> Any:
        return ir.VectorType(element_type, self.lane_count)

    def broadcast_value(self, value: Any) -> Any:
        if isinstance(value.type, ir.VectorType):
            return value
        first = self.builder.insert_element(self.get_lane_type(value.type)(ir.Undefined), value, I32(0))
        return self.builder.shuffle_vector(first, first, self.get_lane_type(I32)(None))

    def emit_allocate(self, instruction: Instruction) -> Any:
        return self.allocate_stack_array(self.get_result_type(instruction), max(instruction.data, 1))

    def emit_walkers(self, instruction: Instruction) -> Any:
        buffer = instruction.data
        rows = self.builder.bitcast(self.pointers[buffer.name], self.get_result_type(instruction).as_pointer())
        return self.builder.gep(rows, [self.builder.mul(self.block, I64(buffer.width))], inbounds=True)

    def emit_load(self, instruction: Instruction, memory: Any, index: Any) -> Any:
        return self.builder.load(self.builder.gep(memory, [index], inbounds=True), align=_get_alignment(instruction))

    def emit_store(self, instruction: Instruction, memory: Any, index: Any, value: Any) -> None:
        value = self.broadcast_value(value) if instruction.is_varying else value
        self.builder.store(value, self.builder.gep(memory, [index], inbounds=True), align=_get_alignment(instruction))

    def emit_lookup(self, instruction: Instruction, row: Any) -> Any:
        buffer, column = instruction.data
        return self.read_table(self.get_element_address(buffer.name, row, buffer.width, column))

    def _shuffle_pair(self, first: Any, second: Any, indices: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(list(indices)))

    def _join_vectors(self, vectors: Sequence[Any]) -> Any:
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self._shuffle_pair(a, b, range(2 * a.type.count)) for a, b in pairs]
        return vectors[0]

    def _split_registers(self, vector: Any) -> list[Any]:
        size = self.lanes_per_register
        return [self._shuffle_pair(vector, vector, range(i, i + size)) for i in range(0, vector.type.count, size)]

    def _transpose_to_columns(self, registers: list[Any]) -> list[Any]:
        for _ in range(len(registers).bit_length() - 1):
            pairs = list(zip(registers[::2], registers[1::2], strict=True))
            registers = [
                self._shuffle_pair(*pair, range(parity, 2 * self.lanes_per_register, 2))
                for parity in (0, 1)
                for pair in pairs
            ]
        return registers

    def _transpose_to_rows(self, registers: list[Any]) -> list[Any]:
        size, half = self.lanes_per_register, len(registers) // 2
        interleaved = [lane + side * size for lane in range(size) for side in (0, 1)]
        for _ in range(len(registers).bit_length() - 1):
            pairs = zip(registers[:half], registers[half:], strict=True)
            registers = [
                self._shuffle_pair(*pair, indices)
                for pair in pairs
                for indices in (interleaved[:size], interleaved[size:])
            ]
        return registers

    def _spill_vectors(self, vectors: Sequence[Any]) -> Any:
        """Store `vectors` contiguously on the stack. Loading a lane from there is cheaper than extracting it."""
        memory = self.allocate_stack_array(vectors[0].type, len(vectors))
        for index, vector in enumerate(vectors):
            self.builder.store(vector, self.builder.gep(memory, [I32(index)]))
        # An empty asm makes the pointer opaque. Otherwise LLVM would convert the loads back into extractions.
        opaque_pointer = self.builder.asm(ir.FunctionType(memory.type, [memory.type]), "", "=r,0", [memory], True)
        return self.builder.bitcast(opaque_pointer, vectors[0].type.element.as_pointer())

    def _spill_row_offsets(self, rows: Any, width: int) -> Any:
        return self._spill_vectors([self.builder.mul(self.broadcast_value(rows), self.broadcast_value(I32(width)))])

    def emit_first_lane(self, instruction: Instruction, value: Any) -> Any:
        return self.builder.extract_element(self.broadcast_value(value), I32(0))

    def emit_any_lane(self, instruction: Instruction, condition: Any) -> Any:
        bits = self.builder.bitcast(self.broadcast_value(condition), ir.IntType(self.lane_count))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def emit_gather(self, instruction: Instruction, rows: Any) -> list[Any]:
        """Return all columns, transposed from one vector load of each lane's row."""
        builder, buffer = self.builder, instruction.data
        row_type = ir.VectorType(self.get_element_type(buffer.kind), buffer.width)
        starts, loaded_rows = self._spill_row_offsets(rows, buffer.width), []
        for lane in range(self.lane_count):
            start = self.get_element_address(buffer.name, builder.load(builder.gep(starts, [I32(lane)])), 1)
            loaded_rows.append(self.read_table(builder.bitcast(start, row_type.as_pointer())))
        size = self.lanes_per_register
        column_groups = [
            self._transpose_to_columns(self._split_registers(self._join_vectors(loaded_rows[i : i + size])))
            for i in range(0, self.lane_count, size)
        ]
        return [self._join_vectors(column) for column in zip(*column_groups, strict=True)]

    def emit_column(self, instruction: Instruction, columns: list[Any]) -> Any:
        return columns[instruction.data[1]]

    def emit_accumulate(self, instruction: Instruction, rows: Any, *terms: Any) -> None:
        builder, buffer = self.builder, instruction.data
        starts, groups = self._spill_row_offsets(rows, buffer.width), []
        for first in range(0, len(terms), _COLUMNS_PER_GROUP):
            columns = [
                self._split_registers(self.broadcast_value(term)) for term in terms[first : first + _COLUMNS_PER_GROUP]
            ]
            count, stride = len(columns), get_padded_width(len(columns))
            columns += [columns[0]] * (stride - count)
            by_lane = [
                register
                for registers in zip(*columns, strict=True)
                for register in self._transpose_to_rows(list(registers))
            ]
            groups.append((first, count, stride, self._spill_vectors(by_lane)))
        with cgutils.for_range(builder, I32(self.lane_count), intp=I32) as lane:
            start = builder.load(builder.gep(starts, [lane.index]))
            for first, count, stride, spilled in groups:
                term_type, sum_type = (
                    ir.VectorType(self.get_element_type(Kind.REAL), count),
                    ir.VectorType(ir.DoubleType(), count),
                )
                source = builder.gep(spilled, [builder.mul(lane.index, I32(stride))])
                term = builder.fpext(builder.load(builder.bitcast(source, term_type.as_pointer()), align=4), sum_type)
                target = builder.bitcast(self.get_element_address(buffer.name, start, 1, first), sum_type.as_pointer())
                builder.store(builder.fadd(builder.load(target, align=8), term), target, align=8)
