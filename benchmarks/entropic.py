"""Entropic sampling: time to a stated error on Ising lattices and Duffing oscillators."""

from unittest.mock import patch

import numpy as np
from measure import (
    compute_residuals,
    load_reference,
    measure_c_step_rate,
    measure_step_rate,
    report_metric,
    run_case,
    score_run,
    score_seeds,
)

from raysample.formats.bonds import Bonds


def benchmark_ising():
    c_rate, rate = measure_c_step_rate(), measure_step_rate("ising32", seconds=10)
    report_metric("ising32, moves/s", rate)
    report_metric("  scaled to a core where the C baseline reaches 2.9e7", rate * 2.9e7 / c_rate, minimum=1.7e9)
    score = score_seeds("ising32", 5)
    report_metric("ising32 until it stops, mean error in ln g", score.mean_error, maximum=0.02)
    report_metric("  CPU seconds", score.cpu_seconds, maximum=4)
    with patch.object(Bonds, "is_bipartite", return_value=False):
        score = score_seeds("ising32", 5, "stop={seconds=3.5}")
    report_metric("ising32 after 3.5 s without its mirror symmetry, mean error", score.mean_error)
    for size, seed_count in ((16, 9), (64, 1)):
        score = score_seeds("ising32", seed_count, f"model.shape=[{size},{size}]", reference_name=f"ising{size}")
        report_metric(f"Ising {size} until it stops, mean error", score.mean_error, maximum=0.02)
        report_metric("  CPU seconds", score.cpu_seconds)


def benchmark_duffing(dynamics, rule):
    expected, expected_thermo = (
        load_reference("duffing"),
        load_reference("duffing_thermo").query("1 <= temperature <= 5"),
    )
    with run_case("duffing", f"dynamics.kind={dynamics}", f"method.rule={rule}") as run:
        score = score_run(run, "duffing")
        report_metric(f"duffing by {dynamics}, rule {rule}: RMS error of S", score.rms_error, maximum=0.01)
        report_metric("  CPU seconds", score.cpu_seconds)
        relative_errors = run.entropy().diffusion.sel(E=expected.E.values).values / expected.diffusion.values - 1
        report_metric("  D(E), RMS relative error", np.sqrt(np.mean(relative_errors**2)), maximum=0.02)
        report_metric("  D(E), worst bin", abs(relative_errors).max())
        thermo, max_ratio = run.thermo(expected_thermo.temperature.values), 0
        for name, min_tolerance in (("energy", 0.1), ("heat_capacity", 0), ("X", 0.02), ("cooling_rate", 0)):
            tolerance = np.maximum(0.02 * abs(expected_thermo[name].values), min_tolerance)
            max_ratio = max(max_ratio, (abs(thermo[name].values - expected_thermo[name].values) / tolerance).max())
        report_metric("  worst of U, C, <X> and the cooling rate, as a fraction of 2%", max_ratio, maximum=1)
        report_metric("  |Tc - 2.484|", abs(float(run.transition().temperature[0]) - 2.484), maximum=0.01)


def benchmark_joint_entropy():
    with run_case("duffing_joint") as run:
        for temperature in (5.0, 2.5, 1.7):
            actual, expected = run.free_energy("X", temperature), load_reference(f"duffing_joint_X_at_{temperature}")
            residuals, _ = compute_residuals(actual.free_energy, actual.error, expected.free_energy, 6 * temperature)
            report_metric(f"duffing_joint, p(X) at T = {temperature}, kT", residuals.std() / temperature, maximum=0.05)


if __name__ == "__main__":
    for kind in ("metropolis", "overdamped"):
        for name in ("ratios", "histogram", "diffusion"):
            benchmark_duffing(kind, name)
    benchmark_joint_entropy()
    benchmark_ising()
