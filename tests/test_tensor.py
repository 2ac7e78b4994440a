"""Tensor ABF against exact free energies, and unit tests of its fit."""

import numpy as np
import pytest
from exact import assert_free_energy, assert_within_errors, compute_bin_free_energies, load_reference
from hypothesis import given, settings
from hypothesis import strategies as st
from rotors import Rotors

from raysample.analysis.structures import select_basin_states
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.methods.tensor.fitting import FittedSurface, update_surface
from raysample.methods.tensor.joint_histograms import JointHistograms
from raysample.methods.tensor.records import GROUP_COLUMN
from raysample.methods.tensor.splines import compute_modes
from raysample.methods.tensor.terms import Term, compute_derivatives, create_zero_terms, evaluate_terms, group_by_cvs
from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate, Profile

SEEDS = st.integers(0, 2**32 - 1)


def test_shuffled_chain_gives_exact_profiles_couplings_and_negligible_cv(sample):
    chain = Rotors(5, Rotors.create_chain(4).terms)
    run = sample(chain.create_config(["t3", "t5", "t1", "t4", "t2"]), "stop.error=0.1")
    assert run.status()["state"] == "converged"
    profiles = run.free_energy().to_dataframe()
    for angle, name in enumerate(chain.names, 1):
        profile = profiles[profiles.cv == name]
        assert_within_errors(profile.free_energy, profile.error, chain.compute_free_energy(angle), 0.1, window=6)
    assert_free_energy(run.free_energy(["t2", "t4"]), chain.compute_free_energy(2, 4), 0.2, window=6)
    points = np.random.default_rng(0).uniform(0, 2 * np.pi, (500, 5))
    assert np.std(run.free_energy_at(points[:, [2, 4, 0, 3, 1]]) - chain.evaluate_surface(points)) < 0.3
    assert 0 < run.history().residual[-1] < 0.5

    table = run.cvs().to_dataframe()
    pairs = {frozenset(pair) for pair in table[table.partner != ""][["cv", "partner"]].values}
    assert pairs == {frozenset(pair.split()) for pair in ("t1 t2", "t2 t3", "t3 t4", "t1 t3")}
    assert list(table[table.role != "coupled"][["cv", "role"]].itertuples(index=False)) == [("t5", "negligible")]
    t3, t4 = np.meshgrid(*[run.cvs(["t3", "t4"]).t3.values] * 2, indexing="ij")
    assert np.std(run.cvs(["t3", "t4"]).coupling - abs(3 * np.cos(t3 - 2 * t4) + 1.5 * np.sin(t3 + t4))) < 0.15
    with pytest.raises(InputError, match="each one and each pair"):
        run.free_energy(["t1", "t2", "t3"])


def test_torus_free_energy_matches_grid_abf(sample):
    tensor_run, grid_run = (
        sample("torus.toml", f"method.kind={kind}", "stop={steps=6e7}") for kind in ("tensor-abf", "abf")
    )
    actual, expected = tensor_run.free_energy(), grid_run.free_energy()
    assert_free_energy(actual, load_reference("torus").free_energy, 0.25)
    assert_within_errors(
        actual.free_energy, np.hypot(actual.error, expected.error), expected.free_energy, 0.25, window=10
    )


