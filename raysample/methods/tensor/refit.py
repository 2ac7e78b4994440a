"""The server-side refit: from new samples to the terms, single-CV biases, ensemble and joint histograms."""

import math
from collections.abc import Sequence

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.methods.tensor.expanded_ensemble import (
    create_initial_ensemble,
    fit_single_cv_bias,
    is_balanced,
    reweight_ensemble,
)
from raysample.methods.tensor.fitting import FittedSurface, update_surface
from raysample.methods.tensor.joint_histograms import JointHistograms
from raysample.methods.tensor.splines import ORDER, compute_modes
from raysample.methods.tensor.terms import compute_rank, create_zero_terms, evaluate_terms, pack_terms, unpack_terms
from raysample.space.grid import Axis

# Batches of unpinned walkers are up to four times `_PINNED_BATCH_SIZE`.
_INITIAL_BATCH_SIZE, _BATCH_GROWTH, _PINNED_BATCH_SIZE = 1024, 1.4, 8192
_UNCOUPLED_FITS = 2  # until walkers cover each CV's range, the forces do not determine the couplings
_PINNED_FITS = 6, 40  # the minimum and maximum fit counts
_STABLE_RMS_CHANGE, _STABLE_BATCH_COUNT = 1.0, 3.0
_EQUILIBRATION_FITS = 2, 12  # the minimum and maximum fit counts for the single-CV biases and the log odds
_REGULARIZATION = 2.0, 10.0  # for unpinned walkers, and for pinned walkers, which leave more regions unsampled
_LARGE_TERM_RMS = 0.25  # kT


