"""The default cap on a molecule's bias: the minimum that covers the configured CV ranges."""

from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array, flatten_other_axes
from raysample.space.variables import Variable

_MAX_TENSION = 2000.0  # kJ/mol/nm, or 3.3 nN: covalent bonds break at forces of this order


def compute_required_bias(variables: Sequence[Variable], corner_values: Array, kT: float) -> Array:
    """Return the bias at which each CV reaches its configured bounds, in kT at the bin corners like `corner_values`.

    Only the minimum profile along each CV is used, because simultaneous extremes of several CVs are often inaccessible.
    """
    profiles = [flatten_other_axes(corner_values, axis_index).min(1) for axis_index in range(corner_values.ndim)]
    barriers = [_accumulate_barriers(*pair, kT) for pair in zip(variables, profiles, strict=True)]
    return np.asarray(sum(np.ix_(*barriers)))


def _accumulate_barriers(variable: Variable, profile: Array, kT: float) -> Array:
    """Return the maximum of `profile` between its minimum and each index, or zero toward an unconfigured bound."""
    minimum_index, (has_min, has_max) = int(profile.argmin()), variable.has_explicit_bounds
    below, above = profile[:minimum_index][::-1] * has_min, profile[minimum_index:] * has_max
    if variable.axis.units == "nm" and not has_min:  # `max` is mandatory, and may be only a loose upper bound
        is_intact = np.diff(above, prepend=above[0]) < _MAX_TENSION * variable.axis.bin_width / kT
        above = above * np.logical_and.accumulate(is_intact)
    return np.asarray(np.r_[np.maximum.accumulate(below)[::-1], np.maximum.accumulate(above)].clip(0))
