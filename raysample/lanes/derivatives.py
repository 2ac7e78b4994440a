"""Reverse-mode differentiation, which computes the full gradient at a small multiple of the function's cost."""

from collections.abc import Callable, Sequence

from raysample.lanes.graph import list_ancestors
from raysample.lanes.values import Kind, Value, as_value, cos, log, sin, sqrt, sum_terms, where

# Each rule maps (result, its adjoint, *arguments) to the arguments' adjoints. Ops without a rule propagate no adjoint.
_ADJOINT_RULES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "add": lambda r, d, x, y: (d, d),
    "sub": lambda r, d, x, y: (d, -d),
    "mul": lambda r, d, x, y: (d * y, d * x),
    "div": lambda r, d, x, y: (d / y, -d * r * r if x.is_constant(1) else -(d / y) * r),
    "neg": lambda r, d, x: (-d,),
    "abs": lambda r, d, x: (where(x < 0, -d, d),),
    # The derivative is zero at the apex of a cone such as sqrt(x**2 + y**2), which is a likely initial position.
    "sqrt": lambda r, d, x: (where(r > 0, 0.5 * d / r, 0.0),),
    "rsqrt": lambda r, d, x: (-0.5 * d * (r * r * r),),
    "sqrt_normal": lambda r, d, x: (0.5 * d / r,),
    "reciprocal": lambda r, d, x: (-d * r * r,),
    "exp": lambda r, d, x: (d * r,),
    "log": lambda r, d, x: (d / x,),
    "sin": lambda r, d, x: (d * cos(x),),
    "cos": lambda r, d, x: (-d * sin(x),),
    "sinh": lambda r, d, x: (d * sqrt(1.0 + r * r),),
    "tanh": lambda r, d, x: (d * (1.0 - r * r),),
    "atan2": lambda r, d, y, x: (x * (d / (x * x + y * y)), -y * (d / (x * x + y * y))),
    "pow": lambda r, d, x, n: (d * n * x ** (n - 1.0), d * r * log(x)),
    "max": lambda r, d, x, y: (where(x < y, 0.0, d), where(x < y, d, 0.0)),
    "min": lambda r, d, x, y: (where(y < x, 0.0, d), where(y < x, d, 0.0)),
    "where": lambda r, d, mask, x, y: (None, where(mask, d, 0.0), where(mask, 0.0, d)),
    "with_slopes": lambda r, d, value, *inputs: (None, *r.data(d)),
}


def attach_gradient(value: Value, inputs: Sequence[Value], pull_back: Callable[[Value], Sequence[Value]]) -> Value:
    """Return `value` with a cheaper custom derivative: `pull_back` maps its adjoint to the adjoints of `inputs`."""
    return Value("with_slopes", Kind.REAL, (value, *inputs), pull_back, varying=True)


def gradient(output: Value, inputs: Sequence[Value]) -> list[Value]:
    """Return the derivative of `output` with respect to each of `inputs`."""
    active = set(inputs)
    nodes = list_ancestors([output], known=active)
    for node in nodes:
        if node.op in _ADJOINT_RULES and node.kind == Kind.REAL and any(arg in active for arg in node.args):
            active.add(node)
    adjoints = {output: as_value(1.0)}
    for node in reversed(nodes):
        if node in active and node in adjoints:
            for arg, contribution in zip(
                node.args, _ADJOINT_RULES[node.op](node, adjoints.pop(node), *node.args), strict=True
            ):
                if contribution is not None and arg in active:
                    adjoints[arg] = sum_terms([adjoints.get(arg, 0.0), contribution])
    return [adjoints.get(x, as_value(0.0)) for x in inputs]
