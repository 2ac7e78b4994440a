"""Displacements, angles and torsions of lane vectors, each with an optimised analytic derivative."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from raysample.lanes import FUNCTIONS, Operand, Value, arc_over_sine, as_value, attach_gradient, maximum, rsqrt, where

Vector = Sequence[Value]
# For collinear points, prevent NaN and forces dominated by rounding error.
_MIN_SQUARED_NORM, _MIN_SQUARED_SINE = 1e-24, 1e-7


def compute_displacement(start: Vector, end: Vector) -> list[Value]:
    return [b - a for a, b in zip(start[:3], end[:3], strict=True)]


def dot(a: Vector, b: Vector) -> Value:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Vector, b: Vector) -> list[Value]:
    return [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]


def scale_vector(factor: Operand, a: Vector) -> list[Value]:
    return [component * factor for component in a]


def combine_vectors(s: Operand, a: Vector, t: Operand, b: Vector) -> list[Value]:
    """s a + t b."""
    return [p * s + q * t for p, q in zip(a, b, strict=True)]


def attach_radial_gradient(value: Value, delta: Vector, derivative_over_r: Operand) -> Value:
    """Attach a gradient to `value`, a function of the length r of `delta`."""
    return attach_gradient(value, delta, lambda adjoint: scale_vector(adjoint * derivative_over_r, delta))


def compute_squared_distance(start: Vector, end: Vector) -> Value:
    delta = compute_displacement(start, end)
    return attach_radial_gradient(dot(delta, delta), delta, 2.0)


class BondAngle(NamedTuple):
    radians: Value  # the deviation from the rest angle
    radians_over_sine: Value  # the deviation divided by the sine of the angle
    inverse_sine: Value
    attach_gradient: Callable[[Value, Value], Value]  # takes a function's value and its derivative / sine


def compute_bond_angle(first: Vector, apex: Vector, last: Vector, rest_angle: Operand = 0.0) -> BondAngle:
    """Compute the angle at `apex`. `radians_over_sine` stays finite if `rest_angle` is pi."""
    a, b = compute_displacement(apex, first), compute_displacement(apex, last)
    aa, bb = dot(a, a), dot(b, b)
    norm = rsqrt(aa * bb)
    cos = dot(a, b) * norm
    squared_sine = maximum(1.0 - cos * cos, _MIN_SQUARED_SINE)
    inverse_sine, ratio = rsqrt(squared_sine), arc_over_sine(abs(cos))
    over_sine = where(cos < 0, math.pi - rest_angle, -rest_angle) * inverse_sine + where(cos < 0, -ratio, ratio)
    # Compute -gradient(cos) / norm separately, since it does not depend on the arc cosine.
    grad_a, grad_b = combine_vectors(cos * norm * bb, a, -1.0, b), combine_vectors(cos * norm * aa, b, -1.0, a)

    def attach_angle_gradient(value: Value, derivative_over_sine: Value) -> Value:
        return attach_gradient(
            value, [*a, *b], lambda adjoint: scale_vector(adjoint * norm * derivative_over_sine, grad_a + grad_b)
        )

    return BondAngle(over_sine * (squared_sine * inverse_sine), over_sine, inverse_sine, attach_angle_gradient)


class Torsion(NamedTuple):
    cos: Value
    sin: Value
    gradient_node: Value  # zero, with the gradient of the angle

    def attach_gradient(self, value: Value, derivative: Operand) -> Value:
        """Attach a gradient to `value`, a function of the angle with the given `derivative`."""
        return attach_gradient(value, [self.gradient_node], lambda adjoint: [adjoint * derivative])

    @property
    def radians(self) -> Value:
        """The angle in [-pi, pi], with the IUPAC sign convention."""
        return self.attach_gradient(FUNCTIONS["atan2"](self.sin, self.cos), 1.0)


def compute_torsion(first: Vector, second: Vector, third: Vector, last: Vector) -> Torsion:
    """Compute a dihedral with the gradient of Blondel and Karplus, which is not singular at 0 and 180 degrees."""
    a, b, c = (
        compute_displacement(first, second),
        compute_displacement(second, third),
        compute_displacement(third, last),
    )
    m, n = cross(a, b), cross(b, c)
    bb, mm, nn = dot(b, b), dot(m, m), dot(n, n)
    inverse_length, norm = rsqrt(bb), rsqrt(maximum(mm * nn, _MIN_SQUARED_NORM))
    sine_scale = bb * inverse_length * norm

    def backpropagate(adjoint: Value) -> list[Value]:
        scale, projector = adjoint * sine_scale * norm, scale_vector(-inverse_length * inverse_length, b)
        grad_a, grad_c = scale_vector(scale * nn, m), scale_vector(scale * mm, n)
        return [*grad_a, *combine_vectors(dot(a, projector), grad_a, dot(c, projector), grad_c), *grad_c]

    return Torsion(
        dot(m, n) * norm, dot(a, n) * sine_scale, attach_gradient(as_value(0.0), [*a, *b, *c], backpropagate)
    )
