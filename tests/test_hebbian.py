"""Hopfield networks, Glauber dynamics and Hebbian adaptation, compared with enumeration."""

import numpy as np
import pytest
import xarray as xr
from exact import compute_canonical_mean, create_square_bonds, enumerate_states
from harness import ROOT, assert_bitwise_equal
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import raysample
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.formats.bonds import read_bonds
from raysample.formats.csv import format_csv
from raysample.formats.patterns import read_patterns

SPINS = 2.0 * enumerate_states(10, 2) - 1
RNG = np.random.default_rng(0)
PATTERNS, FIELDS = RNG.choice([-1, 1], (2, 10)), 0.3 * RNG.normal(size=10)
COUPLINGS = np.triu(0.3 * RNG.normal(size=(10, 10)), 1)
TEMPERATURE = 1.5


def enumerate_energies(couplings, fields):
    """Return the energy of every state. Only the entries of `couplings` above the diagonal are used."""
    return -((SPINS @ np.triu(couplings, 1)) * SPINS).sum(1) - SPINS @ fields


def save_rows(directory, name, rows):
    np.savetxt(directory / name, rows)
    return str(directory / name)


def create_config(model, method, temperature=TEMPERATURE, **tables):
    dynamics = {"kind": "glauber", "temperature": temperature}
    return {"model": {"kind": "hopfield", **model}, "dynamics": dynamics, "method": method, **tables}


@pytest.fixture
def network(tmp_path):
    bonds = [(i, j, COUPLINGS[i, j]) for i, j in zip(*np.triu_indices(10, 1), strict=True)]
    return {"couplings": save_rows(tmp_path, "J", bonds), "fields": save_rows(tmp_path, "b", list(enumerate(FIELDS)))}


def assert_normal_residuals(actual, errors, expected, max_error):
    assert np.max(errors) < max_error
    assert np.sqrt(np.mean(((actual - expected) / errors) ** 2)) < 1 + 4 / np.sqrt(2 * len(expected))


def test_glauber_samples_canonical_distribution_of_network(sample, network, tmp_path):
    model = network | {"patterns": save_rows(tmp_path, "stored", PATTERNS)}
    observables = {"E": "energy", "E2": "energy**2", "m": "overlap[1]", "both": "overlap[0] * overlap[1]"}
    tables = {"observables": observables, "cv": {"M": {"expression": "magnetization"}}, "stop": {"steps": 3e7}}
    run = sample(create_config(model, {"kind": "unbiased"}, **tables))
    energies, overlaps = enumerate_energies(COUPLINGS + PATTERNS.T @ PATTERNS / 10, FIELDS), PATTERNS @ SPINS.T / 10
    expected = [
        compute_canonical_mean(energies, TEMPERATURE, values)
        for values in (energies, energies**2, overlaps[1], overlaps.prod(0))
    ]
    assert_normal_residuals(run.observables()["mean"], run.observables().error, expected, max_error=0.05)
    profile = run.free_energy()
    residuals = profile.free_energy.values + TEMPERATURE * np.log(
        [compute_canonical_mean(energies, TEMPERATURE, SPINS.sum(1) == m) for m in profile.M.values]
    )
    assert_normal_residuals(residuals, profile.error, [residuals.mean()] * len(residuals), max_error=0.1)
    assert float(run.minimum().energy) == pytest.approx(energies.min())
    assert (run.minimum().s == SPINS[energies.argmin()]).all()


def test_glauber_samples_ising_lattice(sample):
    model, tables = {"kind": "ising", "shape": [2, 5]}, {"observables": {"E": "energy"}, "stop": {"steps": 1e7}}
    actual = sample(create_config(model, {"kind": "unbiased"}, 3.0, **tables)).observables()
    energies = -sum(SPINS[:, i] * SPINS[:, j] for i, j in create_square_bonds(2, 5))
    assert_normal_residuals(
        actual["mean"], actual.error, [compute_canonical_mean(energies, 3.0, energies)], max_error=0.03
    )


@pytest.mark.parametrize(
    ("rule", "objective", "rate"), [("fields", "overlap", 0.1), ("couplings", "probability", 0.02)]
)
def test_each_rule_increases_its_objective_by_exact_amount(sample, network, tmp_path, rule, objective, rate):
    pattern = PATTERNS[0]
    method = {"kind": "hebbian", "patterns": save_rows(tmp_path, "p", [pattern]), "rule": rule, "rate": rate}
    run = sample(create_config(network, method | {"lessons": 8, "updates": 60, "trials": 40_000}))
    history, values = run.history(), SPINS @ pattern / 10 if rule == "fields" else (pattern == SPINS).all(1)
    increments = (0, pattern) if rule == "fields" else (np.outer(pattern, pattern), 0)
    strengths = rate * np.arange(9)
    expected = [
        compute_canonical_mean(
            enumerate_energies(COUPLINGS + s * increments[0], FIELDS + s * increments[1]), TEMPERATURE, values
        )
        for s in strengths
    ]
    errors = history[f"{objective}_error"].values
    assert history.strength.values == pytest.approx(strengths)
    assert_normal_residuals(history[objective], errors, expected, max_error=(expected[-1] - expected[0]) / 20)
    assert run.status()["state"] == "budget"
    assert "not above 0.95" in run.status()["doubts"][0]
    learnt_couplings = COUPLINGS + strengths[-1] * increments[0]
    assert run.couplings().coupling.values == pytest.approx(learnt_couplings[run.couplings().i, run.couplings().j])
    assert run.fields().field.values == pytest.approx(FIELDS + strengths[-1] * increments[1])