@pytest.mark.parametrize(("extended", "cv_max", "coordinate_max", "steps"), [(False, 3, 3, 3e7), (True, 2, 2.5, 2e8)])
def test_rank_two_potential_gives_exact_surface(sample, extended, cv_max, coordinate_max, steps):
    """In the extended system `coordinate_max` exceeds `cv_max`, so walkers also leave the CVs' ranges."""
    bounds = {"min": -coordinate_max, "max": coordinate_max}

    def compute_energy(x, y):
        return x**2 * np.cos(y) + y**2 * np.cos(x)

    config = {
        "model": {
            "kind": "expression",
            "energy": "x**2*cos(y) + y**2*cos(x)",
            "coordinates": {"x": bounds, "y": bounds},
        },
        "dynamics": {"kind": "langevin", "temperature": 1},
        "cv": {name: {"expression": name, "min": -cv_max, "max": cv_max, "bins": 24} for name in "xy"},
        "observables": {"square": "x**2"},
        "method": {"kind": "tensor-abf", "extended": extended},
    }
    run, expected = (
        sample(config, f"stop.steps={steps}"),
        compute_bin_free_energies(compute_energy, [(-cv_max, cv_max)] * 2, [24, 24]),
    )
    assert_free_energy(run.free_energy(), expected, 0.25)
    x, y = np.meshgrid(*[((np.arange(1000) + 0.5) / 500 - 1) * cv_max] * 2)
    square = run.observables().isel(name=0)
    assert abs(square["mean"] - np.average(x**2, weights=np.exp(-compute_energy(x, y)))) < 4 * square.error < 0.05
    points = np.random.default_rng(0).uniform(-0.85 * cv_max, 0.85 * cv_max, (500, 2))
    assert np.std(run.free_energy_at(points) - compute_energy(*points.T)) < (0.15 if extended else 0.06)
    assert np.isnan(run.free_energy_at([[0, cv_max + 0.1]])).all()
    assert extended or run.history()["rank"][-1] == 2


def test_extended_surface_is_corrected_for_smoothing_and_missed_couplings(sample):
    """The wells are two bins wide. The uncorrected fit has an error of 0.7 kT."""
    formula = "6*(a**2-1)**2 + 6*(b**2-1)**2 + a*b + 4*(c-b/2)**2 + 3*cos(4*d) + c*d"
    config = {
        "model": {
            "kind": "expression",
            "energy": formula,
            "coordinates": {n: {"min": -1.6, "max": 1.6} for n in "abcd"},
        },
        "dynamics": {"kind": "langevin", "temperature": 1},
        "cv": {name: {"expression": name, "bins": 24} for name in "abcd"},
        "method": {"kind": "tensor-abf", "extended": True},
    }
    run = sample(config, "stop={steps=6e7}")
    points = np.random.default_rng(0).uniform(-1.6, 1.6, (20000, 4))
    expected = eval(formula, dict(zip("abcd", points.T, strict=True)) | {"cos": np.cos})
    residuals = (run.free_energy_at(points) - expected)[expected < expected.min() + 4]
    assert np.std(residuals) < 2 * float(run.history().error_of_pairs[-1]) < 0.25
    assert GROUP_COLUMN not in {*run.states(), *run.basins()}


def test_basin_errors_account_for_repeated_states_of_a_walker():
    """Two independent CVs with equal basins. Each walker stays in one combination, so repeats add no information."""
    walker_count, repeat_count, group_count = 256, 20, 32
    log_weight = -np.tile([0.0, 9, 0], (1 + group_count, 1))
    profiles = [Profile(Axis(name, 0, 3, 3), log_weight, np.ones(3)) for name in "ab"]
    group_fractions, z_scores = np.full(group_count, 1 / group_count), []
    for seed in range(40):
        a, b = np.tile(np.random.default_rng(seed).choice([0.5, 2.5], (2, walker_count)), repeat_count)
        states = {"weight": np.ones(len(a)), "energy": 0 * a, "a": a, "b": b, GROUP_COLUMN: np.arange(len(a)) % 32}
        estimate = Estimate(
            "free_energy", Grid(()), 1.0, group_fractions, log_weight[:, :1], a[:1], profiles=profiles, states=states
        )
        basins = select_basin_states(estimate, 5)
        z_scores.append(basins["free_energy"][-1] / basins["error"][-1])
    assert abs(np.sqrt(np.mean(np.square(z_scores))) - 1) < 4 / np.sqrt(2 * len(z_scores))


def test_steep_walls_do_not_block_convergence_or_create_couplings(sample):
    wells = "10*(a**2 - 1)**2 + a + 10*(b**2 - 1)**2 + 10*(c**2 - 1)**2 + b*c + 2*d**2"
    config = {
        "model": {"kind": "expression", "energy": wells, "coordinates": {name: {} for name in "abcd"}},
        "dynamics": {"kind": "langevin", "temperature": 1},
        "cv": {name: {"expression": name, "min": -2.5, "max": 2.5, "bins": 32} for name in "abcd"},
        "method": {"kind": "tensor-abf"},
    }
    run = sample(config, "stop={error=0.05, steps=3e8}")
    assert run.status()["state"] == "converged" and run.history().error_of_pairs[-1] < 0.075
    expected = compute_bin_free_energies(lambda a: 10 * (a**2 - 1) ** 2 + a, [(-2.5, 2.5)], [32])
    assert_free_energy(run.free_energy("a"), expected, 0.05)
    table = run.cvs().to_dataframe()
    assert table[table.partner != ""][["cv", "partner"]].values.tolist() == [["b", "c"]]
    assert np.isnan(run.cvs(["b", "c"]).coupling[0]).all()


