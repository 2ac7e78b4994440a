"""Duffing oscillators with a three-body coupling (Munakata and Oyama, Phys. Rev. E 54, 4394 (1996), eq. 20)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from raysample.lanes import Local, Value, parameter, sum_terms, where
from raysample.limits import MAX_COORDINATES
from raysample.models.base import ContinuousModel, ModelSettings, Move
from raysample.space.coordinates import Coordinate
from raysample.space.expressions import Quantities
from raysample.space.settings import Integer, Number


class DuffingSettings(ModelSettings):
    size: Annotated[Integer, Field(ge=3, le=MAX_COORDINATES)] = 10
    coupling: Number = 3.0

    def build_model(self, files: Mapping[str, str]) -> Duffing:
        return Duffing(self.size, self.coupling)


def _compute_powers(x: Value) -> list[Value]:
    return [x, x**2, x**3, x**4]


def _compute_power_sums(x: Sequence[Value]) -> list[Value]:
    return [sum_terms(terms) for terms in zip(*map(_compute_powers, x), strict=True)]


class Duffing(ContinuousModel):
    """The energy depends on four power sums, so the cost of moving one oscillator is independent of `size`."""

    def __init__(self, size: int, coupling: float) -> None:
        super().__init__([Coordinate()] * size, [f"x[{index}]" for index in range(size)])
        self.description = f"{size} Duffing oscillators with coupling {coupling:g}"
        self._triple_weight = parameter(2 * coupling / ((size - 1) * (size - 2)) / 6)

    def _derive_quantities(self, x: Sequence[Value], sums: Sequence[Value]) -> Quantities:
        first, second, third, fourth = sums
        six_triples = first * (first * first - 3.0 * second) + 2.0 * third  # Newton's identity
        energy = 0.5 * second + 0.25 * fourth - self._triple_weight * six_triples
        return {"energy": energy, "mean_position": first / len(self.coordinates), "x": np.array(x, object)}

    def compute_quantities(self, x: Sequence[Value]) -> Quantities:
        return self._derive_quantities(x, _compute_power_sums(x))

    def create_move_evaluator(self, x: Local) -> Callable[[Value | int, Value], Move]:
        size = len(self.coordinates)
        sums = [Local.from_value(power_sum) for power_sum in _compute_power_sums(list(x)[:size])]

        def evaluate_move(site: Value | int, old_value: Value) -> Move:
            changes = zip(sums, _compute_powers(x[site]), _compute_powers(old_value), strict=True)
            new_sums = [total.value + (new - previous) for total, new, previous in changes]

            def commit(accepted: Value) -> None:
                for total, new in zip(sums, new_sums, strict=True):
                    total.value = where(accepted, new, total.value)

            return Move(self._derive_quantities(list(x)[:size], new_sums), commit)

        return evaluate_move