class BiasFitter:
    """Walkers receive the terms, their "ceiling", the single-CV biases ("probes") and the ensemble ("ladder")."""

    def __init__(self, axes: Sequence[Axis], interval_count: int, max_rank: int, cap: float) -> None:
        self._cap = cap
        self._axes, self._interval_count, self._max_rank, self.histograms = (
            axes,
            interval_count,
            max_rank,
            JointHistograms(axes),
        )

    def create_initial_bias(self) -> Arrays:
        cv_count = len(self._axes)
        single_cv_biases = np.zeros((cv_count, self._interval_count + ORDER - 1))
        return {
            **_pack_surface(
                FittedSurface(create_zero_terms(cv_count, self._interval_count), np.ones(cv_count), 0.0, 0.0)
            ),
            **self.histograms.create_empty_arrays(),
            "probes": single_cv_biases,
            "ceiling": np.array([self._cap]),
            "ladder": create_initial_ensemble(np.zeros(1), np.zeros(1), cv_count),
            "pinned": np.ones(1, np.int32),
            "kept_pool": np.zeros((0, 3 + 2 * cv_count), np.float32),
            "kept_fits": np.zeros(1, np.int64),
            "kept_pinned_fits": np.zeros(1, np.int64),
            "kept_unsettled_fits": np.zeros(1, np.int64),
            "kept_notable": np.zeros(1, np.int64),
            "kept_residual": np.full(1, np.nan),
            "kept_lowest": np.zeros(cv_count),
        }

    def compute_fit_progress(self, bias: Arrays) -> int:
        """Return a value that increases until the ensemble has equilibrated, and while the fit adds large terms."""
        large_term_count, fit_count = int(bias["kept_notable"][0]), int(bias["kept_unsettled_fits"][0])
        return int((large_term_count + len(self._axes)) * 100 * 1.2**fit_count)

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        if "fresh_forces" not in sums_since_refit:
            return {}
        fit_count = int(bias["kept_fits"][0])
        entries = (
            self.histograms.add_visits(bias, sums_since_refit["fresh_visits"])
            if len(sums_since_refit["fresh_visits"])
            else {}
        )
        samples = np.concatenate([bias["kept_pool"], sums_since_refit["fresh_forces"]])
        unpinned_fit_count = fit_count - int(bias["kept_pinned_fits"][0])
        batch_size = int(
            min(
                _INITIAL_BATCH_SIZE * _BATCH_GROWTH ** min(fit_count, 20),
                _PINNED_BATCH_SIZE * 2 ** min(unpinned_fit_count / 2, 2),
            )
        )
        if len(samples) < batch_size:
            return entries | {"kept_pool": samples}
        rng = np.random.default_rng(fit_count)
        batch = samples[np.sort(rng.choice(len(samples), batch_size, replace=False))]
        entries |= self._fit_batch(bias, batch, time_weighted_sums["pooled"], rng) | {"kept_pool": samples[:0].copy()}
        is_equilibrated = fit_count > bias["kept_unsettled_fits"][0] or (
            unpinned_fit_count >= _EQUILIBRATION_FITS[not is_balanced(batch[:, 1], batch[:, 2])]
        )
        return (
            entries
            if is_equilibrated
            else entries | self.histograms.create_empty_arrays() | {"kept_unsettled_fits": entries["kept_fits"]}
        )

    def _fit_batch(self, bias: Arrays, batch: Array, pooled: Array, rng: np.random.Generator) -> Arrays:
        (held_out_flags, log_weights, strengths), (positions, forces) = batch[:, :3].T, np.split(batch[:, 3:], 2, 1)
        old_surface, fit_count = (
            FittedSurface(unpack_terms(bias), bias["kept_noise"], *bias["kept_average"]),
            int(bias["kept_fits"][0]),
        )
        modes = [compute_modes(self._interval_count, axis.is_periodic) for axis in self._axes]
        max_rank, regularization = self._max_rank * (fit_count >= _UNCOUPLED_FITS), _REGULARIZATION[bias["pinned"][0]]
        surface = update_surface(
            old_surface, positions, forces, held_out_flags > 0, modes, max_rank, regularization, rng
        )
        surface_values = evaluate_terms(surface.terms, positions)
        ceiling = surface_values.min(keepdims=True) + self._cap
        surface_values = np.minimum(surface_values, ceiling)
        if bias["pinned"][0]:
            is_stable = surface.rms_change < _STABLE_RMS_CHANGE or surface.batch_count > _STABLE_BATCH_COUNT
            is_released = fit_count >= _PINNED_FITS[not is_stable]
            entries = {"pinned": np.array([not is_released], np.int32), "kept_pinned_fits": bias["kept_fits"] + 1}
            entries["ladder"] = create_initial_ensemble(surface_values, strengths, len(self._axes))
        else:
            sums = zip(pooled.reshape(len(self._axes), self._interval_count, -1), self._axes, strict=True)
            cv_biases = np.array(
                [fit_single_cv_bias(cv_sums[:, 1], cv_sums[:, 2], axis.is_periodic) for cv_sums, axis in sums]
            )
            cv_biases = np.minimum(cv_biases, self._cap)
            entries = {
                "probes": cv_biases,
                "ladder": reweight_ensemble(surface_values, cv_biases, positions, log_weights),
            }
        large_term_count = sum(len(term.cvs) > 1 and term.rms > _LARGE_TERM_RMS for term in surface.terms)
        return (
            entries
            | _pack_surface(surface)
            | {
                "ceiling": ceiling,
                "kept_fits": bias["kept_fits"] + 1,
                "kept_notable": np.maximum(bias["kept_notable"], large_term_count),
                "kept_residual": np.array(
                    [np.linalg.norm(surface.residual_rms) / (np.sqrt(np.mean(forces**2, 0).sum()) + 1e-30)]
                ),
                "kept_lowest": positions[surface_values.argmin()].astype(float),
            }
        )

    def compute_metrics(self, bias: Arrays) -> dict[str, float]:
        batch_count, rms_change = bias["kept_average"]
        return {
            "rank": compute_rank(unpack_terms(bias)),
            "residual": float(bias["kept_residual"][0]),
            "surface_noise": float(rms_change / math.sqrt(batch_count)) if batch_count else math.nan,
        }

    def get_result_arrays(self, bias: Arrays) -> Arrays:
        names = ("panel_weights", "panel_counts", "panel_visits", "lowest")
        return pack_terms(unpack_terms(bias)) | {name: bias[f"kept_{name}"] for name in names}


def _pack_surface(surface: FittedSurface) -> Arrays:
    average = np.array([surface.batch_count, surface.rms_change])
    return pack_terms(surface.terms) | {"kept_noise": surface.residual_rms, "kept_average": average}
