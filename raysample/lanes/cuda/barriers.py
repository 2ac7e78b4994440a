"""Barrier placement: a walker's threads must synchronise between conflicting accesses to a shared array.

Outside `parallel` loops every thread executes the same instructions on the same values, and the first thread alone
executes the stores. So two reads never conflict, nor do two atomic additions, nor two of those serial stores.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from raysample.lanes.cuda.plan import ACCESS_OPS, KernelPlan
from raysample.lanes.instructions import SCOPE_OPS


class _Access(NamedTuple):
    array: Hashable
    mode: str  # an instruction's op, or "parallel_store"


type _Accesses = frozenset[_Access]


def _has_conflict(earlier: _Accesses, later: _Accesses) -> bool:
    return any(a.array == b.array and (a.mode != b.mode or a.mode == "parallel_store") for a in earlier for b in later)


class _BarrierSearch:
    def __init__(self, plan: KernelPlan) -> None:
        self._instructions, self._shared_offsets = plan.instruction_list.instructions, plan.shared_offsets
        self.barriers: set[int] = set()
        self._scope_ends: dict[int, int] = {}
        self._pending_at_exits: list[_Accesses] = []  # the pending accesses at each exit of the innermost loop
        open_scopes = []
        for index, instruction in enumerate(self._instructions):
            if instruction.op in SCOPE_OPS:
                open_scopes.append(index)
            elif instruction.op == "end":
                self._scope_ends[open_scopes.pop()] = index

    def _iterate_accesses(self, first: int, last: int) -> Iterator[_Access]:
        parallel_end = -1
        for index, instruction in enumerate(self._instructions[first : last + 1], first):
            if instruction.op == "parallel":
                parallel_end = max(parallel_end, self._scope_ends[index])
            elif instruction.op == "thread_sum" and index <= parallel_end:
                raise ValueError("the total of a ParallelSum is first used inside a parallel loop; store it in a Local")
            elif instruction.op in ACCESS_OPS:
                array = self._instructions[instruction.args[0]]
                is_parallel_store = instruction.op == "store" and index <= parallel_end
                mode = "parallel_store" if is_parallel_store else instruction.op
                if array.op == "walkers":
                    yield _Access(array.data.name, mode)
                elif instruction.args[0] in self._shared_offsets:
                    yield _Access(instruction.args[0], mode)

    def scan_instructions(self, first: int, end: int, pending: _Accesses) -> _Accesses:
        """Add barriers in the range [first, end). `pending` and the result are the accesses since the last barrier."""
        index = first
        while index < end:
            op, last = self._instructions[index].op, self._scope_ends.get(index, index)
            accesses = frozenset(self._iterate_accesses(index, last))
            # A barrier before a loop avoids one per iteration. A barrier before a branch is wasted if it is not taken.
            if op != "if" and _has_conflict(pending, accesses):
                self.barriers.add(index)
            if index in self.barriers or op == "thread_sum":
                pending = frozenset()
            if op == "if":
                pending |= self.scan_instructions(index + 1, last, pending)
            elif op == "loop":
                pending = self._scan_loop(index + 1, last, pending)
            elif op == "leave":
                self._pending_at_exits.append(pending)
            else:
                pending |= accesses
            index = last + 1
        return pending

    def _scan_loop(self, first: int, end: int, pending: _Accesses) -> _Accesses:
        """Iterate `pending` to a fixed point, because an iteration follows either the loop entry or another one."""
        outer_exits, self._pending_at_exits = self._pending_at_exits, []
        while not (after_iteration := self.scan_instructions(first, end, pending)) <= pending:
            pending |= after_iteration
        exits, self._pending_at_exits = self._pending_at_exits, outer_exits
        return pending.union(*exits)


def find_barriers(plan: KernelPlan) -> set[int]:
    """Return the indices of the instructions that a barrier must precede."""
    search = _BarrierSearch(plan)
    search.scan_instructions(0, len(plan.instruction_list.instructions), frozenset())
    return search.barriers
