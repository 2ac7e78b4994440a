"""Automatic selection of run.precision, and CVs whose exponentials leave the floating-point range."""

import numpy as np
import pytest
from exact import assert_free_energy, assert_within_errors, compute_bin_free_energies
from harness import ROOT
from scipy.special import softmax

import raysample
from raysample import Config, InputError
from raysample.api import build_run_spec


def create_config(energy, coordinates, cv, **tables):
    return {
        "model": {"kind": "expression", "energy": energy, "coordinates": coordinates},
        "dynamics": {"kind": "langevin", "temperature": 1},
        "cv": cv,
        "method": {"kind": "abf"},
    } | tables


def get_precision(table):
    return build_run_spec(Config.from_dict(table)).config.run.precision


def test_entropy_is_exact_with_a_large_constant_in_the_energy(sample):
    energy = "1e6 + " + " + ".join(f"x[{index}]**2" for index in range(6))
    cv = {"E": {"expression": "energy", "min": 1e6, "max": 1e6 + 10, "bins": 100}}
    table = create_config(energy, {"x": {"shape": [6]}}, cv, method={"kind": "entropic"})
    entropy = sample(table, "dynamics.kind=metropolis").entropy()
    assert_within_errors(entropy.entropy, entropy.error, np.log(np.diff(np.linspace(0, 10, 101) ** 3)), 0.02)


def test_profile_is_exact_far_from_the_origin_and_resume_keeps_the_precision(sample):
    coordinates = {"x": {"min": 1e5 - 1.6, "max": 1e5 + 1.6}, "y": {"start": 0}}
    energy = "8*((x - 1e5)**2 - 1)**2 + 2*(y - (x - 1e5))**2"
    run = sample(create_config(energy, coordinates, {"x": {"expression": "x"}}), "stop.error=0.01")
    assert_free_energy(
        run.free_energy(), compute_bin_free_energies(lambda x: 8 * (x**2 - 1) ** 2, [(-1.6, 1.6)], [64]), 0.01
    )
    with pytest.raises(InputError, match="the run was made with 'double'"):
        raysample.resume(run.location, local=True, overrides=["run.precision=single"])


@pytest.mark.parametrize(
    ("energy", "expected"),
    [
        ("x**2 + y**2", "single"),
        ("x**2 + 1e12*y**2", "single"),
        ("x**2 + (y - 100)**2", "single"),
        ("x**2 + y**2 - 1e7", "double"),
        ("x**2 + (y - 1e6)**2", "double"),
        ("x**2 + 1e7*(1 - cos(y))", "double"),
    ],
)
def test_precision_follows_the_rounding_error_at_likely_states(energy, expected):
    table = create_config(energy, {"x": {"min": -2, "max": 2}, "y": {"start": 0.5}}, {"x": {"expression": "x"}})
    assert get_precision(table) == expected


@pytest.mark.parametrize("name", ["mueller", "duffing", "ising32", "lj13", "rotors8", "ala2"])
def test_examples_keep_single_precision(name):
    assert build_run_spec(Config.load(ROOT / "configs" / f"{name}.toml")).config.run.precision == "single"


def test_explicit_precision_is_kept_with_a_warning(caplog):
    table = create_config("x**2 + 1e7", {"x": {"min": -2, "max": 2}}, {"x": {"expression": "x"}})
    assert get_precision(table | {"run": {"precision": "single"}}) == "single"
    assert "rounds model.energy too coarsely" in caplog.text


def test_constant_too_large_for_double_precision_is_rejected():
    with pytest.raises(InputError, match=r"model\.energy.*even in double precision"):
        get_precision(create_config("x**2 + 1e16", {"x": {"min": -2, "max": 2}}, {"x": {"expression": "x"}}))


def test_path_cv_keeps_states_where_every_exponential_underflows(sample):
    """The progress depends on x alone, while y scales all terms by as little as exp(-1000)."""
    images = np.linspace(-1, 1, 5)
    terms = [f"exp(-3*(x - {image})**2 - 1000*y**2)" for image in images]
    numerator = " + ".join(f"{index}*{term}" for index, term in enumerate(terms))
    cv = {"s": {"expression": f"({numerator})/({' + '.join(terms)})", "min": 0.5, "max": 3.5, "bins": 12}}
    run = sample(create_config("x**2 + 2*(y - x)**2", {"x": {}, "y": {}}, cv))
    x = np.linspace(-3, 3, 200_001)
    progress = softmax(-3 * (x[:, None] - images) ** 2, 1) @ np.arange(5)
    assert_free_energy(
        run.free_energy(), -np.log(np.histogram(progress, 12, (0.5, 3.5), weights=np.exp(-(x**2)))[0]), 0.02
    )


def test_steep_logistic_term_does_not_exclude_states(sample):
    table = create_config("1/(1 + exp(-1000*x))", {"x": {"min": -1, "max": 1}}, {"x": {"expression": "x", "bins": 10}})
    expected = compute_bin_free_energies(lambda x: 0.5 + 0.5 * np.tanh(500 * x), [(-1, 1)], [10_000])
    assert_free_energy(sample(table).free_energy(), -np.log(np.exp(-expected).reshape(10, -1).sum(1)), 0.02)
