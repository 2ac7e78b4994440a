"""A program's instructions for a GPU, with its parameters as constants and the hardware's elementary functions."""

import math
from collections.abc import Callable

import numpy as np

from raysample.lanes.instructions import InstructionList
from raysample.lanes.maths import Precision
from raysample.lanes.program import Program
from raysample.lanes.values import Kind, Value, constant


def _call_hardware(name: str, *args: Value) -> Value:
    return Value("hardware", Kind.REAL, args, name)


# Single-precision intrinsics, named as in NVVM. Roots and quotients are within 2 ulp, and "sqrt" and "div", which user
# formulas use, keep subnormal numbers. The error of `exp` grows with |x| like the rounding error of x. The last two
# have an absolute error below 1e-6, so only random numbers and Born radii use them, and user formulas do not.
_HARDWARE_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sqrt": lambda x: _call_hardware("sqrt.approx", x),
    "div": lambda x, y: _call_hardware("div.approx", x, y),
    "sqrt_normal": lambda x: _call_hardware("sqrt.approx.ftz", x),
    "rsqrt": lambda x: _call_hardware("rsqrt.approx.ftz", x),
    "reciprocal": lambda x: _call_hardware("div.approx.ftz", constant(1, Kind.REAL), x),
    "exp": lambda x: _call_hardware("ex2.approx.ftz", x * (1 / math.log(2))),
    "log_normal": lambda x: _call_hardware("lg2.approx.ftz", x) * math.log(2),
    "sin_half_turns": lambda x: _call_hardware("sin.approx.ftz", x * math.pi),
}


class GpuInstructionList(InstructionList):
    """Inlines parameters: a constant is an immediate operand, whereas a parameter occupies a thread's register."""

    def __init__(self, program: Program, precision: Precision) -> None:
        self._constant_tables = program.constant_tables
        super().__init__(program, precision)
        del self._indices, self._constant_tables  # they hold the recorded values, which cannot be pickled

    def _expand_node(self, node: Value) -> Value | None:
        if node.op == "parameter":
            return constant(node.data, node.kind)
        if node.op == "lookup" and node.args[0].op == "constant" and node.data[0].name in self._constant_tables:
            return constant(self._constant_tables[node.data[0].name][node.args[0].data, node.data[1]], node.kind)
        if node.is_varying and node.kind == Kind.REAL:
            # With a uniform first operand, min and max ignore a NaN in the second operand, as fmin and fmax do.
            if node.op in ("min", "max") and not node.args[0].is_varying:
                return Value(f"f{node.op}", Kind.REAL, node.args)
            if node.op in _HARDWARE_FUNCTIONS and self.precision.dtype == np.float32:
                return _HARDWARE_FUNCTIONS[node.op](*node.args)
        return super()._expand_node(node)
