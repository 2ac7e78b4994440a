"""Ratios and logarithms of sums of exponentials, evaluated without overflow or underflow.

Subtracting the largest exponent from all exponents (the log-sum-exp shift) changes neither the result nor its gradient.
Without it, a path CV is 0/0 far from its path, and the gradient of a steep logistic function is 0 * inf.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from raysample.lanes import Value, as_value, exp, list_ancestors, log, maximum, stop_gradient, sum_terms

_MAX_VISITED_NODES = 20_000  # bounds the search in a graph with shared subexpressions
_MAX_SEARCH_DEPTH = 64


class _Term(NamedTuple):
    """coefficient * exp(exponent)."""

    coefficient: Value
    exponent: Value


def _expand_terms(root: Value) -> list[_Term]:
    """Return the terms that sum to `root`, or [] unless each is a constant or has an exponential factor."""
    node_budget = iter(range(_MAX_VISITED_NODES, 0, -1))

    def expand_node(node: Value, depth: int) -> list[_Term]:
        if depth > _MAX_SEARCH_DEPTH or not next(node_budget, 0):
            return []
        if not node.is_varying:
            return [_Term(node, as_value(0.0))]
        if node.op == "exp":
            return [_Term(as_value(1.0), node.args[0])]
        if node.op == "neg":
            return _scale_terms(expand_node(node.args[0], depth + 1), as_value(-1.0))
        if node.op == "add" and (left := expand_node(node.args[0], depth + 1)):
            right = expand_node(node.args[1], depth + 1)
            return right and left + right
        if node.op == "mul":
            for factor, other in (node.args, node.args[::-1]):
                if factor.is_varying and (terms := expand_node(factor, depth + 1)):
                    return _scale_terms(terms, other)
        return []

    return expand_node(root, 0)


def _scale_terms(terms: Sequence[_Term], factor: Value) -> list[_Term]:
    return [_Term(term.coefficient * factor, term.exponent) for term in terms]


def _find_shift(terms: Sequence[_Term]) -> Value:
    return stop_gradient(reduce(maximum, (term.exponent for term in terms)))


def _sum_shifted(terms: Sequence[_Term], shift: Value) -> Value:
    return sum_terms(term.coefficient * exp(term.exponent - shift) for term in terms)


def compute_ratio(numerator: Value, denominator: Value) -> Value:
    if len(denominator_terms := _expand_terms(denominator)) < 2:
        return numerator / denominator
    shift = _find_shift(denominator_terms)
    numerator_terms = _expand_terms(numerator) or [_Term(numerator, as_value(0.0))]
    return _sum_shifted(numerator_terms, shift) / _sum_shifted(denominator_terms, shift)


def compute_logarithm(argument: Value) -> Value:
    if len(terms := _expand_terms(argument)) < 2:
        return log(argument)
    shift = _find_shift(terms)
    return shift + log(_sum_shifted(terms, shift))


class _FrozenNodes:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Value) and node.op == "frozen"


def list_effective_nodes(formula: Value) -> list[Value]:
    """List the ancestors of `formula` without the shifts, whose `max` operations cancel and so cause no kink."""
    return list_ancestors([formula], known=_FrozenNodes())
