"""Systematic errors, which are common to all walkers and therefore absent from the jackknife error."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from raysample.arrays import Array
from raysample.models.base import ContinuousModel
from raysample.space.expressions import Expression
from raysample.statistics.estimate import Estimate

_MAX_STATE_COUNT = 256  # gives a standard deviation to about 5%


def add_systematic_error(
    estimate: Estimate, error: float, model: ContinuousModel, observables: Mapping[str, Expression], records: Array
) -> Estimate:
    """`error` is the RMS error of the states' log weights. Rows of `records` start with a weight and end with a state.

    Such an error shifts a mean by at most `error` standard deviations (Cauchy-Schwarz).
    """
    cumulative_weights = np.cumsum(records[:, 0], dtype=float)
    if not (observables and len(records) and cumulative_weights[-1] > 0):
        return replace(estimate, systematic_error=error)
    quantiles = (np.arange(_MAX_STATE_COUNT) + 0.5) / _MAX_STATE_COUNT
    states = records[np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1]), -len(model.coordinates) :]
    deviations = {
        name: model.evaluate_formula(observable(model.formulae), states.astype(float)).std()
        for name, observable in observables.items()
    }
    average_errors = {name: error * float(deviation) for name, deviation in deviations.items()}
    return replace(estimate, systematic_error=error, systematic_average_errors=average_errors)
