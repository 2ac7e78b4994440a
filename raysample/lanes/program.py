"""The ordered statements of a kernel: memory accesses, loops and branches."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from raysample.arrays import Array
from raysample.lanes.values import Kind, Operand, Value, as_value, parameter

type Index = Value | int
_program: ContextVar[Program] = ContextVar("program")


@dataclass(frozen=True)
class Buffer:
    """An array argument of a kernel."""

    name: str
    role: Literal["walkers", "table", "sums"]
    kind: Kind
    width: int  # elements per walker, or per row of a table or of sums
    is_binary: bool = False  # whether every element is 0 or 1, so that a device may store it in one bit


class RecordingOptions(NamedTuple):
    """Options for recording a program's loops. They do not change its results."""

    threads_per_walker: int = 1  # these threads divide the iterations of each `parallel` loop
    max_unrolled_count: int = 4  # the maximum iteration count at which an `each` loop is unrolled
    unrolls_terms: bool = False  # whether `parallel` loops are unrolled, and the table rows they read are inlined


class Program:
    """The statements recorded from one call of `body`, which is written for a single walker."""

    def __init__(self, body: Callable[[], None], options: RecordingOptions | None = None) -> None:
        self.options = options or RecordingOptions()
        self.statements: list[Value] = []
        self.buffers: dict[str, Buffer] = {}
        self.constant_tables: dict[str, Array] = {}
        self.epilogue: list[Callable[[], None]] = []
        self.max_register_count = 4  # vector registers per value
        self.max_term_count = 0  # the size of the largest sum that threads could divide
        self.has_serial_coordinate_loops = False
        self.sum_weight: Operand = 1.0
        token = _program.set(self)
        try:
            body()
            for callback in self.epilogue:
                callback()
        finally:
            _program.reset(token)


def _record_op(op: str, kind: Kind, *args: Value, data: object = None, varying: bool = False) -> Value:
    statement = Value(op, kind, args, data, varying)
    _program.get().statements.append(statement)
    return statement


def _declare_buffer(buffer: Buffer) -> Buffer:
    if _program.get().buffers.setdefault(buffer.name, buffer) != buffer:
        raise ValueError(f"buffer {buffer.name!r} is declared twice with different properties")
    return buffer


def _require_uniform(index: Index, kind: Kind = Kind.INT) -> Value:
    value = as_value(index, kind)
    if value.is_varying:
        raise TypeError("an index, a loop count or a branch condition must be the same in every walker")
    return value


def repeat(count: Index) -> Iterator[Value]:
    """Record a run-time loop: the body of `for i in repeat(n)` is recorded once. Store its results in a `Local`."""
    yield _record_op("loop", Kind.INT, _require_uniform(count))
    _record_op("end", Kind.BOOL)


def each(count: int) -> Iterator[Index]:
    """Like `repeat`, but unroll a short loop, so that the arrays that it indexes can stay in registers."""
    return iter(range(count)) if count <= _program.get().options.max_unrolled_count else repeat(count)


def get_sum_weight() -> Operand:
    """Return the product of the weights of the enclosing `scale_sums` contexts."""
    return _program.get().sum_weight


def get_threads_per_walker() -> int:
    return _program.get().options.threads_per_walker


def parallel(count: Index) -> Iterator[Value]:
    """Like `repeat`, but the iterations are independent, so a walker's threads can share them.

    An iteration may write only array elements that no other iteration reads or writes. It may call `Local.add_term`
    on any element of an array that the loop does not read, and add to a `ParallelSum`. It may not draw random numbers
    or add to `Sums`.
    """
    if _program.get().options.unrolls_terms and not isinstance(count, Value):
        for index in range(count):
            yield as_value(index, Kind.INT)
            _record_op("end_iteration", Kind.BOOL)
        return
    bound = count if isinstance(count, Value) else parameter(count, Kind.INT)
    yield _record_op("parallel" if get_threads_per_walker() > 1 else "loop", Kind.INT, _require_uniform(bound))
    _record_op("end", Kind.BOOL)


def iterate_rows(count: Value) -> Iterator[Value]:
    """Like `repeat`, for a `count` that was read from a table. The loop is unrolled if `count` is a constant."""
    return (as_value(index, Kind.INT) for index in range(count.data)) if count.op == "constant" else repeat(count)


