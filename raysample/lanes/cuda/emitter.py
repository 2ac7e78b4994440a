"""The emitter code that both walker-to-thread mappings share: device intrinsics and memory spaces."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from raysample.lanes.cuda.plan import WARP_SIZE, KernelPlan
from raysample.lanes.emitter import I32, I64, Emitter
from raysample.lanes.instructions import Instruction
from raysample.lanes.values import Kind

BIT, DOUBLE = ir.IntType(1), ir.DoubleType()
_GLOBAL_MEMORY, _SHARED_MEMORY = 1, 3  # NVVM's address spaces
_MAX_LOAD_BYTES = 16
_WORD_AND_BIT = ir.LiteralStructType([I32, BIT])
_ALL_LANES = I32(-1)


class GpuEmitter(Emitter):
    """Emits the code of one `thread` of a `block`. `arguments` holds each buffer's address. The address of a sums
    buffer is followed by its copy count minus one, and by the size of one copy in bytes.
    """

    def __init__(self, builder: Any, plan: KernelPlan, arguments: Sequence[Any], block: Any, thread: Any) -> None:
        super().__init__(builder, plan.instruction_list, {}, block)
        self.plan, self.thread, self.lane = plan, thread, builder.and_(thread, I32(WARP_SIZE - 1))
        pointers, remaining_arguments = {}, iter(arguments)
        for buffer in plan.instruction_list.buffers.values():
            address = next(remaining_arguments)
            if buffer.role == "sums":
                copy_mask, copy_bytes = next(remaining_arguments), next(remaining_arguments)
                address, element_type = (
                    builder.add(address, builder.mul(builder.and_(block, copy_mask), copy_bytes)),
                    DOUBLE,
                )
            else:
                element_type = ir.IntType(8) if buffer.kind == Kind.BYTE else self.get_element_type(buffer.kind)
            pointers[buffer.name] = self._point_to_global_memory(address, element_type)
        self.pointers = pointers

    def _point_to_global_memory(self, address: Any, element_type: Any) -> Any:
        global_pointer = self.builder.inttoptr(address, element_type.as_pointer(_GLOBAL_MEMORY))
        return self.builder.addrspacecast(global_pointer, element_type.as_pointer())

    def _get_global_address(self, pointer: Any) -> Any:
        global_pointer = self.builder.addrspacecast(pointer, pointer.type.pointee.as_pointer(_GLOBAL_MEMORY))
        return self.builder.ptrtoint(global_pointer, I64)

    def offset_pointer(self, pointer: Any, offset: Any) -> Any:
        """Offset a global-memory `pointer` once, or NVVM would add `offset` again, in 64 bits, at each access."""
        address = self._get_global_address(self.builder.gep(pointer, [offset], inbounds=True))
        return self._point_to_global_memory(self.make_address_opaque(address), pointer.type.pointee)

    def get_element_type(self, kind: Kind) -> Any:
        """Widen bytes, because a GPU has no 8-bit arithmetic, and would extend a byte after each operation."""
        return super().get_element_type(Kind.INT if kind == Kind.BYTE else kind)

    # Device intrinsics

    def call_function(self, symbol: str, result_type: Any, args: Sequence[Any]) -> Any:
        signature = ir.FunctionType(result_type, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, symbol), args)

    def call_intrinsic(self, name: str, args: Sequence[Any], flags: Sequence[str] = ()) -> Any:
        return self.call_function(f"__nv_{name}{'f' * (self.real_bits == 32)}", args[0].type, args)

    def emit_hardware(self, instruction: Instruction, *args: Any) -> Any:
        return self.call_function(f"llvm.nvvm.{instruction.data}.f", args[0].type, args)

    def emit_rsqrt(self, instruction: Instruction, value: Any) -> Any:
        return self.call_intrinsic("rsqrt", [value])

    def emit_fmin(self, instruction: Instruction, *args: Any) -> Any:
        return self.call_intrinsic("fmin", args)

    def emit_fmax(self, instruction: Instruction, *args: Any) -> Any:
        return self.call_intrinsic("fmax", args)

    def emit_neg(self, instruction: Instruction, value: Any) -> Any:
        # NVVM's dialect of LLVM has no fneg.
        if isinstance(value.type, ir.IntType):
            return self.builder.sub(value.type(0), value)
        return self.builder.fsub(value.type(-0.0), value)

    def round_to_integer(self, value: Any) -> Any:
        return self.call_function("llvm.nvvm.f2i.rn.ftz", I32, [value])

    def pin_value(self, value: Any) -> Any:
        """Force the single-precision `value` to be computed here, instead of at its use."""
        return self.builder.asm(ir.FunctionType(value.type, [value.type]), "mov.f32 $0, $1;", "=f,f", [value], True)

    def make_address_opaque(self, address: Any) -> Any:
        return self.builder.asm(ir.FunctionType(I64, [I64]), "mov.u64 $0, $1;", "=l,l", [address], False)

    def shuffle_word(self, word: Any, lane: Any) -> Any:
        by_index, last_lane = I32(0), I32(WARP_SIZE - 1)
        result = self.call_function(
            "llvm.nvvm.shfl.sync.i32", _WORD_AND_BIT, [_ALL_LANES, by_index, word, lane, last_lane]
        )
        return self.builder.extract_value(result, 0)

    def take_ballot(self, condition: Any) -> Any:
        """Return a word with each lane's `condition` in that lane's bit."""
        as_ballot = I32(3)
        result = self.call_function("llvm.nvvm.vote.sync", _WORD_AND_BIT, [_ALL_LANES, as_ballot, condition])
        return self.builder.extract_value(result, 0)

    def synchronize_block(self) -> None:
        self.call_function("llvm.nvvm.barrier0", ir.VoidType(), [])

    def add_atomically(self, address: Any, term: Any) -> None:
        name = f"f{self.real_bits}"
        self.call_function(f"llvm.nvvm.atomic.load.add.{name}.p0{name}", term.type, [address, term])

    def add_to_sums(self, address: Any, term: Any) -> None:
        """Use a reduction, which unlike an atomic addition returns no value, so the thread does not stall."""
        args = [self._get_global_address(address), self.builder.fpext(term, DOUBLE)]
        signature = ir.FunctionType(ir.VoidType(), [I64, DOUBLE])
        self.builder.asm(signature, "red.global.add.f64 [$0], $1;", "l,d", args, True)

    def get_shared_memory(self) -> Any:
        """Return a pointer to the block's dynamic shared memory, as an array of reals."""
        module, real_type = self.builder.module, self.get_element_type(Kind.REAL)
        if "shared_memory" not in module.globals:
            variable = ir.GlobalVariable(module, ir.ArrayType(real_type, 0), "shared_memory", _SHARED_MEMORY)
            variable.linkage, variable.align = "external", _MAX_LOAD_BYTES
        start = self.builder.bitcast(module.globals["shared_memory"], real_type.as_pointer(_SHARED_MEMORY))
        return self.builder.addrspacecast(start, real_type.as_pointer())

    # Cross-lane operations within a warp

    def shuffle_value(self, value: Any, lane: Any) -> Any:
        """Return the `value` that `lane` holds."""
        builder = self.builder
        integer_type = value.type if isinstance(value.type, ir.IntType) else ir.IntType(self.real_bits)
        bits = builder.bitcast(value, integer_type)
        if integer_type.width <= 32:
            shuffled = builder.trunc(self.shuffle_word(builder.zext(bits, I32), lane), integer_type)
        else:
            halves = bits, builder.lshr(bits, I64(32))
            low, high = (builder.zext(self.shuffle_word(builder.trunc(half, I32), lane), I64) for half in halves)
            shuffled = builder.or_(low, builder.shl(high, I64(32)))
        return builder.bitcast(shuffled, value.type)

    def sum_over_warp(self, term: Any) -> Any:
        """Sum `term` over the warp. The result is bitwise identical in every lane."""
        for bit in range(WARP_SIZE.bit_length() - 1):
            term = self.builder.fadd(term, self.shuffle_value(term, self.builder.xor(self.lane, I32(1 << bit))))
        return term

    # Memory accesses. Without an explicit alignment, a GPU loads one byte at a time.

    def _get_byte_count(self, element_type: Any) -> int:
        return max(getattr(element_type, "width", self.real_bits) // 8, 1)

    def load_element(self, address: Any, kind: Kind) -> Any:
        value = self.builder.load(address, align=self._get_byte_count(address.type.pointee))
        return self._convert_width(value, self.get_element_type(kind))

    def store_element(self, address: Any, value: Any) -> None:
        element_type = address.type.pointee
        self.builder.store(self._convert_width(value, element_type), address, align=self._get_byte_count(element_type))

    def _convert_width(self, value: Any, target_type: Any) -> Any:
        """Convert an integer between its register type and its memory type."""
        if value.type == target_type:
            return value
        return (self.builder.sext if value.type.width < target_type.width else self.builder.trunc)(value, target_type)

    def get_shared_array(self, instruction: Instruction, offset: Any) -> Any:
        start = self.builder.gep(self.get_shared_memory(), [offset], inbounds=True)
        element_type = self.get_element_type(Kind.REAL if instruction.kind == Kind.REAL else Kind.BITS)
        return self.builder.bitcast(start, element_type.as_pointer())

    def allocate_private_array(self, instruction: Instruction) -> Any:
        return self.allocate_stack_array(self.get_element_type(instruction.kind), max(instruction.data, 1))

    def is_private(self, array_index: int) -> bool:
        """Return whether the array is in a thread's registers or local memory."""
        is_allocated = self.instruction_list.instructions[array_index].op == "allocate"
        return is_allocated and array_index not in self.plan.shared_offsets

    def add_row_to_sums(self, instruction: Instruction, row: Any, terms: Sequence[Any]) -> None:
        buffer = instruction.data
        for column, term in enumerate(terms):
            with self.builder.if_then(self.builder.fcmp_unordered("!=", term, term.type(0))):
                self.add_to_sums(self.get_element_address(buffer.name, row, buffer.width, column), term)

    def emit_lookup(self, instruction: Instruction, row: Any) -> Any:
        buffer, column = instruction.data
        address = self.get_element_address(buffer.name, row, buffer.width, column)
        element_bytes = self._get_byte_count(address.type.pointee)
        alignment = math.gcd(_MAX_LOAD_BYTES, element_bytes * buffer.width, element_bytes * column)
        return self._convert_width(self.read_table(address, alignment), self.get_element_type(buffer.kind))

    def emit_gather(self, instruction: Instruction, row: Any) -> Any:
        return row

    def emit_column(self, instruction: Instruction, row: Any) -> Any:
        return self.emit_lookup(instruction, row)
