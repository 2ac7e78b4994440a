"""Entropic sampling, compared with quadrature and enumeration."""

import itertools

import numpy as np
import pytest
from exact import (
    assert_within_errors,
    compute_canonical_mean,
    compute_log_counts,
    compute_residuals,
    create_square_bonds,
    enumerate_states,
    load_reference,
)
from scipy.signal import find_peaks

from raysample import InputError, RunError


def create_config(error=0.004, cv=None, **model):
    cv = cv or {"E": {"expression": "energy"}}
    return {
        "model": model,
        "dynamics": {"kind": "metropolis"},
        "cv": cv,
        "method": {"kind": "entropic"},
        "stop": {"error": error},
    }


def enumerate_ising_energies(bonds, couplings=1.0, field=0.0):
    first, second = np.array(bonds).T
    spins = 1 - 2 * enumerate_states(max(first.max(), second.max()) + 1, 2)
    return -(spins[:, first] * spins[:, second] * couplings).sum(1) - field * spins.sum(1), spins.sum(1)


def assert_entropy_matches_counts(entropy, energies, max_error=0.01):
    expected = compute_log_counts(energies, entropy.E.values)
    assert np.array_equal(np.isnan(entropy.entropy), np.isnan(expected))
    assert_within_errors(entropy.entropy, entropy.error, expected, max_error)
    if entropy.attrs["absolute"]:
        assert np.nanmean(entropy.entropy - expected) == pytest.approx(0, abs=4 * max_error)


def assert_matches_duffing_reference(run, max_error):
    expected = load_reference("duffing")
    entropy = run.entropy().sel(E=expected.E.values)
    assert_within_errors(entropy.entropy, entropy.error, expected.entropy, max_error)
    # The reference is accurate to 0.7% in the first bin, and to 0.1% above.
    assert (
        abs(entropy.diffusion - expected.diffusion.values) < 5 * entropy.diffusion_error + 0.007 * entropy.diffusion
    ).all()
    assert (entropy.diffusion_error / entropy.diffusion).median() < 0.01


@pytest.mark.parametrize("dynamics", ["metropolis", "overdamped"])
@pytest.mark.parametrize("rule", ["ratios", "histogram", "diffusion"])
def test_duffing_converges_with_each_dynamics_and_rule(sample, dynamics, rule):
    run = sample("duffing.toml", f"dynamics.kind={dynamics}", f"method.rule={rule}", "stop.error=0.02")
    assert run.status()["state"] == "converged"
    assert_matches_duffing_reference(run, 0.03)


def test_duffing_as_expression_matches_reference(sample, example):
    def format_power_sum(n):
        return "(" + " + ".join(f"x[{i}]**{n}" for i in range(10)) + ")"

    triples = " + ".join(f"x[{i}]*x[{j}]*x[{k}]" for i, j, k in itertools.combinations(range(10), 3))
    model = {"kind": "expression", "energy": f"{format_power_sum(2)}/2 + {format_power_sum(4)}/4 - 2*B/72*({triples})"}
    model |= {"coordinates": {"x": {"shape": [10]}}, "parameters": {"B": 3}}
    assert_matches_duffing_reference(
        sample(example("duffing") | {"model": model, "observables": {}}, "stop.error=0.02"), 0.03
    )


def test_duffing_thermodynamics_match_reference(sample):
    run = sample("duffing.toml")
    expected = load_reference("duffing_thermo").query("1 <= temperature <= 5")
    thermo = run.thermo(expected.temperature.values)
    for name in ("energy", "heat_capacity", "X", "diffusion", "cooling_rate"):
        assert (abs(thermo[name] - expected[name].values) < 5 * thermo[f"{name}_error"]).all(), name
    assert (thermo.heat_capacity_error / thermo.heat_capacity).max() < 0.01
    transition = run.transition()
    assert (abs(transition.temperature - [2.4837, 2.4191]) < 4 * transition.error).all()
    assert transition.error.max() < 0.004
    history = run.history()
    assert history.information_entropy[-1] == pytest.approx(np.log(296), abs=0.01)
    assert history.round_trips[-1] == run.status()["round_trips"] > 1000
    for temperature, cause in ((50, "above the sampled range"), (0.1, "too coarse"), (-1, "positive")):
        with pytest.raises(InputError, match=cause):
            run.thermo(temperature)