@contextmanager
def run_concurrently() -> Iterator[None]:
    """Declare that the enclosed `parallel` loops access disjoint array elements, and need no barrier between them."""
    _record_op("concurrent", Kind.BOOL)
    yield
    _record_op("end", Kind.BOOL)


def declare_parallel_terms(term_count: int) -> None:
    """Declare the size of a sum that a `parallel` loop computes. The largest sets a GPU's threads per walker."""
    program = _program.get()
    program.max_term_count = max(program.max_term_count, term_count)


def declare_serial_coordinate_loops() -> None:
    """Declare that each step also visits every coordinate serially, which limits the speedup from more threads."""
    _program.get().has_serial_coordinate_loops = True


@contextmanager
def scale_sums(weight: Operand) -> Iterator[None]:
    """Multiply every term that is added to `Sums` inside by `weight`."""
    program = _program.get()
    outer_weight, program.sum_weight = program.sum_weight, program.sum_weight * weight
    yield
    program.sum_weight = outer_weight


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Record a branch. `condition` must be the same in every walker."""
    _record_op("if", Kind.BOOL, _require_uniform(condition, Kind.BOOL))
    yield
    _record_op("end", Kind.BOOL)


def break_loop_if(condition: Value) -> None:
    """Exit the innermost loop if `condition`, which must be the same in every walker, is true."""
    _record_op("leave", Kind.BOOL, _require_uniform(condition, Kind.BOOL))


def defer_recording(body: Callable[[], None]) -> None:
    """Insert the statements of `body` here, but call it last, when all uses of its results are known."""
    program, marker = _program.get(), _record_op("deferred", Kind.BOOL)

    def insert_statements() -> None:
        outer_statements, program.statements = program.statements, []
        body()
        index = next(index for index, statement in enumerate(outer_statements) if statement is marker)
        outer_statements[index : index + 1] = program.statements
        program.statements = outer_statements

    program.epilogue.append(insert_statements)


def limit_registers(count: int) -> None:
    """Limit each value to `count` vector registers, so that the variables of a block of walkers stay in the cache."""
    program = _program.get()
    program.max_register_count = min(program.max_register_count, count)


def get_first_lane(value: Value) -> Value:
    """Broadcast the first lane of `value` to all the walkers of its block."""
    return Value("first_lane", value.kind, (value,), varying=False)


def is_any_lane_set(condition: Value) -> Value:
    """Return whether `condition` is true in any lane of the block, so that `when` can skip work that no lane needs."""
    return Value("any_lane", Kind.BOOL, (condition,), varying=False)


class Local:
    """An array of `size` variables whose lifetime is one kernel call."""

    def __init__(self, size: int = 1, kind: Kind = Kind.REAL, varying: bool = True) -> None:
        self.size, self.kind, self.is_varying = size, kind, varying
        self._memory = _record_op("allocate", kind, data=size, varying=varying)

    @classmethod
    def from_value(cls, initial_value: Operand, kind: Kind = Kind.REAL, varying: bool = True) -> Local:
        local = Local(1, kind, varying)
        local.value = initial_value
        return local

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(self.size))

    def __getitem__(self, index: Index) -> Value:
        return _record_op("load", self.kind, self._memory, _require_uniform(index), varying=self.is_varying)

    def __setitem__(self, index: Index, value: Operand) -> None:
        _record_op(
            "store",
            self.kind,
            self._memory,
            _require_uniform(index),
            as_value(value, self.kind),
            varying=self.is_varying,
        )

    def add_term(self, index: Index, term: Value) -> None:
        """Add `term` to element `index`. Unlike with `+=`, iterations of a `parallel` loop may share an `index`."""
        if get_threads_per_walker() > 1:
            _record_op(
                "add_to",
                self.kind,
                self._memory,
                _require_uniform(index),
                term.cast_to(self.kind),
                varying=self.is_varying,
            )
        else:
            self[index] += term

    def declare_resolution(self, resolution: float) -> None:
        """Allow `add_term` to round terms to multiples of `resolution`, a power of two, which is faster on a GPU.

        An element's terms that are below 2**24 times `resolution` must add up to less than 2**31 times it.
        """
        if get_threads_per_walker() > 1:
            _record_op("resolution", self.kind, self._memory, data=resolution)

    @property
    def value(self) -> Value:
        return self[0]

    @value.setter
    def value(self, value: Operand) -> None:
        self[0] = value

    def get_prefix(self, size: int) -> Local:
        """Return a view, not a copy, of the first `size` elements."""
        view = copy.copy(self)
        view.size = size
        return view

    def _iterate_elements(self) -> Iterator[Index]:
        options = _program.get().options
        is_parallel = (
            options.threads_per_walker > 1 or options.unrolls_terms
        ) and self.size > options.max_unrolled_count
        return parallel(self.size) if is_parallel else each(self.size)

    def fill_elements(self, value: Operand) -> None:
        for index in self._iterate_elements():
            self[index] = value

    def copy_from(self, other: Local) -> None:
        for index in self._iterate_elements():
            self[index] = other[index]


class ParallelSum:
    """A sum over the iterations of `parallel` loops. Each thread keeps a partial sum."""

    def __init__(self) -> None:
        self._partial_sum = Local.from_value(0.0)

    def add_term(self, term: Operand) -> None:
        self._partial_sum.value += term

    def get_total(self) -> Value:
        """Call this after the loops, and store the result in a `Local` before a later `parallel` loop uses it."""
        partial_sum = self._partial_sum.value
        return Value("thread_sum", Kind.REAL, (partial_sum,)) if get_threads_per_walker() > 1 else partial_sum


class PerWalker(Local):
    """Per-walker state that persists between calls. Unless `in_place`, each call works on a copy on its stack."""

    def __init__(
        self, name: str, size: int = 1, kind: Kind = Kind.REAL, in_place: bool = False, is_binary: bool = False
    ) -> None:
        if in_place:
            self.size, self.kind, self.is_varying = size, kind, True
            buffer = _declare_buffer(Buffer(name, "walkers", kind, size, is_binary))
            self._memory = _record_op("walkers", kind, data=buffer, varying=True)
        else:
            super().__init__(size, kind)
            buffer_view = PerWalker(name, size, kind, in_place=True, is_binary=is_binary)
            self.copy_from(buffer_view)
            _program.get().epilogue.append(lambda: buffer_view.copy_from(self))


def get_padded_width(column_count: int) -> int:
    """Round `column_count` up to a power of two, so that each row is one aligned vector."""
    return 1 << (column_count - 1).bit_length()


class Table:
    """A read-only table that is passed at each kernel call. Indices are not bounds-checked."""

    def __init__(self, name: str, column_count: int = 1, kind: Kind = Kind.REAL) -> None:
        self._column_count = column_count
        self._inlined_rows: Array | None = None
        self._buffer = _declare_buffer(Buffer(name, "table", kind, get_padded_width(column_count)))

    @classmethod
    def from_array(cls, contents: Array, kind: Kind = Kind.REAL) -> Table:
        """Create a constant table. Its `contents` are passed as an argument, and are not part of the compiled code."""
        tables = _program.get().constant_tables
        name = f"fixed{len(tables)}"
        tables[name] = np.asarray(contents).reshape(len(contents), -1)
        table = cls(name, tables[name].shape[1], kind)
        table._inlined_rows = tables[name] if _program.get().options.unrolls_terms else None
        return table

    def read_row(self, index: Index) -> list[Value]:
        row, buffer = as_value(index, Kind.INT), self._buffer
        if row.op == "constant" and self._inlined_rows is not None:
            return [as_value(number, buffer.kind) for number in self._inlined_rows[row.data]]
        if not row.is_varying:
            return [Value("lookup", buffer.kind, (row,), (buffer, column)) for column in range(self._column_count)]
        rows = Value("gather", buffer.kind, (row,), buffer)
        return [Value("column", buffer.kind, (rows,), (buffer, column)) for column in range(self._column_count)]

    def __getitem__(self, index: Index) -> Value:
        return self.read_row(index)[0]


class Sums:
    """Rows of double-precision sums that all walkers add to."""

    def __init__(self, name: str, column_count: int) -> None:
        self._buffer = _declare_buffer(Buffer(name, "sums", Kind.REAL, column_count))

    def add_terms(self, index: Index, terms: Sequence[Operand]) -> None:
        """Add each walker's `terms` to row `index`. The terms of walkers with the same `index` all accumulate."""
        if len(terms) != self._buffer.width:
            raise ValueError(f"{self._buffer.name} has {self._buffer.width} columns, not {len(terms)}")
        weighted_terms = (as_value(term) * _program.get().sum_weight for term in terms)
        _record_op("accumulate", Kind.REAL, as_value(index, Kind.INT), *weighted_terms, data=self._buffer)
