"""The per-walker number type. A `Value` is an immutable node of an expression graph."""

import enum
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

type Operand = Value | float


class Kind(enum.IntEnum):
    """The element type of a value. Mixed arithmetic promotes to the higher kind."""

    BOOL = 0
    BYTE = 1
    INT = 2  # 32 bits, wrapping
    BITS = 3  # an integer as wide as REAL
    REAL = 4  # single or double precision, chosen when the kernel is compiled


# The reference implementation of each op, for constant folding and `evaluate_values`. Compiled code must agree with it.
REFERENCE_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt_normal": np.sqrt,
    "reciprocal": lambda x: np.divide(1.0, x),
    "exp": np.exp,
    "log": np.log,
    "log_normal": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sinh": np.sinh,
    "atan2": np.arctan2,
    "arc_over_sine": lambda cosine: 1 / np.sinc(np.arccos(np.minimum(cosine, 1.0)) / np.pi),
    "pow": np.power,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": lambda x, y: np.where(x < y, y, x),
    "min": lambda x, y: np.where(y < x, y, x),
    "where": np.where,
    "frozen": np.asarray,
    "with_slopes": lambda value, *inputs: value,
}
_COMPARISONS = ("<", "<=", "==", "!=")
_MAX_EXPANDED_POWER = 64
_node_ids = itertools.count()
_value_budget: ContextVar[Iterator[int] | None] = ContextVar("value_budget", default=None)


class ValueLimitExceeded(BaseException):
    """Derives from BaseException, so that `except Exception` in a user's function does not catch it."""


@contextmanager
def limit_value_count(max_count: int) -> Iterator[None]:
    """Raise `ValueLimitExceeded` in this thread if it creates more than `max_count` values."""
    token = _value_budget.set(iter(range(max_count, 0, -1)))
    try:
        yield
    finally:
        _value_budget.reset(token)


