"""Translates an instruction list to LLVM IR for one block of walkers: vectors on a CPU, scalars in a CUDA thread."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from raysample.lanes.instructions import Instruction, InstructionList
from raysample.lanes.values import Kind

I32, I64 = ir.IntType(32), ir.IntType(64)
# Reassociation is excluded, because it would undo the range reductions in `maths`.
_FLAGS = ("contract", "nsz")
_ESTIMATE_FLAGS = (*_FLAGS, "arcp", "afn")
_REAL_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INT_OPS = {"and": "and_", "or": "or_"} | {op: op for op in ("add", "sub", "mul", "xor", "shl", "lshr")}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "floor": "floor", "rint": "rint", "fma": "fma"}


class Emitter:
    """Emits the device-independent instructions. Subclasses add memory accesses and cross-lane operations."""

    def __init__(
        self, builder: Any, instruction_list: InstructionList, pointers: Mapping[str, Any], block: Any
    ) -> None:
        self.builder, self.instruction_list, self.pointers, self.block = builder, instruction_list, pointers, block
        self.real_bits = 8 * np.dtype(instruction_list.precision.dtype).itemsize
        self.results: list[Any] = []
        self._open_scopes: list[ExitStack] = []
        self._loops: list[Any] = []

    def translate_program(self) -> None:
        for instruction in self.instruction_list.instructions:
            self.results.append(self.translate_instruction(instruction))

    def translate_instruction(self, instruction: Instruction) -> Any:
        args = [self.results[index] for index in instruction.args]
        handler = getattr(self, f"emit_{instruction.op}", None)
        return handler(instruction, *args) if handler else self._translate_arithmetic(instruction, args)

    def get_element_type(self, kind: Kind) -> Any:
        if kind == Kind.REAL:
            return ir.FloatType() if self.real_bits == 32 else ir.DoubleType()
        return ir.IntType({Kind.BOOL: 1, Kind.BYTE: 8, Kind.INT: 32, Kind.BITS: self.real_bits}[kind])

    def get_lane_type(self, element_type: Any) -> Any:
        return element_type

    def broadcast_value(self, value: Any) -> Any:
        """Replicate `value` in every lane."""
        return value

    def get_result_type(self, instruction: Instruction) -> Any:
        element_type = self.get_element_type(instruction.kind)
        return self.get_lane_type(element_type) if instruction.is_varying else element_type

    def get_element_address(self, name: str, row: Any, width: int, column: int = 0) -> Any:
        start = self.builder.mul(self.builder.zext(row, I64), I64(width))
        return self.builder.gep(self.pointers[name], [self.builder.add(start, I64(column))], inbounds=True)

    def read_table(self, pointer: Any, alignment: int = 1) -> Any:
        value = self.builder.load(pointer, align=alignment)
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return value

    def call_intrinsic(self, name: str, args: Sequence[Any], flags: Sequence[str] = ()) -> Any:
        result_type = args[0].type
        vector_prefix = f"v{result_type.count}" if isinstance(result_type, ir.VectorType) else ""
        signature = ir.FunctionType(result_type, [result_type] * len(args))
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.{name}.{vector_prefix}f{self.real_bits}"
        )
        return self.builder.call(function, args, fastmath=flags)

    def _translate_arithmetic(self, instruction: Instruction, args: list[Any]) -> Any:
        builder, op = self.builder, instruction.op
        args = [self.broadcast_value(arg) for arg in args] if instruction.is_varying else args
        is_real = self.instruction_list.instructions[instruction.args[-1]].kind == Kind.REAL
        if op == "where":
            return builder.select(*args)
        if op == "neg":
            return builder.fneg(args[0]) if is_real else builder.sub(ir.Constant(args[0].type, None), args[0])
        if op in _INTRINSICS:
            return self.call_intrinsic(_INTRINSICS[op], args)
        if op in ("<", "<=", "==", "!="):
            compare_reals = builder.fcmp_unordered if op == "!=" else builder.fcmp_ordered
            return (compare_reals if is_real else builder.icmp_signed)(op, *args)
        return (
            getattr(builder, _REAL_OPS[op])(*args, flags=_FLAGS) if is_real else getattr(builder, _INT_OPS[op])(*args)
        )

    def emit_constant(self, instruction: Instruction) -> Any:
        with np.errstate(over="ignore"):
            is_real = instruction.kind == Kind.REAL
            number = (
                float(self.instruction_list.precision.dtype(instruction.data)) if is_real else int(instruction.data)
            )
        return self.get_element_type(instruction.kind)(number)

    def emit_convert(self, instruction: Instruction, value: Any) -> Any:
        builder, target_type = self.builder, self.get_result_type(instruction)
        source, target = self.instruction_list.instructions[instruction.args[0]].kind, instruction.kind
        if target == Kind.BOOL:
            return (builder.fcmp_unordered if source == Kind.REAL else builder.icmp_signed)(
                "!=", value, value.type(None)
            )
        if target == Kind.REAL:
            return (builder.uitofp if source == Kind.BOOL else builder.sitofp)(value, target_type)
        if source == Kind.REAL:
            return builder.fptosi(value, target_type)
        return (builder.trunc if target < source else builder.zext if source == Kind.BOOL else builder.sext)(
            value, target_type
        )

    def emit_rsqrt(self, instruction: Instruction, value: Any) -> Any:
        """In single precision, `_ESTIMATE_FLAGS` let LLVM refine the hardware estimate instead of dividing."""
        one = self.get_element_type(Kind.REAL)(1.0)
        root = self.call_intrinsic("sqrt", [value], _ESTIMATE_FLAGS)
        return self.builder.fdiv(
            self.broadcast_value(one) if instruction.is_varying else one, root, flags=_ESTIMATE_FLAGS
        )

    def emit_unsigned(self, instruction: Instruction, value: Any) -> Any:
        return self.builder.uitofp(value, self.get_result_type(instruction))

    def emit_reinterpret(self, instruction: Instruction, value: Any) -> Any:
        return self.builder.bitcast(value, self.get_result_type(instruction))

    def emit_loop(self, instruction: Instruction, count: Any) -> Any:
        self._open_scopes.append(ExitStack())
        self._loops.append(self._open_scopes[-1].enter_context(cgutils.for_range(self.builder, count, intp=I32)))
        self._open_scopes[-1].callback(self._loops.pop)
        return self._loops[-1].index

    def emit_leave(self, instruction: Instruction, condition: Any) -> None:
        with self.builder.if_then(condition):
            self._loops[-1].do_break()

    def emit_if(self, instruction: Instruction, condition: Any) -> None:
        self._open_scopes.append(ExitStack())
        self._open_scopes[-1].enter_context(self.builder.if_then(condition))

    def emit_concurrent(self, instruction: Instruction) -> None:
        self._open_scopes.append(ExitStack())

    def emit_end(self, instruction: Instruction) -> None:
        self._open_scopes.pop().close()

    def allocate_stack_array(self, element_type: Any, count: int) -> Any:
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(element_type, count))
        memory.align = 64
        return self.builder.bitcast(memory, element_type.as_pointer())


def get_array_pointers(
    context: Any, builder: Any, instruction_list: InstructionList, tuple_type: Any, arrays: Any
) -> dict[str, Any]:
    """Return the data pointer of each array in the kernel's argument tuple `arrays`, by buffer name."""
    return {
        name: context.make_array(tuple_type[index])(context, builder, builder.extract_value(arrays, index)).data
        for index, name in enumerate(instruction_list.buffers)
    }
