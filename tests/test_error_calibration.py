"""Reported errors match the true errors in both directions: halved or doubled errors fail these tests."""

import numpy as np
import pytest
from exact import compute_bin_free_energies, create_square_bonds, enumerate_states

SEED_COUNT = 48


def measure_abf(sample, seed):
    config = {
        "seed": seed,
        "model": {
            "kind": "expression",
            "energy": "3*cos(x) + y**2",
            "coordinates": {"x": {"min": 0, "max": 6}, "y": {}},
        },
        "dynamics": {"kind": "langevin", "temperature": 1},
        "cv": {"x": {"expression": "x", "bins": 24}},
        "method": {"kind": "abf"},
    }
    result = sample(config, "stop={steps=1e6}").free_energy()
    expected = compute_bin_free_energies(lambda x: 3 * np.cos(x), [(0, 6)], [24])
    residuals = result.free_energy.values - expected
    return residuals - residuals.mean(), result.error.values


def measure_entropic(sample, seed):
    result = sample("ising32.toml", "model.shape=[4,4]", f"seed={seed}", "stop={steps=2e6}").entropy().dropna("E")
    spins, bonds = 1 - 2 * enumerate_states(16, 2), np.array(create_square_bonds(4, 4))
    _, counts = np.unique(-spins[:, bonds].prod(-1).sum(1), return_counts=True)
    return result.entropy.values - np.log(counts), result.error.values


@pytest.mark.slow
@pytest.mark.parametrize("measure", [measure_abf, measure_entropic])
def test_mean_squared_error_matches_reported_variance(sample, measure):
    pairs = [measure(sample, seed) for seed in range(1, SEED_COUNT + 1)]
    squared_errors, variances = np.mean(np.square(pairs), -1).T
    log_ratio = np.log(squared_errors.mean() / variances.mean())
    standard_error = np.std(squared_errors / squared_errors.mean() - variances / variances.mean()) / np.sqrt(SEED_COUNT)
    # A factor of 2 in the errors shifts `log_ratio` by ln 4, so the tolerance must be below half of that.
    assert abs(log_ratio) < 3.5 * standard_error < np.log(2)
