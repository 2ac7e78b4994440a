"""Large walker counts: the steps needed to converge, and the true error of converged runs."""

import numpy as np
from measure import compute_residuals, load_reference, report_metric, run_case, score_run

# The stop error, and the standard error of the reference.
CASES = {"ising32": (0.02, 0.0), "ala2": (0.1, 0.074)}
SMALL_WALKER_COUNTS, SEED_COUNT = (16, 32, 64, 128), 10


def compute_true_error(run, case):
    """Return the RMS residual from the reference, corrected for the reference's noise, in `stop.error` units."""
    if case != "ala2":
        return score_run(run, case).rms_error
    actual = run.free_energy().free_energy
    residuals, _ = compute_residuals(actual, actual, load_reference(case).free_energy, 20)
    return np.sqrt(max(np.mean(residuals**2) - CASES[case][1] ** 2, 0))


def run_seeds(case, seed_count, *overrides):
    """Return arrays over seeds: steps, final walker count, is converged, reported error and true error."""
    rows = []
    for seed in range(1, seed_count + 1):
        with run_case(case, f"seed={seed}", *overrides) as run:
            status = run.status()
            reported = status["steps"], status["walkers"], status["state"] == "converged", status["error"] or np.nan
            rows.append([*reported, compute_true_error(run, case)])
    return np.array(rows).T


def measure_convergence_steps(case, walker_count):
    step_counts, active_counts, _, reported_errors, true_errors = run_seeds(
        case, SEED_COUNT, f"run.walkers={walker_count}"
    )
    report_metric(f"{case}, {walker_count} walkers: median steps", np.median(step_counts))
    report_metric("  runs that ended with all walkers active", np.sum(active_counts == walker_count))
    report_metric("  median true error", np.median(true_errors), maximum=CASES[case][0])
    report_metric(
        "  RMS of the true error over the reported one", np.sqrt(np.mean((true_errors / reported_errors) ** 2))
    )
    return np.median(step_counts)


def benchmark_step_budgets(case, convergence_steps):
    for fraction in (0.1, 0.4, 0.7, 1, 2):
        _, active_counts, converged, reported_errors, true_errors = run_seeds(
            case, 3, "run.walkers=65536", f"stop.steps={fraction * convergence_steps:.0f}"
        )
        report_metric(
            f"{case}, 65536 walkers, {fraction * convergence_steps:.2g} steps: of 3 runs, converged", converged.sum()
        )
        report_metric("  runs that ended with all walkers active", np.sum(active_counts == 65536))
        report_metric("  worst true error over the reported one", np.nanmax([0, *true_errors / reported_errors]))
        report_metric(
            "  worst true error of a converged run",
            np.max(true_errors[converged > 0], initial=0),
            maximum=2 * CASES[case][0],
        )


def benchmark_error_target(case, error):
    """Equilibration alone may reach the default error. At this `error`, production does most of the steps."""
    for walker_count in (64, 4096):
        step_counts, active_counts, _, _, true_errors = run_seeds(
            case, 3, f"run.walkers={walker_count}", f"stop.error={error}"
        )
        report_metric(
            f"{case} to {error}, {np.median(active_counts):.0f} walkers active: median steps", np.median(step_counts)
        )
        report_metric("  median true error", np.median(true_errors))


if __name__ == "__main__":
    for name in CASES:
        min_steps = min(measure_convergence_steps(name, walker_count) for walker_count in SMALL_WALKER_COUNTS)
        report_metric(
            "  steps over those of the best count", measure_convergence_steps(name, 4096) / min_steps, maximum=2
        )
        benchmark_step_budgets(name, min_steps)
    benchmark_error_target("ala2", 0.05)
