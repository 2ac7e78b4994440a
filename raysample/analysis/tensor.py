"""Results of a tensor ABF run: grids over subsets of its CVs, the fitted surface, and the CVs' contributions."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from raysample.analysis.couplings import Couplings
from raysample.analysis.tensor_correction import fit_correction
from raysample.arrays import Array, Arrays
from raysample.errors import InputError, format_suggestion
from raysample.methods.tensor.joint_histograms import JointHistograms, create_joint_estimate, drop_tensor_fields
from raysample.methods.tensor.splines import ORDER
from raysample.methods.tensor.terms import evaluate_terms, unpack_terms
from raysample.space.grid import Grid
from raysample.statistics.estimate import Estimate

_BATCH_SIZE = 2**15
_DIFFERENCE_STEP = 1e-6  # in intervals of the mesh


class TensorResults:
    def __init__(self, estimate: Estimate) -> None:
        self._estimate, self._terms = estimate, unpack_terms(estimate.tensor)
        self._axes = [profile.axis for profile in estimate.profiles[: estimate.biased_profile_count]]
        self._interval_count, self._kT = self._terms[0].factors.shape[1] - ORDER + 1, estimate.temperature or 1.0
        self._lows = np.array([axis.low for axis in self._axes])
        self._interval_widths = np.array([(axis.high - axis.low) / self._interval_count for axis in self._axes])
        self.cv_names = [axis.name for axis in self._axes]

    def _get_cv_indices(self, names: Iterable[str]) -> list[int]:
        requested, all_names = (list(dict.fromkeys(names)), [profile.axis.name for profile in self._estimate.profiles])
        for name in (name for name in requested if name not in self.cv_names):
            if name in all_names:
                raise InputError(f"the CV {name!r} is not biased, so only its own free energy can be exported")
            raise InputError(f"unknown CV {name!r}. {format_suggestion(name, all_names)}")
        return [self.cv_names.index(name) for name in requested]

    def create_grid_estimate(self, names: Iterable[str]) -> Estimate:
        """Return an estimate in the form of a grid method's, over the CVs `names` and possibly others."""
        cvs, base_estimate = self._get_cv_indices(names), drop_tensor_fields(self._estimate)
        if len(cvs) == 1:
            profile = self._estimate.profiles[cvs[0]]
            return replace(
                base_estimate, grid=Grid((profile.axis,)), log_weight=profile.log_weight, bin_counts=profile.bin_counts
            )
        for histogram_cvs, grid, bins in JointHistograms(self._axes):
            if set(cvs) <= set(histogram_cvs):
                return create_joint_estimate(self._estimate, grid, bins)
        raise InputError(f"a run of {len(self.cv_names)} CVs tallies each one and each pair, not {len(cvs)} together")

    def evaluate_surface(self, points: Array) -> Array:
        """Evaluate the surface at `points`, in kT above its known minimum. Return NaN outside the CV ranges."""
        positions = self._convert_to_mesh(points)
        is_inside = ((positions >= 0) & (positions <= self._interval_count * (1 + 1e-12))).all(1)
        batches = np.array_split(positions[is_inside], 1 + is_inside.sum() // _BATCH_SIZE)
        surface = np.full(len(points), np.nan)
        surface[is_inside] = np.concatenate([self._compute_surface(batch) for batch in batches]) - self._minimum
        return surface

    def _convert_to_mesh(self, points: Array) -> Array:
        return self._wrap_positions((points - self._lows) / self._interval_widths)

    def _wrap_positions(self, positions: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.where([axis.is_periodic for axis in self._axes], positions % self._interval_count, positions)

    def _compute_surface(self, positions: Array) -> Array:
        surface = evaluate_terms(self._terms, self._wrap_positions(positions))
        return (
            surface + self._correction(self._lows + positions * self._interval_widths) if self._correction else surface
        )

    @cached_property
    def _recorded_points(self) -> Array:
        return np.column_stack([self._estimate.states[name] for name in self.cv_names]).astype(float)

    @cached_property
    def _correction(self) -> Callable[[Array], Array] | None:
        """The correction of the fitted surface of an extended-system run, or None for other runs."""
        if not (self._estimate.tensor["slack"].any() and len(self._recorded_points)):
            return None
        estimates = {(cv,): self.create_grid_estimate([name]) for cv, name in enumerate(self.cv_names)}
        joint_estimates = {
            cvs: create_joint_estimate(self._estimate, grid, bins) for cvs, grid, bins in JointHistograms(self._axes)
        }
        weights = self._estimate.states["weight"].astype(float)
        return fit_correction(
            self._terms, self._axes, self._recorded_points, weights / weights.sum(), estimates | joint_estimates
        )

    @cached_property
    def _minimum(self) -> float:
        from scipy.optimize import minimize

        offsets = _DIFFERENCE_STEP * np.vstack([np.zeros(len(self._axes)), np.eye(len(self._axes))])

        def compute_value_and_gradient(position: Array) -> tuple[float, Array]:
            signs = np.where(position < self._interval_count / 2, 1.0, -1.0)  # the surface is constant outside the mesh
            value, *displaced = self._compute_surface(position + signs * offsets)
            return value, signs * (np.array(displaced) - value) / _DIFFERENCE_STEP

        candidates = np.vstack([self._estimate.tensor["lowest"], self._convert_to_mesh(self._recorded_points)])
        candidates = self._wrap_positions(candidates).clip(0, self._interval_count)
        start = candidates[self._compute_surface(candidates).argmin()]
        bounds = [(None, None) if axis.is_periodic else (0, self._interval_count) for axis in self._axes]
        return float(
            minimize(compute_value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6).fun
        )

    @cached_property
    def _couplings(self) -> Couplings:
        return Couplings(self._terms, self._estimate.profiles[: len(self._axes)])

    def compute_coupling_map(self, names: Iterable[str]) -> tuple[Grid, Array]:
        cvs = self._get_cv_indices(names)
        if len(cvs) > 2:
            raise InputError(f"export cvs maps one CV or two, not {len(cvs)}")
        return Grid(tuple(self._axes[cv] for cv in cvs)), self._kT * np.sqrt(self._couplings.compute_mean_squares(cvs))

    def compute_contributions(self) -> Arrays:
        return self._couplings.compute_contributions(self._kT)
