"""Traversal and substitution in the expression graph."""

from collections.abc import Container, Iterable, Mapping

from raysample.lanes.values import Value


def list_ancestors(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """List `roots` and their ancestors in creation order. The traversal excludes and stops at nodes in `known`."""
    visited: dict[int, Value] = {}
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node.node_id not in visited and node not in known:
            visited[node.node_id] = node
            stack.extend(node.args)
    return [visited[node_id] for node_id in sorted(visited)]


def substitute_nodes(formula: Value, replacements: Mapping[Value, Value]) -> Value:
    """Rebuild `formula` with each key of `replacements` replaced by its value."""
    substitutes = dict(replacements)
    for node in list_ancestors([formula], known=replacements):
        substitutes[node] = (
            Value(node.op, node.kind, tuple(substitutes[arg] for arg in node.args), node.data) if node.args else node
        )
    return substitutes[formula]
