"""Detects terms of the same form in a user's energy, such as pair potentials, bonds and Gaussians."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raysample.lanes import Kind, Value, evaluate_values, list_ancestors, parameter, substitute_nodes, sum_terms
from raysample.models.terms import Rows, Sites, Terms

_MIN_ENERGY_NODES = 400  # below this, unrolled code compiles quickly and keeps all values in registers
_MIN_TERM_COUNT = 8
_MAX_TERM_NODES, _MAX_TERM_COORDINATES = 1000, 64
_MAX_TERM_ADDENDS = 6  # addends with the same coordinates that are merged into one term
_MAX_RECOMPUTATION_RATIO = 3.0  # a loop recomputes the subexpressions that its terms share
_MAX_CACHED_CHANGE_RATE = 0.3  # a coordinate that changes less often between terms is cached in a register
_SIGNS = {"add": (1.0, 1.0), "sub": (1.0, -1.0), "neg": (-1.0,)}


class _Addend(NamedTuple):
    """A factor times a value, plus the constant that the user's expression adds to it.

    Kept together, they cancel per term, as in J - J cos(x). Two large sums would lose the difference to rounding.
    """

    factor: float
    constant: float


class _Term(NamedTuple):
    addends: Mapping[Value, _Addend]
    nodes: list[Value]  # the addends and their ancestors, in an order that depends only on the form

    @property
    def coefficients(self) -> list[float]:
        return [sum(term.constant for term in self.addends.values()), *(term.factor for term in self.addends.values())]

    @property
    def constants(self) -> list[Value]:
        return [node for node in self.nodes if not node.is_varying and node.kind == Kind.REAL]

    @property
    def symbols(self) -> list[Value]:
        return [node for node in self.nodes if node.op == "variable"]


def split_like_terms(energy: Value, symbols: Sequence[Value]) -> tuple[list[Terms], Value]:
    """Split `energy` into sums that loop over a field of the coordinates, and the remainder."""
    nodes = list_ancestors([energy])
    if len(nodes) < _MIN_ENERGY_NODES:
        return [], energy
    constants = [node for node in nodes if not node.is_varying]
    literals = dict(zip(constants, map(float, evaluate_values(constants)), strict=True))
    addends, indices = _extract_addends(nodes, literals), {symbol: index for index, symbol in enumerate(symbols)}
    by_signature: dict[Hashable, list[_Term]] = defaultdict(list)
    for term in _group_addends(nodes, addends):
        by_signature[_compute_signature(term, literals)].append(term)
    groups = [terms for terms in by_signature.values() if _is_loop_profitable(terms)]
    looped_addends = {addend for terms in groups for term in terms for addend in term.addends}
    remainder = sum_terms(
        parameter(a) * addend + parameter(b) for addend, (a, b) in addends.items() if addend not in looped_addends
    )
    return [_tabulate_terms(terms, indices, literals) for terms in groups], remainder if groups else energy


def _list_linear_arguments(node: Value, literals: Mapping[Value, float]) -> list[tuple[Value, float]]:
    """List the arguments of `node` with their factors, or nothing if `node` is not linear in them."""
    if node.op == "mul" and node.args[0].is_varying != node.args[1].is_varying:
        constant, varying = sorted(node.args, key=lambda arg: arg.is_varying)
        return [(varying, literals[constant])]
    return list(zip(node.args, _SIGNS.get(node.op, ()), strict=False)) if node.is_varying else []


def _extract_addends(nodes: Sequence[Value], literals: Mapping[Value, float]) -> dict[Value, _Addend]:
    """Expand the last of `nodes` as a linear combination, with the addends in creation order."""
    linear_args = {node: _list_linear_arguments(node, literals) for node in nodes}
    last_addend: dict[Value, Value] = {}
    for node in nodes:
        candidates = (last_addend[arg] for arg, _ in linear_args[node] if arg.is_varying)
        last_addend[node] = max(candidates, key=lambda addend: addend.node_id, default=node)
    factors, constants = defaultdict(float, {nodes[-1]: 1.0}), defaultdict[Value, float](float)
    for node in reversed(nodes):
        if linear_args[node] and node in factors:
            factor = factors.pop(node)
            for arg, weight in linear_args[node]:
                if arg.is_varying:
                    factors[arg] += factor * weight
                else:
                    constants[last_addend[node]] += factor * weight * literals[arg]
    return {node: _Addend(factors[node], constants[node]) for node in nodes if node in factors}


def _group_addends(nodes: Sequence[Value], addends: Mapping[Value, _Addend]) -> Iterator[_Term]:
    """Merge addends with the same coordinates, such as a repulsion and an attraction, which share subexpressions."""
    inputs: dict[Value, frozenset[Value]] = {}  # omits nodes with more than `_MAX_TERM_COORDINATES` inputs
    for node in nodes:
        if all(arg in inputs for arg in node.args):
            symbols = frozenset([node] if node.op == "variable" else ()).union(*(inputs[arg] for arg in node.args))
            inputs |= {node: symbols} if len(symbols) <= _MAX_TERM_COORDINATES else {}
    by_inputs = defaultdict(list)
    for addend in addends:
        if inputs.get(addend):
            by_inputs[inputs[addend]].append(addend)
    for group in by_inputs.values():
        for members in [group] if len(group) <= _MAX_TERM_ADDENDS else [[member] for member in group]:
            visited: dict[Value, None] = {}
            stack = list(members)
            while stack and len(visited) < _MAX_TERM_NODES:
                if (node := stack.pop()) not in visited:
                    visited[node] = None
                    stack.extend(node.args * node.is_varying)
            if not stack:
                yield _Term({member: addends[member] for member in members}, list(visited))


def _compute_signature(term: _Term, literals: Mapping[Value, float]) -> Hashable:
    """The signature is equal for terms that differ only in their coordinates and real constants."""
    order = {node: index for index, node in enumerate(term.nodes)}

    def encode_node(node: Value) -> Hashable:
        if node.is_varying:
            return node.op, node.kind, *(order[arg] for arg in node.args)
        return None if node.kind == Kind.REAL else (node.kind, literals[node])

    return tuple(order[addend] for addend in term.addends), *map(encode_node, term.nodes)


def _is_loop_profitable(terms: Sequence[_Term]) -> bool:
    operations = [node for term in terms for node in term.nodes if node.is_varying and node.args]
    return len(terms) >= _MIN_TERM_COUNT and len(operations) <= _MAX_RECOMPUTATION_RATIO * len(set(operations))


def _tabulate_terms(terms: Sequence[_Term], indices: Mapping[Value, int], literals: Mapping[Value, float]) -> Terms:
    template = terms[0]
    coordinates = np.array([[indices[symbol] for symbol in term.symbols] for term in terms])
    change_rates = (coordinates[1:] != coordinates[:-1]).mean(0)
    slots = np.argsort(change_rates, kind="stable")
    table = np.array([[*(literals[node] for node in term.constants), *term.coefficients] for term in terms])
    is_varying = (table != table[0]).any(0)
    columns, column_indices = np.unique(table[:, is_varying], axis=1, return_inverse=True)

    def compute_term(sites: Sites, row: list[Value]) -> Value:
        next_columns = iter(column_indices.ravel())
        defaults = [*template.constants, *map(parameter, template.coefficients)]
        values = [
            row[next(next_columns)] if in_table else default
            for in_table, default in zip(is_varying, defaults, strict=True)
        ]
        bindings = {template.symbols[slot]: site[0] for slot, site in zip(slots, sites, strict=True)}
        bindings |= dict(zip(template.constants, values, strict=False))
        constant, *factors = values[len(template.constants) :]
        return constant + sum_terms(
            a * substitute_nodes(addend, bindings) for a, addend in zip(factors, template.addends, strict=True)
        )

    cached_count = min(int((change_rates < _MAX_CACHED_CHANGE_RATE).sum()), len(slots) - 1)
    return Terms(Rows(coordinates[:, slots], columns, cached_count), compute_term)
