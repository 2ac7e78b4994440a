"""Tests of a user's move: whether it is symmetric, and whether walkers may share the picks that select its sites.

A shared site needs one vector access, whereas per-walker sites need a scan of all sites. The walkers remain
uncorrelated only if the move satisfies detailed balance for each fixed value of the shared numbers: then they are
independent chains with the target distribution, given those numbers. A flip or a swap does; a directed move does not.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from raysample.arrays import Array

type Pick = Callable[[int], int]
type ApplyMove = Callable[[Array, Pick], Array]  # returns the new state, and leaves its argument unchanged

_TESTED_MOVE_COUNT = 100
_MAX_REVERSE_CALLS = 2048
_MAX_ENUMERATION_CALLS = 2048
_MAX_ENUMERATION_OPERATIONS = 2**21  # calls times sites, since a move may read every site


def _create_replay(draws: Sequence[int]) -> Pick:
    remaining = iter(draws)
    return lambda count: min(next(remaining, 0), int(count) - 1)


def is_reversible_at_fixed_picks(apply_move: ApplyMove, state: Array, fixed_picks: frozenset[int]) -> bool:
    """Whether each move of a random walk from `state` is reversible without changing the draws of `fixed_picks`.

    `fixed_picks` are indices of `pick` calls within one move. Also False if the search exceeds `_MAX_REVERSE_CALLS`.
    """
    rng, call_count = np.random.default_rng(0), 0
    draws: list[tuple[int, int]] = []

    def pick(count: int) -> int:
        draws.append((int(rng.integers(count)), int(count)))
        return draws[-1][0]

    for _ in range(_TESTED_MOVE_COUNT):
        draws.clear()
        new_state = apply_move(state, pick)
        if np.array_equal(new_state, state):
            continue
        choices = [[draw] if index in fixed_picks else range(count) for index, (draw, count) in enumerate(draws)]
        if math.prod(map(len, choices)) > _MAX_REVERSE_CALLS:
            return False
        for reverse_draws in itertools.product(*choices):
            call_count += 1
            if np.array_equal(apply_move(new_state, _create_replay(reverse_draws)), state):
                break
        else:
            return False
        if call_count > _MAX_REVERSE_CALLS:
            break
        state = new_state
    return True


def _enumerate_moves(apply_move: ApplyMove, state: Array, max_calls: int) -> list[tuple[Array, float]] | None:
    """The new state and the probability of every sequence of picks, or None if there are more than `max_calls`."""
    outcomes: list[tuple[Array, float]] = []
    draws: list[int] = []
    counts: list[int] = []

    def pick(count: int) -> int:
        counts.append(int(count))
        if len(draws) < len(counts):
            draws.append(0)
        return draws[len(counts) - 1]

    while True:
        counts.clear()
        outcomes.append((apply_move(state, pick), 1 / math.prod(counts)))
        if max(len(outcomes), math.prod(counts)) > max_calls:
            return None
        while draws and draws[-1] + 1 >= counts[len(draws) - 1]:  # a count may depend on the draws before it
            draws.pop()
        if not draws:
            return outcomes
        draws[-1] += 1


def find_asymmetric_move(apply_move: ApplyMove, state: Array) -> tuple[Array, Array, float, float] | None:
    """Find two successive states of a random walk from `state` with unequal forward and reverse proposal probabilities.

    The probabilities are exact sums over all picks. None if they are always equal, or there are too many picks.
    """

    def sum_probabilities(outcomes: Sequence[tuple[Array, float]], target: Array) -> float:
        return sum(probability for new_state, probability in outcomes if np.array_equal(new_state, target))

    rng, remaining_calls = (
        np.random.default_rng(0),
        min(_MAX_ENUMERATION_CALLS, _MAX_ENUMERATION_OPERATIONS // len(state)),
    )
    outcomes = _enumerate_moves(apply_move, state, remaining_calls // 2)
    for _ in range(_TESTED_MOVE_COUNT):
        if not (new_states := [new_state for new_state, _ in outcomes or () if not np.array_equal(new_state, state)]):
            break
        new_state, remaining_calls = new_states[rng.integers(len(new_states))], remaining_calls - len(outcomes or ())
        if not (outcomes and (reverse_outcomes := _enumerate_moves(apply_move, new_state, remaining_calls))):
            break
        forward, reverse = sum_probabilities(outcomes, new_state), sum_probabilities(reverse_outcomes, state)
        if not math.isclose(forward, reverse):
            return state, new_state, forward, reverse
        state, outcomes = new_state, reverse_outcomes
    return None