def test_wide_bins_add_no_error_to_reweighting(sample):
    """Six harmonic coordinates have U = 3 T and C = 3. Bins are kT wide, so using bin centres would be inaccurate."""
    config = create_config(0.002, {"E": {"expression": "energy", "min": 0, "max": 30, "bins": 30}}, kind="expression")
    config["model"] |= {"energy": " + ".join(f"x[{i}]**2" for i in range(6)), "coordinates": {"x": {"shape": [6]}}}
    config["observables"] = {"square": "x[0]**2"}
    thermo = sample(config, "cv.E.min=-1", "cv.E.bins=31").thermo([1.0, 1.5])
    for name, expected in (("energy", [3, 4.5]), ("heat_capacity", [3, 3]), ("square", [0.5, 0.75])):
        assert (abs(thermo[name] - expected) < 4 * thermo[f"{name}_error"]).all()
        assert (thermo[f"{name}_error"] / thermo[name]).max() < 0.002


def test_joint_entropy_gives_order_parameter_at_any_temperature(sample):
    run = sample("duffing_joint.toml", "cv.E.min=-30", "cv.E.bins=75", "stop.seconds=", "stop.steps=8e8")
    for temperature in (5.0, 2.5, 1.7):
        actual, expected = run.free_energy("X", temperature), load_reference(f"duffing_joint_X_at_{temperature}")
        assert_within_errors(
            actual.free_energy, actual.error, expected.free_energy, 0.05 * temperature, 6 * temperature
        )


def test_ising16_entropy_is_absolute(sample):
    entropy = sample("ising32.toml", "model.shape=[16,16]", "stop.error=0.005").entropy()
    expected = load_reference("ising16")
    actual = entropy.sel(E=expected.E.values)
    assert_within_errors(actual.entropy, actual.error, expected.entropy, 0.005)
    assert abs(actual.entropy - expected.entropy.values).mean() < 0.02
    assert entropy.E[np.isnan(entropy.entropy)].values.tolist() == [-508, 508]


@pytest.mark.parametrize(
    ("shape", "field", "coupling"),
    [([4, 4], 0, 1), ([3, 5], 0, 1), ([2, 2, 3], 0, -0.3), ([14], 0, 1), ([4, 4], 0.5, 1), ([3, 4], 0.1, 1)],
)
def test_small_ising_lattices_match_enumeration(sample, shape, field, coupling):
    run = sample(create_config(kind="ising", shape=shape, field=field, coupling=coupling))
    assert run.status()["state"] == "converged"
    assert_entropy_matches_counts(
        run.entropy(), enumerate_ising_energies(create_square_bonds(*shape), coupling, field)[0]
    )


@pytest.mark.parametrize("gaussian", [False, True])
def test_spin_glasses_match_enumeration(sample, tmp_path, gaussian):
    bonds, rng = [*create_square_bonds(4, 4), (0, 5)], np.random.default_rng(4)
    couplings = rng.normal(size=len(bonds)) if gaussian else rng.choice([-1, 1], len(bonds))
    path = tmp_path / "bonds.txt"
    path.write_text("".join(f"{i} {j} {strength}\n" for (i, j), strength in zip(bonds, couplings, strict=True)))
    cv = {"E": {"expression": "energy", "min": -40, "max": 40, "bins": 80}} if gaussian else None
    run = sample(create_config(cv=cv, kind="ising", couplings=str(path)) | {"observables": {"m2": "magnetization**2"}})
    energies, magnetization = enumerate_ising_energies(bonds, couplings)
    assert_entropy_matches_counts(run.entropy(), energies)
    thermo = run.thermo(2.0)
    for name, values in (("energy", energies), ("m2", magnetization**2)):
        assert (
            abs(thermo[name] - compute_canonical_mean(energies, 2.0, values))
            < 4 * thermo[f"{name}_error"]
            < 0.02 * abs(thermo[name])
        )


