"""A user's energy inside a kernel. Like terms run in loops, so the kernel size is independent of their count."""

from collections.abc import Callable, Sequence

from raysample.lanes import (
    Local,
    Value,
    attach_gradient,
    defer_recording,
    list_ancestors,
    substitute_nodes,
    sum_terms,
    where,
)
from raysample.models.continuous.like_terms import split_like_terms
from raysample.models.terms import Field, record_total


class Energy:
    """Wraps `traced`, an expression in `symbols`. `formula` is the same function, but faster to evaluate."""

    def __init__(self, traced: Value, symbols: Sequence[Value]) -> None:
        self._symbols, self.operations = symbols, {node.op for node in list_ancestors([traced])}
        self.term_sums, self._remainder = split_like_terms(traced, symbols)
        self.formula = sum_terms([self._remainder, *(terms.create_formula(symbols, 1) for terms in self.term_sums)])

    def record_energy(self, x: Sequence[Value]) -> Value:
        """Kernel code: the energy at `x`. With `term_sums`, it has a gradient but no second derivatives."""
        return self._record_remainder(x) + (self._record_loops(x) if self.term_sums else 0.0)

    def _record_remainder(self, x: Sequence[Value]) -> Value:
        return substitute_nodes(self._remainder, dict(zip(self._symbols, x, strict=True)))

    def _record_loops(self, x: Sequence[Value]) -> Value:
        positions, gradients, result = Local(len(x)), Local(len(x)), Local()
        sinks: list[Field] = []  # empty unless the gradient is requested
        for index, value in enumerate(x):
            positions[index] = value

        def record_sums() -> None:
            for sink in sinks:
                sink.values.fill_elements(0.0)
            result.value = record_total(self.term_sums, [Field(positions, 1)], sinks)

        def backpropagate(adjoint: Value) -> list[Value]:
            sinks[:] = [Field(gradients, 1)]
            return [adjoint * derivative for derivative in gradients]

        defer_recording(record_sums)
        return attach_gradient(result.value, x, backpropagate)

    def create_move_evaluator(self, x: Local) -> Callable[[Value | int, Value], tuple[Value, Callable[[Value], None]]]:
        """Like the model's evaluator, but for the energy only. It visits only the moved coordinate's terms."""
        coordinates = x.get_prefix(len(self._symbols))
        total = Local.from_value(self._record_loops(list(coordinates)))

        def evaluate_move(site: Value | int, old_value: Value) -> tuple[Value, Callable[[Value], None]]:
            new_total = total.value + sum_terms(terms.record_delta(x, site, old_value) for terms in self.term_sums)

            def commit(accepted: Value) -> None:
                total.value = where(accepted, new_total, total.value)

            return new_total + self._record_remainder(list(coordinates)), commit

        return evaluate_move

    @property
    def has_local_moves(self) -> bool:
        """Whether `create_move_evaluator`, which evaluates each affected term twice, is cheaper than a full sum."""
        term_count = sum(len(terms.rows) for terms in self.term_sums)
        return 2 * sum(terms.rows.atoms.size for terms in self.term_sums) < term_count * len(self._symbols)
