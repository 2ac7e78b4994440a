"""Evaluation of values with numpy in double precision, for checks that should not wait for compilation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raysample.arrays import Array
from raysample.lanes.derivatives import attach_gradient
from raysample.lanes.graph import list_ancestors
from raysample.lanes.values import REFERENCE_OPS, Kind, Value

_DTYPES = {Kind.BOOL: np.bool_, Kind.REAL: np.float64}


def call_external(function: Callable[[Array, bool], tuple[Array, Array]], inputs: Sequence[Value]) -> Value:
    """Wrap `function` as a value that only `evaluate_values` can compute.

    `function` takes rows of `inputs` and a flag that requests gradients. It returns its values and its gradients.
    """
    call = Value("call", Kind.REAL, tuple(inputs), function)

    def get_result(column: int) -> Value:
        return Value("result", Kind.REAL, (call,), column)

    return attach_gradient(
        get_result(0), inputs, lambda adjoint: [adjoint * get_result(1 + i) for i in range(len(inputs))]
    )


def evaluate_values(
    outputs: Sequence[Value], inputs: Mapping[Value, Any] | None = None, tables: Mapping[str, Array] | None = None
) -> list[Array]:
    """Evaluate `outputs`, given the variables' values in `inputs` and the tables' contents in `tables`."""
    cache: dict[Value, Any] = dict(inputs or {})
    shape = np.broadcast_shapes(*(np.shape(array) for array in cache.values()))
    nodes = list_ancestors(outputs, cache)
    gradient_calls = {node.args[0] for node in nodes if node.op == "result" and node.data}
    with np.errstate(all="ignore"):
        for node in nodes:
            args = [cache[arg] for arg in node.args]
            if node.op in ("constant", "parameter"):
                cache[node] = node.data
            elif node.op == "convert":
                cache[node] = np.asarray(args[0]).astype(_DTYPES.get(node.kind, np.int64))
            elif node.op == "call":
                rows = np.stack([np.broadcast_to(arg, shape).ravel() for arg in args], 1)
                cache[node] = np.column_stack(node.data(rows, node in gradient_calls)).T.reshape(1 + len(args), *shape)
            elif node.op == "result":
                cache[node] = args[0][node.data]
            elif node.op == "gather":
                cache[node] = args[0]
            elif node.op in ("lookup", "column"):
                table = (tables or {})[node.data[0].name]
                cache[node] = table.reshape(len(table), -1)[args[0], node.data[1]]
            else:
                cache[node] = REFERENCE_OPS[node.op](*args)
    return [np.broadcast_to(cache[output], shape) for output in outputs]