@pytest.mark.parametrize(("state_count", "shape"), [(3, [3, 3]), (5, [2, 3])])
def test_small_potts_lattices_match_enumeration(sample, state_count, shape):
    states = enumerate_states(np.prod(shape), state_count)
    energies = -sum((states[:, i] == states[:, j]).astype(int) for i, j in create_square_bonds(*shape))
    assert_entropy_matches_counts(
        sample(create_config(kind="potts", states=state_count, shape=shape)).entropy(), energies
    )


def test_ten_state_potts_energy_distribution_is_bimodal(sample):
    run = sample("potts16.toml", "stop.error=0.05")
    temperature = float(run.transition().temperature.sel(criterion="double_tangent"))
    # The shift of a finite lattice is T² ln q / (sites x latent heat) = 0.006.
    assert temperature == pytest.approx(1 / np.log(1 + np.sqrt(10)) + 0.006, abs=0.002)
    profile = run.free_energy(temperature=temperature).free_energy.sel(E=slice(-480, None)) / temperature
    ordered, disordered = profile.E[find_peaks(-profile.values, prominence=1.0)[0]] / 256
    assert ordered < -1.6 and disordered > -1.05


def test_joint_entropy_of_energy_and_magnetization_matches_enumeration(sample):
    cv = {"E": {"expression": "energy"}, "M": {"expression": "magnetization"}}
    entropy = sample(create_config(0.01, cv, kind="ising", shape=[4, 4])).entropy()
    energies, magnetization = enumerate_ising_energies(create_square_bonds(4, 4))
    expected = np.stack(
        [compute_log_counts(energies[magnetization == m], entropy.E.values) for m in entropy.M.values], 1
    )
    assert np.array_equal(np.isnan(entropy.entropy), np.isnan(expected))
    assert_within_errors(entropy.entropy, entropy.error, expected, 0.01)


def test_walkers_reach_distant_energy_range(sample):
    run = sample("ising32.toml", "model.shape=[16,16]", "cv.E.max=-440", "stop.error=0.01")
    expected = load_reference("ising16").query("E <= -440")
    actual = run.entropy().sel(E=expected.E.values)
    assert not actual.attrs["absolute"]
    assert_within_errors(actual.entropy, actual.error, expected.entropy, 0.01)


def test_range_without_states_is_reported(sample):
    with pytest.raises(RunError, match="no walker has found the range"):
        sample("duffing.toml", "cv.E.min=-60", "cv.E.max=-40")


def test_discrete_python_model_matches_enumeration(sample):
    boards = np.array(list(itertools.permutations(range(8))))
    attacks = sum(
        (abs(boards[:, i] - boards[:, j]) == j - i).astype(int) for i, j in itertools.combinations(range(8), 2)
    )
    assert_entropy_matches_counts(sample("queens.toml").entropy(), attacks)


def test_error_bars_have_nominal_coverage(sample):
    energies = enumerate_ising_energies(create_square_bonds(3, 5))[0]
    is_covered = []
    for seed in range(20):
        entropy = sample(create_config(0.003, kind="ising", shape=[3, 5]), f"seed={seed}").entropy()
        residuals, errors = compute_residuals(
            entropy.entropy, entropy.error, compute_log_counts(energies, entropy.E.values)
        )
        is_covered.extend(abs(residuals) <= 2 * errors)
    # The errors of one run's bins are correlated, so 20 runs determine the coverage only to about 0.03.
    assert np.mean(is_covered) > 0.85
    assert not all(is_covered)


def test_thermo_rejects_range_that_excludes_low_levels(sample):
    """The lowest level of the range has no states, which does not imply that no lower level has any."""
    with pytest.raises(InputError, match="below the sampled range"):
        sample(create_config(kind="ising", shape=[4, 4]), "cv.E.min=-28").thermo(1.0)


def test_thermo_accepts_range_from_ground_state_but_not_above(sample):
    config = create_config(0.005, {"E": {"expression": "energy", "min": 0, "max": 30, "bins": 60}}, kind="expression")
    config["model"] |= {"energy": "x**2 + y**2 + z**2", "coordinates": {name: {} for name in "xyz"}}
    thermo = sample(config).thermo(1.0)
    assert abs(thermo.energy - 1.5) < 4 * thermo.energy_error < 0.02
    with pytest.raises(InputError, match="below the sampled range"):
        sample(config, "cv.E.min=0.1").thermo(1.0)