class Value:
    """One number per walker. Unless `is_varying`, it is equal in all walkers, and can be an index or a loop count."""

    __slots__ = ("args", "data", "is_varying", "kind", "node_id", "op")

    def __init__(
        self, op: str, kind: Kind, args: tuple[Value, ...] = (), data: Any = None, varying: bool | None = None
    ) -> None:
        self.op, self.kind, self.args, self.data = op, kind, args, data
        self.is_varying: bool = any(arg.is_varying for arg in args) if varying is None else varying
        self.node_id = next(_node_ids)
        if (budget := _value_budget.get()) and not next(budget, 0):
            raise ValueLimitExceeded

    def is_constant(self, number: float) -> bool:
        return self.op == "constant" and bool(self.data == number)

    def cast_to(self, kind: Kind) -> Value:
        """Convert to `kind`. Conversion from a real to an integer truncates."""
        if kind == self.kind:
            return self
        return constant(self.data, kind) if self.op == "constant" else Value("convert", kind, (self,))

    def __bool__(self) -> bool:
        raise TypeError(
            "a per-walker value cannot be a branch condition; use np.where(condition, a, b), np.minimum or np.maximum"
        )

    def __float__(self) -> float:
        raise TypeError(
            "a per-walker value cannot be converted to float: use numpy's functions instead of math's, and allocate "
            "output arrays with np.zeros_like(x)"
        )

    def __hash__(self) -> int:
        return self.node_id

    def __add__(self, other: Operand) -> Value:
        return _apply_binary_op("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _apply_binary_op("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _apply_binary_op("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _apply_binary_op("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _apply_binary_op("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _apply_binary_op("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _apply_binary_op("div", self.cast_to(Kind.REAL), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _apply_binary_op("div", other, self.cast_to(Kind.REAL))

    def __pow__(self, other: Operand) -> Value:
        return _compute_power(self, other) if _is_operand(other) else NotImplemented

    def __rpow__(self, other: Operand) -> Value:
        return _compute_power(other, self)

    def __mod__(self, other: Operand) -> Value:
        quotient = floor(self / other)
        dividend, divisor = _unify_kinds(self, other)
        remainder = self - other * quotient.cast_to(dividend.kind)
        if dividend.kind == Kind.REAL:
            return remainder
        # The quotient is rounded, and 41 * (1 / 41) is below 1 in single precision.
        return where(abs(remainder) < abs(divisor), remainder, remainder - divisor)

    def __neg__(self) -> Value:
        return self.args[0] if self.op == "neg" else apply_op("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply_op("abs", self) if self.kind == Kind.REAL else maximum(self, -self)

    def __lt__(self, other: Operand) -> Value:
        return _apply_binary_op("<", self, other)

    def __le__(self, other: Operand) -> Value:
        return _apply_binary_op("<=", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _apply_binary_op("<", other, self)

    def __ge__(self, other: Operand) -> Value:
        return _apply_binary_op("<=", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _apply_binary_op("==", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _apply_binary_op("!=", self, other)

    def __and__(self, other: Operand) -> Value:
        return _apply_binary_op("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _apply_binary_op("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _apply_binary_op("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ (True if self.kind == Kind.BOOL else -1)

    def __lshift__(self, bit_count: int) -> Value:
        return _apply_binary_op("shl", self, bit_count)

    def __rshift__(self, bit_count: int) -> Value:
        """A logical shift, which fills the high bits with zeros."""
        return _apply_binary_op("lshr", self, bit_count)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        """Expose the ufuncs as methods: on an object array, `np.exp` calls each element's `exp`."""
        from raysample.lanes.numpy_support import UFUNCS

        if name not in UFUNCS:
            raise AttributeError(name)
        return lambda *others: UFUNCS[name](self, *others)

    def __array_ufunc__(self, *args: Any, **options: Any) -> Any:
        from raysample.lanes.numpy_support import apply_ufunc

        return apply_ufunc(*args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        from raysample.lanes.numpy_support import apply_function

        return apply_function(function, args, options)


def constant(number: Any, kind: Kind) -> Value:
    cast = {Kind.BOOL: bool, Kind.REAL: float}.get(kind, int)
    return Value("constant", kind, data=cast(number))


def parameter(number: float, kind: Kind = Kind.REAL) -> Value:
    """Create a value that is passed at run time, so that changing `number` does not recompile the kernel."""
    return Value("parameter", kind, data=constant(number, kind).data)


def variable() -> Value:
    """Create a free real variable, for `gradient` and `evaluate_values` outside a kernel."""
    return Value("variable", Kind.REAL, varying=True)


def as_value(operand: Operand, kind: Kind = Kind.REAL) -> Value:
    return operand.cast_to(kind) if isinstance(operand, Value) else constant(operand, kind)


def _is_operand(candidate: object) -> bool:
    return isinstance(candidate, Value | numbers.Real | np.bool_)


def _unify_kinds(*operands: Operand) -> tuple[Value, ...]:
    """Cast `operands` to a common kind. A Python integer takes the other operands' kind, and does not widen them."""
    kinds = [operand.kind for operand in operands if isinstance(operand, Value)]
    for operand in operands:
        if not isinstance(operand, Value | numbers.Integral | np.bool_):
            kinds.append(Kind.REAL)
        elif not isinstance(operand, Value | bool | np.bool_) and max(kinds, default=Kind.BOOL) == Kind.BOOL:
            kinds.append(Kind.INT)
    return tuple(as_value(operand, max(kinds, default=Kind.BOOL)) for operand in operands)


def apply_op(op: str, *args: Value) -> Value:
    kind = Kind.BOOL if op in _COMPARISONS else args[-1].kind
    if op in REFERENCE_OPS and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(REFERENCE_OPS[op](*(arg.data for arg in args)), kind)
    return Value(op, kind, args)


def _apply_binary_op(op: str, left: Operand, right: Operand) -> Value:
    if isinstance(left, Value) and isinstance(right, Value) and left.kind == right.kind:  # fast path
        x, y = left, right
    elif _is_operand(left) and _is_operand(right):
        x, y = _unify_kinds(left, right)
    else:
        return NotImplemented  # type: ignore[no-any-return]
    if x.kind == Kind.BOOL and op in ("add", "sub", "mul"):
        x, y = x.cast_to(Kind.INT), y.cast_to(Kind.INT)
    if (op in ("add", "sub") and y.is_constant(0)) or (op in ("mul", "div") and y.is_constant(1)):
        return x
    if (op == "add" and x.is_constant(0)) or (op == "mul" and x.is_constant(1)):
        return y
    if op == "mul" and (x.is_constant(0) or y.is_constant(0)):
        return constant(0, x.kind)
    if op == "div" and x.op != "constant" and not y.is_varying:
        return x * apply_op("div", constant(1, Kind.REAL), y)
    return apply_op(op, x, y)


def _compute_power(base: Operand, exponent: Operand) -> Value:
    x, n = as_value(base), as_value(exponent)
    if x.op == "constant" or n.op != "constant" or not abs(n.data) <= _MAX_EXPANDED_POWER or 2 * n.data % 1:
        return apply_op("pow", x, n)
    if n.data < 0:
        return _compute_power(1.0 / x, -n.data)
    if n.data % 1:
        return _compute_power(x, n.data - 0.5) * sqrt(x)
    if n.data < 2:
        return x if n.data else constant(1, Kind.REAL)
    half_power = _compute_power(x, n.data // 2)
    return half_power * half_power * x if n.data % 2 else half_power * half_power


def _make_unary_op(op: str) -> Callable[[Operand], Value]:
    return lambda x: apply_op(op, as_value(x))


sqrt, exp, log, sin, cos = map(_make_unary_op, ("sqrt", "exp", "log", "sin", "cos"))
sinh, tanh, floor, rint = map(_make_unary_op, ("sinh", "tanh", "floor", "rint"))
# Faster than 1 / sqrt, log, sqrt and 1 / x, but valid only for positive, finite, normal x (`sqrt_normal` also for 0).
rsqrt, log_normal, sqrt_normal, reciprocal = map(_make_unary_op, ("rsqrt", "log_normal", "sqrt_normal", "reciprocal"))
arc_over_sine = _make_unary_op("arc_over_sine")  # angle / sin(angle), from cos(angle) in [0, 1]


def atan2(y: Operand, x: Operand) -> Value:
    return apply_op("atan2", as_value(y), as_value(x))


def stop_gradient(x: Value) -> Value:
    """Return `x`, which `gradient` then treats as a constant."""
    return apply_op("frozen", x)


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    mask, (x, y) = as_value(condition, Kind.BOOL), _unify_kinds(if_true, if_false)
    if mask.op == "constant":
        return x if mask.data else y
    return apply_op("where", mask, x, y)


def maximum(x: Operand, y: Operand) -> Value:
    """Return the larger operand, or `x` if either is NaN."""
    return apply_op("max", *_unify_kinds(x, y))


def minimum(x: Operand, y: Operand) -> Value:
    """Return the smaller operand, or `x` if either is NaN."""
    return apply_op("min", *_unify_kinds(x, y))


def clip(x: Operand, low: Operand, high: Operand) -> Value:
    """Clamp `x` to [low, high]. NaN gives `low`, so the result is always safe as an index."""
    return minimum(high, maximum(low, x))


def sum_terms(terms: Iterable[Operand]) -> Value:
    """Sum `terms` pairwise, which shortens the dependency chain and reduces the rounding error."""
    sums = list(terms) or [0.0]
    while len(sums) > 1:
        sums = [a + b for a, b in zip(sums[::2], sums[1::2], strict=False)] + sums[len(sums) // 2 * 2 :]
    return sums[0] if isinstance(sums[0], Value) else as_value(sums[0])
