"""A program as a flat list of primitive instructions, which is both the compiler's input and the cache key."""

from collections import ChainMap
from typing import Any, NamedTuple

from raysample.lanes.graph import list_ancestors
from raysample.lanes.maths import EXPANSIONS, Precision
from raysample.lanes.program import Buffer, Program
from raysample.lanes.values import Kind, Value

_ORDERED_OPS = ("load", "loop", "parallel", "allocate", "walkers")
SCOPE_OPS = ("loop", "parallel", "if", "concurrent")  # each opens a scope that an "end" closes


class Instruction(NamedTuple):
    op: str
    kind: Kind
    is_varying: bool
    args: tuple[int, ...]  # indices of earlier instructions
    data: Any


class InstructionList:
    """Schedules each value once, before the first statement that uses it, and eliminates unused values."""

    def __init__(self, program: Program, precision: Precision) -> None:
        self.precision = precision
        self.instructions: list[Instruction] = []
        self.buffers = dict(program.buffers)
        self.parameters: dict[Kind, list[float]] = {}
        self._parameter_indices: dict[Value, int] = {}
        # An instruction index is valid only inside the loop or branch that contains it, so each scope has its own map.
        self._indices: ChainMap[Any, int] = ChainMap()
        for statement in program.statements:
            if statement.op == "end":
                self._indices = self._indices.parents
            args = tuple(self._schedule_value(arg) for arg in statement.args)
            if statement.op in SCOPE_OPS:
                self._indices = self._indices.new_child()
            self._indices[statement] = len(self.instructions)
            self.instructions.append(
                Instruction(statement.op, statement.kind, statement.is_varying, args, statement.data)
            )

    def _schedule_value(self, root: Value) -> int:
        for node in list_ancestors([root], known=self._indices):
            if node.op in _ORDERED_OPS:
                raise ValueError(f"the result of a {node.op!r} is used outside the loop or branch that defines it")
            if (expansion := self._expand_node(node)) is not None:
                self._indices[node] = self._schedule_value(expansion)
            else:
                args = tuple(self._indices[arg] for arg in node.args)
                instruction = Instruction(node.op, node.kind, node.is_varying, args, node.data)
                if instruction not in self._indices:
                    self._indices[instruction] = len(self.instructions)
                    self.instructions.append(instruction)
                self._indices[node] = self._indices[instruction]
        return self._indices[root]

    def _expand_node(self, node: Value) -> Value | None:
        """Return `node` in terms of more primitive operations, or None if it is primitive."""
        if node.op in EXPANSIONS:
            return EXPANSIONS[node.op](self.precision, *node.args)
        return self._load_parameter(node) if node.op == "parameter" else None

    def _load_parameter(self, node: Value) -> Value:
        parameters = self.parameters.setdefault(node.kind, [])
        if node not in self._parameter_indices:
            self._parameter_indices[node] = len(parameters)
            parameters.append(node.data)
        name = get_parameter_buffer_name(node.kind)
        buffer = self.buffers.setdefault(name, Buffer(name, "table", node.kind, 1))
        return Value(
            "lookup", node.kind, (Value("constant", Kind.INT, data=self._parameter_indices[node]),), (buffer, 0)
        )


def get_parameter_buffer_name(kind: Kind) -> str:
    return f"parameters_{kind.name.lower()}"
