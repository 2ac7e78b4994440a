"""The estimate from the merged tallies, its error, and the checks that the error is reliable."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays, flatten_other_axes
from raysample.config.run_spec import RunSpec
from raysample.diagnostics.mixing import find_unmixed_observable
from raysample.methods.base import EquilibriumMethod
from raysample.methods.systematic import add_systematic_error
from raysample.models.base import ContinuousModel
from raysample.statistics.blocks import Block, BlockSums, build_replicates
from raysample.statistics.estimate import ROUNDING_ERROR, Estimate

_DRIFT_LIMIT = 2.5  # standard errors between the early and the late samples
_OBSERVABLE_DRIFT_LIMIT = 2.0  # the same limit for a single observable
_MIN_SPLIT_FRACTION = 0.15  # the minimum fraction of the samples on each side of that comparison
_MIN_GROUP_COUNT = 6
_MIN_TRIPS_PER_WALKER = 2
_MIN_STABLE_REFITS = 3
_MAX_SINGLE_BIN_SWEEPS = 5000  # per walker; by then the bias should have moved it out of its bin


class ExplorationState(NamedTuple):
    """The state of the run when it last explored new bins or had a large bias update."""

    explored_bin_count: int = 0
    equilibration_step: int = 0
    stable_refit_count: int = 0  # refits since `equilibration_step`


@dataclass(frozen=True)
class ConvergenceReport:
    step_count: int = 0
    estimate: Estimate | None = None
    error: float = math.nan
    error_bound: float = math.nan  # the 95% upper confidence bound of `error`
    failed_checks: list[str] = field(default_factory=lambda: ["no sample is within the CV grid yet"])
    cannot_converge: bool = False  # whether further sampling cannot clear the first of `failed_checks`
    metrics: dict[str, float] = field(default_factory=dict)
    result_tables: dict[str, Arrays] = field(default_factory=dict)  # the exports that need no estimate, as columns
    summary: dict[str, str] = field(default_factory=dict)  # lines for the status
    stop_decision: tuple[str, str] | None = None  # the final state and its reason, if the method ends the run


def assess_convergence(
    run_spec: RunSpec, block_sums: BlockSums, bias: Arrays, exploration: ExplorationState, walker_count: int
) -> ConvergenceReport:
    if not block_sums.blocks:
        return ConvergenceReport()
    blocks = [block for block in block_sums.blocks if block.first_step >= max(exploration.equilibration_step, 1)]
    if len(blocks) < 2 or block_sums.step_count < 2 * exploration.equilibration_step:
        blocks = block_sums.get_late_blocks()
    assessment, has_transient = _assess_blocks(run_spec, block_sums, bias, blocks, exploration, walker_count)
    while has_transient and len(blocks) > 2:
        blocks = blocks[1:]
        trimmed, has_transient = _assess_blocks(run_spec, block_sums, bias, blocks, exploration, walker_count)
        if assessment.metrics.get("drift", 0.0) > _DRIFT_LIMIT or trimmed.error < assessment.error / 2:
            assessment = trimmed
    return assessment


def _assess_blocks(
    run_spec: RunSpec,
    block_sums: BlockSums,
    bias: Arrays,
    blocks: list[Block],
    exploration: ExplorationState,
    walker_count: int,
) -> tuple[ConvergenceReport, bool]:
    """Also return whether the first block may contain a transient: there is drift, or one group is an outlier."""
    method = run_spec.method
    assert isinstance(method, EquilibriumMethod)
    step_counts = [block.step_count for block in blocks]
    start_fractions = np.cumsum([0, *step_counts[:-1]]) / sum(step_counts)
    split = int(abs(start_fractions - 0.5).argmin())
    early_fraction = float(start_fractions[split])
    replicates = build_replicates(blocks, split)
    totals = replicates.totals[0]
    metrics = run_spec.compute_metrics(totals) | method.compute_bias_metrics(bias)
    if not totals["pooled"][:, 0].any() or not replicates.sums[0, :, 0].any():
        return ConvergenceReport(block_sums.step_count, metrics=metrics), False
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = method.compute_estimate(replicates)
        main_result = estimate.compute_main_result(run_spec.config.stop.window)
    if systematic_error := run_spec.dynamics.tuner.estimate_systematic_error(totals):
        model = run_spec.model
        assert isinstance(model, ContinuousModel)
        records = totals["list_grouped_states" if "list_grouped_states" in totals else "list_states"]
        estimate = add_systematic_error(estimate, systematic_error, model, method.observables, records)
    log_unit = (estimate.temperature or 1.0) * estimate.is_binned  # zero if the main result is not a logarithm
    sampling_error = math.hypot(_compute_rms(estimate.compute_error(main_result)), ROUNDING_ERROR * log_unit)
    error = math.hypot(sampling_error, systematic_error * log_unit)
    drift_scale = math.sqrt(early_fraction * (1 - early_fraction))  # scales the early-late gap to all samples
    is_comparable = _MIN_SPLIT_FRACTION <= early_fraction <= 1 - _MIN_SPLIT_FRACTION
    gap = _compute_rms(main_result[-2] - main_result[-1]) if split else 0.0
    drift = gap * drift_scale / max(sampling_error, 1e-300)

    incomplete_reason = method.get_incomplete_reason(estimate, totals) or method.describe_missing_evidence(replicates)
    # Walkers lag behind a bias that changes fast, and all groups share the error, so the jackknife cannot show it.
    is_after_burn_in = blocks[0].first_step >= exploration.equilibration_step
    is_equilibrated = _is_bias_stable(method, block_sums, bias, totals, exploration) and is_after_burn_in
    round_trips = float(totals["trips"].min(initial=math.inf))
    reason = method.get_failure_reason(totals)
    unmixed_name = find_unmixed_observable(method.mixing_observables, block_sums.sum_late_blocks())
    trips_message = f"too few round trips: {round_trips:.0f} among {walker_count} walkers{reason and '; '}{reason}"
    mixing_message = f"walkers stay apart in {unmixed_name}: a barrier or a slow coordinate is not among the CVs"
    group_count = len(replicates.group_fractions)
    drifting_name = _find_drifting_observable(estimate, drift_scale) if split else None
    checks = {
        "not equilibrated: walkers were still exploring new bins, or bias updates were large": not is_equilibrated,
        trips_message: round_trips < _MIN_TRIPS_PER_WALKER * walker_count,
        mixing_message: unmixed_name is not None,
        f"the mean of {drifting_name} drifts between the early and late samples": drifting_name is not None,
        f"the early and the late samples differ by {drift:.1f} standard errors": drift > _DRIFT_LIMIT,
        "the run is too short to test for drift between its early and late samples": not is_comparable,
        "too few groups of walkers have samples for an error estimate": group_count < _MIN_GROUP_COUNT,
    }
    failed_checks = [incomplete_reason] if incomplete_reason else []
    failed_checks += [message for message, has_failed in checks.items() if has_failed]
    cannot_converge = bool(incomplete_reason) and not method.can_fill_gaps and is_comparable and drift <= _DRIFT_LIMIT
    stored_estimate = replace(estimate.truncate_replicates(1 + group_count), is_equilibrated=is_equilibrated)
    stored_estimate = method.attach_bias(stored_estimate, bias)
    deviations = main_result[1 : len(stored_estimate.log_weight)] - main_result[0]
    group_variances = (deviations**2).sum(1)
    secondary_errors = method.compute_secondary_errors(stored_estimate, run_spec.config.stop.window)
    main_bound = math.hypot(sampling_error * _compute_bound_factor(deviations), systematic_error * log_unit)
    error_bound = max([main_bound, *(entry.error / entry.tolerance_factor for entry in secondary_errors)])
    metrics |= {f"error_of_{entry.name}": entry.error for entry in secondary_errors}
    failed_checks += [
        f"the error of the {entry.name}, {entry.error:.2g}, is above {entry.tolerance_factor:g} times stop.error"
        for entry in secondary_errors
        if entry.error > entry.tolerance_factor * run_spec.config.target_error > 0
    ]
    assessment = ConvergenceReport(
        block_sums.step_count,
        stored_estimate,
        error,
        error_bound,
        failed_checks,
        cannot_converge,
        metrics | {"drift": drift},
    )
    if method.can_fill_gaps and (name := _find_single_bin_cv(estimate, _MAX_SINGLE_BIN_SWEEPS * walker_count)):
        cause = f"all samples have one value of {name}, to within a bin: it is constant, or its range is far too wide"
        assessment = replace(assessment, stop_decision=("failed", cause))
    return assessment, drift > _DRIFT_LIMIT or group_variances.max() > 0.7 * group_variances.sum()


def _is_bias_stable(
    method: EquilibriumMethod, block_sums: BlockSums, bias: Arrays, totals: Arrays, exploration: ExplorationState
) -> bool:
    """Return whether the second half of the run explored no new bins, and `totals` covers all explored bins."""
    bin_count = method.count_explored_bins(bias, block_sums.compute_time_weighted_sums())
    covered_bin_count = min(exploration.explored_bin_count, method.count_explored_bins(bias, totals))
    return (
        bin_count <= (1 + method.max_new_bin_fraction) * covered_bin_count
        and block_sums.step_count >= 2 * exploration.equilibration_step
        and exploration.stable_refit_count >= _MIN_STABLE_REFITS
    )


def _find_drifting_observable(estimate: Estimate, drift_scale: float) -> str | None:
    """Return an observable whose early and late means differ. The limit is corrected for multiple comparisons."""
    drift_limit = _OBSERVABLE_DRIFT_LIMIT + 0.3 * math.log(max(len(estimate.averages), 1))
    for name, means in estimate.averages.items():
        if abs(means[-2] - means[-1]) * drift_scale > drift_limit * estimate.compute_error(means) + 1e-6 * abs(
            means[0]
        ):
            return name
    return None


def _find_single_bin_cv(estimate: Estimate, sample_threshold: float) -> str | None:
    """Return the name of a biased CV that has more than `sample_threshold` samples, all in one bin."""
    axes, bin_counts = estimate.grid.axes, estimate.bin_counts.reshape(estimate.grid.shape)
    marginals = {axis.name: flatten_other_axes(bin_counts, index).sum(1) for index, axis in enumerate(axes)}
    marginals |= {
        profile.axis.name: profile.bin_counts for profile in estimate.profiles[: estimate.biased_profile_count]
    }
    return next((name for name, counts in marginals.items() if counts.max() == counts.sum() > sample_threshold), None)


def _compute_bound_factor(deviations: Array) -> float:
    """Return the ratio of the error's 95% upper bound to the error. It grows as the rank of `deviations` falls.

    A jackknife error is noisy, so stopping when it first falls below the target would favour underestimates.
    """
    gram_matrix = deviations @ deviations.T
    effective_rank = np.trace(gram_matrix) ** 2 / max((gram_matrix**2).sum(), 1e-300)
    return 1 + 1.65 / math.sqrt(max(2 * (len(deviations) - 1) * effective_rank, 2))


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else math.nan
