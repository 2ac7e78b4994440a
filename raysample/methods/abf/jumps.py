"""Detection of energy changes too sharp for sampled forces to measure, by bisection around sampled states.

The integral of the force along a segment equals the change in energy. Where it does not at a fine resolution, few
samples or none measure that force, so an estimate from forces would miss the change and underestimate its error.
"""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array, create_golden_sequence
from raysample.lanes import evaluate_values, gradient
from raysample.models.base import ContinuousModel
from raysample.space.variables import Variable
from raysample.statistics.estimate import ROUNDING_ERROR

_SEGMENT_COUNT = 512
_SEGMENT_FRACTION = 1 / 16  # of the CV's range, so that the segments cover the range many times
_BISECTION_COUNT = 7  # a feature wider than the final interval receives dozens of samples in the shortest run
_ENERGY_WINDOW = 10.0  # kT above the sampled state, beyond which a jump affects no result
_RECHECK_FACTOR = 8.0  # growth of the sample count after which newer states are searched


class JumpDetector:
    """Applies to CVs that are coordinates. After the first detection, `has_jump` always returns True."""

    def __init__(self, model: ContinuousModel, variables: Sequence[Variable], kT: float) -> None:
        self._model, self._variables, self._kT = model, variables, kT
        self._has_jump, self._next_sample_count = False, 0.0

    def has_jump(self, states: Array, sample_count: float) -> bool:
        """`states` are rows of coordinates, drawn from `sample_count` samples."""
        if not self._has_jump and len(states) and sample_count >= self._next_sample_count:
            self._next_sample_count = _RECHECK_FACTOR * sample_count
            states = states[create_golden_sequence(len(states)) < _SEGMENT_COUNT / len(states)].astype(float)
            self._has_jump = any(self._measure_jump(states, variable) > ROUNDING_ERROR for variable in self._variables)
        return self._has_jump

    @np.errstate(all="ignore")
    def _measure_jump(self, states: Array, variable: Variable) -> float:
        """Return the largest energy change, in kT, beyond the bounds from the slopes at an interval's three nodes."""
        model, axis, index = self._model, variable.axis, variable.coordinate_index
        assert index is not None
        energy = model.formulae["energy"]
        formulae = [energy, *gradient(energy, [model.symbols[index]])]
        inputs = dict(zip(model.symbols, states.T, strict=True))

        def evaluate_nodes(positions: Array) -> Array:
            """Return an array of (quantity, node, segment). The quantities are position, energy and slope."""
            values = evaluate_values(formulae, inputs | {model.symbols[index]: positions})
            return np.array([positions, *(value / self._kT for value in values)])

        endpoints = states[:, index] + np.array([[-0.5], [0.5]]) * _SEGMENT_FRACTION * (axis.high - axis.low)
        if model.coordinates[index].boundary != "circle":
            endpoints = endpoints.clip(axis.low, axis.high)
        nodes = evaluate_nodes(np.linspace(endpoints[0], endpoints[1], 3))
        max_energy = evaluate_nodes(states[None, :, index])[1, 0] + _ENERGY_WINDOW
        for _ in range(_BISECTION_COUNT):
            nodes = np.insert(nodes, [1, 2], evaluate_nodes((nodes[0, :-1] + nodes[0, 1:]) / 2), axis=1)
            lower, upper = nodes[:, :3], nodes[:, 2:]
            nodes = np.where(_compute_simpson_residual(lower) > _compute_simpson_residual(upper), lower, upper)
        positions, energies, slopes = nodes
        # By the mean value theorem, `bounds` hold, even at a kink, unless the slope peaks between nodes.
        bounds, change = slopes * (positions[2] - positions[0]), energies[2] - energies[0]
        excess = abs(change - change.clip(bounds.min(0), bounds.max(0)))
        return float(np.max(excess, initial=0.0, where=(energies.min(0) < max_energy) & ~np.isnan(excess)))


def _compute_simpson_residual(nodes: Array) -> Array:
    positions, energies, slopes = nodes
    integral = (positions[2] - positions[0]) * (slopes[0] + 4 * slopes[1] + slopes[2]) / 6
    return np.asarray(abs(energies[2] - energies[0] - integral))
