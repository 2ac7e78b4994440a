"""Exports, compared with exact results."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

from raysample.analysis.regions import integrate_region
from raysample.analysis.thermo import Thermo, round_temperatures
from raysample.errors import InputError
from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate

DOUBLE_WELL = {
    "model": {
        "kind": "expression",
        "energy": "8*(x**2-1)**2 + 2*(error-x)**2 + x",
        "coordinates": {"x": {"min": -1.6, "max": 1.6}, "error": {"start": 0}},
    },
    "dynamics": {"kind": "langevin", "temperature": 1},
    "cv": {"x": {"expression": "x+error", "min": -2.5, "max": 2.5, "bins": 50}},
    "method": {"kind": "abf"},
    "stop": {"steps": 5e6},
}


def test_cv_and_result_columns_take_precedence_over_coordinate_names(sample):
    run = sample(DOUBLE_WELL)
    states, basins = run.states(), run.basins()
    np.testing.assert_allclose(states.x, states["model.x"] + states["model.error"], atol=1e-5)
    assert basins.x.values == pytest.approx([-2, 2], abs=0.3)
    assert basins.error[0] == 0 < basins.error[1] < 0.1


def test_difference_is_exact_with_bound_inside_steep_bin(sample):
    model = {"kind": "expression", "energy": "x**2/2", "coordinates": {"x": {"min": -5, "max": 10}}}
    run = sample(DOUBLE_WELL | {"model": model, "cv": {"x": {"expression": "x", "bins": 15}}, "stop": {}})
    result = run.difference({"x": (6.5, 10)})
    assert abs(result.difference - np.log(norm.cdf(6.5) / norm.sf(6.5))) < 4 * result.error < 0.2


def test_region_integral_matches_correlated_normal_cdf():
    distribution = multivariate_normal([0.3, -0.2], [[1, 0.6], [0.6, 1]])
    grid = Grid((Axis("x", -3, 3, 8), Axis("y", -3, 3, 6)))
    corners = np.stack(np.meshgrid(np.linspace(-3, 3, 9), np.linspace(-3, 3, 7), indexing="ij"), -1)
    log_weight = np.log(np.diff(np.diff(distribution.cdf(corners), axis=0), axis=1)).reshape(1, -1)
    expected = distribution.cdf([2.9, 0.7], lower_limit=[1.1, 0.2])
    region = {"x": (1.1, 2.9), "y": (0.2, 0.7)}
    assert np.exp(integrate_region(grid, log_weight, region)) == pytest.approx(expected, rel=1e-3)
    outside = np.exp(integrate_region(grid, log_weight, region, complement=True))
    assert outside == pytest.approx(np.exp(log_weight).sum() - expected, rel=1e-4)


@given(strategies.integers(0, 2**32), strategies.booleans(), strategies.integers(2, 9))
def test_region_and_complement_sum_to_total_on_noisy_data(seed, periodic, bin_count):
    rng = np.random.default_rng(seed)
    log_weight = rng.normal(size=(3, bin_count)) * rng.choice([0.1, 3, 30])
    log_weight[:, 1:][:, rng.random(bin_count - 1) < 0.2] = np.nan
    grid, region = Grid((Axis("x", 0, 1, bin_count, periodic),)), {"x": tuple(rng.uniform(-0.2, 1.2, 2))}
    integrals = [integrate_region(grid, log_weight, region, complement=flag) for flag in (False, True)]
    actual, expected = (logsumexp(np.nan_to_num(logs, nan=-np.inf), 0) for logs in (integrals, log_weight.T))
    assert actual == pytest.approx(expected, abs=1e-4)


TWO_SITES = """
import numpy as np
def level(value): return np.where(value == 2, 10, value)
def start(random, sites): return random.integers(0, 3, sites)
def energy(s): return level(s[0]) + level(s[1])
def move(s, pick):
    i, new = pick(2), pick(3)
    return [(i, new)], level(new) - level(s[i])
"""


@pytest.fixture
def sample_two_sites(sample, tmp_path):
    def run_range(low, high):
        (tmp_path / "m.py").write_text(TWO_SITES)
        config = {
            "model": {"kind": "python", "file": tmp_path / "m.py", "sites": 2},
            "dynamics": {"kind": "metropolis"},
            "cv": {"E": {"expression": "energy", "min": low - 0.5, "max": high + 0.5, "bins": high - low + 1}},
            "method": {"kind": "entropic"},
            "stop": {"error": 0.005},
        }
        return sample(config)

    return run_range


@pytest.mark.parametrize("margin", [0, 5])
def test_thermo_of_complete_discrete_spectrum_is_exact(sample_two_sites, margin):
    run, levels = sample_two_sites(-margin, 20 + margin), np.array([0, 1, 10])
    for temperature in (0.3, 1, 20):
        result = run.thermo(temperature)
        expected = 2 * np.average(levels, weights=np.exp(-levels / temperature))
        assert abs(result.energy - expected) < 4 * result.energy_error < 0.04 * expected
    result = run.difference({"E": (0, 2)}, temperature=20)
    weights = np.exp(-np.add.outer(levels, levels) / 20)
    assert abs(result.difference - 20 * np.log(weights.sum() / weights[:2, :2].sum() - 1)) < 4 * result.error < 0.5


def test_thermo_rejects_range_that_omits_distant_level(sample_two_sites):
    with pytest.raises(InputError, match="reaches above the sampled range"):
        sample_two_sites(0, 11).thermo(20)


def test_heat_capacity_peak_is_found_in_narrow_temperature_range():
    """Two Gaussian phases have equal weight at T = 1. The energy range is valid only for T within 1% of that."""
    axis = Axis("E", -2500.5, 2500.5, 5001, is_discrete=True)
    energy = axis.centres
    entropy = energy + np.logaddexp(norm.logpdf(energy, -1500, 215), norm.logpdf(energy, 1500, 215))
    estimate = Estimate("entropy", Grid((axis,)), None, np.ones(1), entropy[None], energy, energy_axis=0)
    thermo = Thermo(replace(estimate, open_ends=[(True, True)], is_equilibrated=True))
    assert thermo.find_heat_capacity_peak() == pytest.approx(1, abs=1e-5)
    temperatures = round_temperatures(thermo.find_valid_temperatures())[1:-1]
    assert len(set(temperatures)) == len(temperatures) >= 20
    assert not any(thermo.get_failure_reason(thermo.compute_ensemble(temperature)) for temperature in temperatures)