def test_rank_zero_gives_exact_profile_and_reports_unmixed_walkers(sample):
    warm_chain, cold_chain = Rotors.create_chain(5), Rotors.create_chain(5, kT=0.2)
    profile = sample(warm_chain.create_config(max_rank=0), "stop={steps=4e7}").free_energy("t2")
    assert_free_energy(profile, warm_chain.compute_free_energy(2), 0.1, window=6)
    status = sample(cold_chain.create_config(max_rank=0), "stop={error=1, steps=4e7}").status()
    assert status["state"] == "budget" and any("stay apart" in message for message in status["doubts"])


@pytest.mark.parametrize(
    ("cv_count", "bin_count", "message"),
    [(1, 48, "two CVs or more"), (2, 5000, "at most 4,096 bins"), (8, 1000, "fewer bins")],
)
def test_invalid_cv_or_bin_count_is_rejected(cv_count, bin_count, message):
    config = Rotors.create_chain(8).create_config()
    config["cv"] = {f"t{i}": {"expression": f"t{i}", "bins": bin_count} for i in range(1, cv_count + 1)}
    with pytest.raises(InputError, match=message):
        RunSpec(Config.from_dict(config))


def create_random_term(cvs, modes, rng):
    return Term(cvs, np.array([rng.normal(size=4) / 2 @ modes[cv].coefficients[:4] for cv in cvs]))


@settings(max_examples=4)
@given(SEEDS)
def test_fit_recovers_sparse_surface_from_noisy_forces(seed):
    rng = np.random.default_rng(seed)
    modes = [compute_modes(16, bool(periodic)) for periodic in rng.integers(2, size=6)]
    cv_sets = {tuple(sorted(rng.choice(6, order, replace=False).tolist())) for order in (1, 2, 2, 3)}
    true_terms = [create_random_term(cvs, modes, rng) for cvs in cv_sets]
    true_terms = [Term(term.cvs, term.factors * (2 / term.rms) ** (1 / len(term.cvs))) for term in true_terms]
    surface = FittedSurface(create_zero_terms(6, 16), np.ones(6), 0.0, 0.0)
    for _ in range(10):
        points = rng.uniform(0, 16, (4096, 6))
        forces = compute_derivatives(true_terms, points) + 0.3 * rng.normal(size=points.shape)
        surface = update_surface(surface, points, forces, np.arange(4096) % 4 == 0, modes, 64, 2.0, rng)
    assert np.std(evaluate_terms(surface.terms, points) - evaluate_terms(true_terms, points)) < 0.15
    assert {
        cvs for cvs, terms in group_by_cvs(surface.terms).items() if evaluate_terms(terms, points).std() > 0.1
    } == cv_sets
    np.testing.assert_allclose(surface.residual_rms, 0.3, rtol=0.15)


@settings(max_examples=5)
@given(SEEDS)
def test_subsampled_visits_preserve_expected_weight(seed):
    rng, sample_count = np.random.default_rng(seed), 300_000
    histograms = JointHistograms([Axis(name, 0, 1, 2, False) for name in "ab"])
    bins = rng.integers(2, size=(sample_count, 2))
    weights = np.exp(-rng.exponential(2, sample_count) - 3 * bins[:, 0]) * (rng.random(sample_count) < 0.9)
    visits = histograms.encode_visits(weights, bins, rng.integers(32, size=sample_count))
    group_weights = histograms.add_visits(histograms.create_empty_arrays(), visits)["kept_panel_weights"]
    assert len(visits) < sample_count / 4
    residuals = group_weights.sum(1) - np.bincount(bins @ [2, 1], weights)
    assert (abs(residuals) < 4 * np.sqrt(32) * group_weights.std(1)).all()