def test_500_spins_learn_25_patterns_and_recall_from_exported_couplings(sample, tmp_path):
    patterns = save_rows(tmp_path, "p", np.random.default_rng(1).choice([-1, 1], (25, 500)))
    run = sample(create_config({"size": 500}, {"kind": "hebbian", "patterns": patterns, "rate": 5e-4}, 1.0))
    assert run.status()["state"] == "converged"
    assert run.overlaps().overlap.min() > 0.95 > run.history().lowest_overlap[-3]
    xr.testing.assert_identical(xr.open_zarr(f"{run.location}/result.zarr"), run.overlaps())
    (tmp_path / "learnt.csv").write_text(format_csv(run.couplings()))
    recall = {"kind": "hebbian", "patterns": patterns, "rule": "recall", "noise": 0.15}
    assert (
        sample(create_config({"couplings": str(tmp_path / "learnt.csv")}, recall, 0.5)).overlaps().overlap.min() > 0.95
    )


def test_recall_fails_far_above_capacity(sample, tmp_path):
    patterns = save_rows(tmp_path, "p", np.random.default_rng(1).choice([-1, 1], (125, 500)))
    run = sample(create_config({"patterns": patterns}, {"kind": "hebbian", "rule": "recall", "trials": 8}, 0.05))
    assert run.overlaps().overlap.mean() < 0.5
    assert run.status()["state"] == "budget"


def test_resumed_learning_is_bitwise_equal(sample):
    uninterrupted, resumed = (
        sample("hebbian.toml", "run.actors=2", "method.trials=50", *stop) for stop in ([], ["stop.steps=9e6"])
    )
    assert resumed.status()["state"] == "budget" and resumed.overlaps().trials.min() >= 50
    for _ in range(2):
        raysample.resume(resumed.location, local=True, overrides=["stop.steps="])
        assert resumed.status()["state"] == "converged"
        assert_bitwise_equal(uninterrupted.location, resumed.location)
        assert resumed.history().lesson.values.tolist() == uninterrupted.history().lesson.values.tolist()


@given(
    arrays(bool, st.tuples(st.integers(1, 4), st.integers(2, 12))),
    st.sampled_from([("1", "-1"), ("+1", "−1"), ("1.0", "-1.0e+00"), ("1", "0"), ("+", "-"), ('"1"', '"-1"')]),
    st.sampled_from([" ", ",", "; ", "\t", ""]),
    st.sampled_from(["", "My patterns\n", "# 2 patterns\n\n", "s0,s1\n"]),
    st.sampled_from(["\n", "\r\n", "\n\n", ",\n"]),
)
def test_patterns_parse_in_common_formats(is_up, signs, separator, title, ending):
    separator = separator or " " * (len(signs[1]) > 1)
    text = title + "".join(separator.join(signs[not up] for up in row) + ending for row in is_up.tolist())
    np.testing.assert_array_equal(read_patterns(text, "p"), 2.0 * is_up - 1)


@pytest.mark.parametrize("text", [",0,1,2\n0,1,0,1\n1,0,0,1", '"","V1","V2","V3"\n"1",1,-1,1\n"2",-1,-1,1'])
def test_pandas_and_r_row_indices_are_ignored(text):
    assert read_patterns(text, "p").tolist() == [[1, -1, 1], [-1, -1, 1]]


@pytest.mark.parametrize(
    "text", ["0;1;2,5\n1;2;3", "weight,i,j\n2.5,0,1\n3,1,2", ",i,j,J\n0,0,1,2.5\n1,1,2,3", "0,1,2.5;\n1,2,3;"]
)
def test_couplings_parse_in_spreadsheet_formats(text):
    bonds = read_bonds(text, "J", None)
    assert (bonds.pairs.tolist(), bonds.strengths.tolist()) == ([[0, 1], [1, 2]], [2.5, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 -1 1\n1 -1", "line 2: this pattern has 2 spins, but the first has 3"),
        ("1 0 -1", "both 0 and -1"),
        ("1 2 1", "line 1: a spin is 1 or -1"),
        ("1,,1\n-1,,1", "line 1: a cell is empty"),
        ("1\n-1\n1", "holds no pattern"),
        ("n/a 1 -1\n1 1 1", "line 1: a spin is"),
        ("- - -\n1 1 -1", "line 2: write all patterns in numbers"),
        ("010\n111\n010\n\n111\n101\n111", "If each is a picture"),
        ("1,1\n#DIV/0!,1", "line 2: a cell holds the spreadsheet error #DIV/0!"),
        ("1" * 2001, "at most 2,000 spins"),
        ("10\n" * 1001, "at most 1,000 patterns"),
    ],
    ids=range(11),
)
def test_ambiguous_pattern_file_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        read_patterns(text, "p")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.size=99", "have 100 spins, but the model has 99"),
        ("model.size=", "model: give size"),
        ("method.patterns=", "method.patterns is missing"),
        ("model={kind='ising', shape=[10, 10]}", "adapts the model 'hopfield'"),
        ("model.fields=spin_glass.txt", "line 2: expected a site and its field"),
    ],
)
def test_invalid_input_reports_cause(override, message):
    with pytest.raises(InputError, match=message):
        RunSpec(Config.load(ROOT / "configs" / "hebbian.toml", [override]))
