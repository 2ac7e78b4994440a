"""One number per walker: the type in which every kernel is written, once, for SIMD lanes and for CUDA.

Kernel code is ordinary Python over `Value`s, with `where` in place of branches. Running it records a `Program`,
which `lanes.kernel` hands to numba as one intrinsic. Importing this package does not import numba.
"""

from raysample.lanes.derivatives import gradient
from raysample.lanes.evaluation import evaluate
from raysample.lanes.program import Local, PerWalker, Program, Sums, Table, any_lane, each, first_lane, repeat, when
from raysample.lanes.streams import Streams, seed_streams
from raysample.lanes.values import (
    FUNCTIONS,
    Kind,
    Operand,
    Value,
    ancestry,
    as_value,
    clip,
    cos,
    exp,
    floor,
    frozen,
    log,
    maximum,
    minimum,
    parameter,
    rint,
    sin,
    sqrt,
    total,
    variable,
    where,
)

__all__ = [
    "FUNCTIONS",
    "Kind",
    "Local",
    "Operand",
    "PerWalker",
    "Program",
    "Streams",
    "Sums",
    "Table",
    "Value",
    "ancestry",
    "any_lane",
    "as_value",
    "clip",
    "cos",
    "each",
    "evaluate",
    "exp",
    "first_lane",
    "floor",
    "frozen",
    "gradient",
    "log",
    "maximum",
    "minimum",
    "parameter",
    "repeat",
    "rint",
    "seed_streams",
    "sin",
    "sqrt",
    "total",
    "variable",
    "when",
    "where",
]
