"""Elementary functions, accurate to a few ulp and built from arithmetic, because LLVM has no vector maths library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from raysample.lanes.values import (
    REFERENCE_OPS,
    Kind,
    Operand,
    Value,
    as_value,
    floor,
    maximum,
    minimum,
    rint,
    sqrt,
    where,
)

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")


@dataclass(frozen=True)
class Precision:
    """A floating-point format, and the number of terms that each series needs to reach its precision."""

    dtype: type[np.floating]
    exp_term_count: int
    log_term_count: int
    sin_term_count: int
    atan_term_count: int
    arc_term_count: int

    @property
    def mantissa_bits(self) -> int:
        return int(np.finfo(self.dtype).nmant)

    @property
    def exponent_bias(self) -> int:
        return int(np.finfo(self.dtype).maxexp) - 1

    def split_constant(self, number: Fraction, term_count: int) -> list[float]:
        """Split `number` into `term_count` floats, whose sum has `term_count` times the precision of one."""
        terms: list[float] = []
        for _ in range(term_count):
            terms.append(float(self.dtype(float(number - sum(map(Fraction, terms))))))
        return terms


PRECISIONS = {"single": Precision(np.float32, 7, 4, 6, 8, 9), "double": Precision(np.float64, 13, 10, 11, 20, 20)}


def _multiply_add(x: Operand, y: Operand, z: Operand) -> Value:
    return Value("fma", Kind.REAL, (as_value(x), as_value(y), as_value(z)))


def _to_bits(x: Value) -> Value:
    return Value("reinterpret", Kind.BITS, (x,))


def _from_bits(x: Value) -> Value:
    return Value("reinterpret", Kind.REAL, (x,))


def _sum_series(x: Value, coefficients: Sequence[Operand]) -> Value:
    result = as_value(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _reduce_range(precision: Precision, x: Value, multiples: Value, unit: Fraction, term_count: int) -> Value:
    """Compute x - multiples * unit without rounding the product (Cody-Waite range reduction)."""
    for term in precision.split_constant(unit, term_count):
        x = _multiply_add(multiples, -term, x)
    return x


def _expand_exp(precision: Precision, x: Value) -> Value:
    """Results below twice the smallest normal number are flushed to zero."""
    # At these bounds the exponent field is all zeros or all ones, which gives 0 and infinity without a special case.
    x = minimum(maximum(x, (1 - precision.exponent_bias) * math.log(2)), (precision.exponent_bias + 2) * math.log(2))
    # Adding `rounding_offset` leaves the rounded integer in the low bits of the mantissa.
    rounding_offset = 1.5 * 2.0**precision.mantissa_bits + precision.exponent_bias - 1
    shifted = _multiply_add(x, 1 / math.log(2), rounding_offset)
    remainder = _reduce_range(precision, x, shifted - rounding_offset, _LN2, 2)
    half_scale = _from_bits(_to_bits(shifted) << precision.mantissa_bits)
    return _sum_series(remainder, [2 / math.factorial(k) for k in range(precision.exp_term_count)]) * half_scale


def _expand_log_normal(precision: Precision, x: Value) -> Value:
    """Compute log(x) for a positive, normal `x`."""
    sqrt_half_bits = int(np.array(math.sqrt(0.5), precision.dtype).view(f"i{np.dtype(precision.dtype).itemsize}"))
    shifted = _to_bits(x) + ((precision.exponent_bias << precision.mantissa_bits) - sqrt_half_bits)
    mantissa = _from_bits((shifted & ((1 << precision.mantissa_bits) - 1)) + sqrt_half_bits)
    exponent = ((shifted >> precision.mantissa_bits).cast_to(Kind.INT) - precision.exponent_bias).cast_to(Kind.REAL)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent * math.log(2) + s * _sum_series(s * s, [2 / (2 * k + 1) for k in range(precision.log_term_count)])


def _expand_log(precision: Precision, x: Value) -> Value:
    fallback = where(x < 0, math.nan, where(x < 1, -math.inf, x))
    return where(
        (x >= float(np.finfo(precision.dtype).tiny)) & (x < math.inf), _expand_log_normal(precision, x), fallback
    )


def _compute_sine(precision: Precision, angle: Value, half_turns: Value) -> Value:
    """Compute sin(angle + half_turns * pi), for abs(angle) <= pi / 2."""
    square = angle * angle
    series = _sum_series(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, precision.sin_term_count)])
    sign = _to_bits(half_turns + 1.5 * 2.0**precision.mantissa_bits) << (8 * np.dtype(precision.dtype).itemsize - 1)
    return _from_bits(_to_bits(angle + angle * square * series) ^ sign)


def _expand_sin(precision: Precision, x: Value) -> Value:
    half_turns = rint(x * (1 / math.pi))
    return _compute_sine(precision, _reduce_range(precision, x, half_turns, _PI, 3), half_turns)


def _expand_cos(precision: Precision, x: Value) -> Value:
    half_turns = floor(x * (1 / math.pi))
    return _compute_sine(precision, _reduce_range(precision, x, half_turns + 0.5, _PI, 3), half_turns + 1.0)


def _expand_sin_half_turns(precision: Precision, x: Value) -> Value:
    nearest_integer = rint(x)
    return _compute_sine(precision, (x - nearest_integer) * math.pi, nearest_integer)


def _expand_sinh(precision: Precision, x: Value) -> Value:
    series = x * _sum_series(x * x, [1 / math.factorial(2 * k + 1) for k in range(precision.sin_term_count)])
    exponential = _expand_exp(precision, abs(x))
    magnitude = 0.5 * exponential - 0.5 / exponential
    return where(abs(x) < 1, series, where(x < 0, -magnitude, magnitude))


def _expand_tanh(precision: Precision, x: Value) -> Value:
    x = minimum(maximum(x, -20.0), 20.0)
    exponential = _expand_exp(precision, abs(x))
    return _expand_sinh(precision, x) / (0.5 * exponential + 0.5 / exponential)


def _expand_atan2(precision: Precision, y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    is_shifted = small > large * math.tan(math.pi / 8)
    t = where(is_shifted, small - large, small) / where(is_shifted, small + large, where(large == 0, 1.0, large))
    angle = t * _sum_series(t * t, [(-1) ** k / (2 * k + 1) for k in range(precision.atan_term_count)])
    angle = where(is_shifted, angle + math.pi / 4, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, -angle, angle)


def _expand_arc_over_sine(precision: Precision, cosine: Value) -> Value:
    """Evaluate a Chebyshev fit by Estrin's scheme, because its latency delays a molecule's angle terms."""
    fit = np.polynomial.chebyshev.chebinterpolate(
        lambda u: REFERENCE_OPS["arc_over_sine"]((u + 1) / 2), precision.arc_term_count - 1
    )
    terms, power = list(map(as_value, np.polynomial.chebyshev.cheb2poly(fit))), 2.0 * cosine - 1.0
    while len(terms) > 1:
        terms, power = [_sum_series(power, terms[i : i + 2]) for i in range(0, len(terms), 2)], power * power
    return terms[0]


def _expand_pow(precision: Precision, x: Value, n: Value) -> Value:
    """The error grows with the logarithm of the result."""
    magnitude = where(n == 0, 1.0, _expand_exp(precision, n * _expand_log(precision, abs(x))))
    negative_base_result = where(rint(n) != n, math.nan, where(rint(0.5 * n) != 0.5 * n, -magnitude, magnitude))
    return where(x < 0, negative_base_result, magnitude)


EXPANSIONS: dict[str, Callable[..., Value]] = {
    "exp": _expand_exp,
    "log": _expand_log,
    "log_normal": _expand_log_normal,
    "sin": _expand_sin,
    "cos": _expand_cos,
    "sin_half_turns": _expand_sin_half_turns,
    "sinh": _expand_sinh,
    "tanh": _expand_tanh,
    "atan2": _expand_atan2,
    "arc_over_sine": _expand_arc_over_sine,
    "pow": _expand_pow,
    "sqrt_normal": lambda precision, x: sqrt(x),
    "reciprocal": lambda precision, x: 1.0 / x,
    "frozen": lambda precision, x: x,
    "with_slopes": lambda precision, value, *inputs: value,
    "max": lambda precision, x, y: where(x < y, y, x),
    "min": lambda precision, x, y: where(y < x, y, x),
}
