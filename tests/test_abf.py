"""ABF and unbiased sampling, compared with quadrature."""

import numpy as np
import pytest
from exact import (
    assert_free_energy,
    assert_within_errors,
    compute_bin_free_energies,
    compute_residuals,
    integrate_bins,
    load_reference,
)

from raysample import InputError, RunError

DYNAMICS = ["langevin", "overdamped", "zigzag", "bouncy", "metropolis"]
PERIODIC_RANGE = {"min": 0, "max": "2*pi", "periodic": True}
UNIT_RANGE = {"min": 0, "max": 1}


def create_config(energy, coordinates, cv, temperature=1.0, error=0.01, dynamics="langevin", method="abf", **tables):
    return {
        "model": {"kind": "expression", "energy": energy, "coordinates": coordinates},
        "dynamics": {"kind": dynamics, "temperature": temperature},
        "cv": {
            name: {"expression": name, "bins": settings} if isinstance(settings, int) else settings
            for name, settings in cv.items()
        },
        "method": {"kind": method},
        "stop": {"error": error * temperature},
        **tables,
    }


def create_double_well_config(temperature, method):
    return create_config(
        "(x**2 - 1)**2 + 2*(y - x)**2",
        {"x": {"min": -1.5, "max": 1.5, "start": -1}, "y": {"start": -1}},
        {"x": 30},
        temperature,
        method=method,
    )


@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("case", ["mueller", "torus", "shell"])
def test_each_dynamics_converges_with_default_settings(sample, case, dynamics):
    run = sample(f"{case}.toml", f"dynamics.kind={dynamics}", "dynamics.step=", "dynamics.friction=")
    assert run.status()["state"] == "converged"
    assert_free_energy(run.free_energy(), load_reference(case).free_energy, 0.02)


@pytest.mark.parametrize("overrides", [[], ["run.precision=double"], ["method.extended=true"], ["run.walkers=40"]])
def test_mueller_example_matches_reference(sample, overrides):
    run = sample("mueller.toml", *overrides)
    assert_free_energy(run.free_energy(), load_reference("mueller").free_energy, 0.02)


@pytest.mark.parametrize("dynamics", DYNAMICS)
def test_large_step_causes_no_discretization_error(sample, dynamics):
    """Without the Metropolis adjustment, these steps would cause a bias of many standard errors."""
    step = {"overdamped": 0.1, "metropolis": 2}.get(dynamics, 0.35)
    config = create_config(
        "x**4", {"x": {"min": -0.5, "max": 1.5}}, {"x": 20}, error=0.002, dynamics=dynamics, method="unbiased"
    )
    expected = compute_bin_free_energies(lambda x: x**4, [(-0.5, 1.5)], [20])
    assert_free_energy(sample(config, f"dynamics.step={step}").free_energy(), expected, 0.002)


def test_three_cv_surface_and_marginals_match_quadrature(sample):
    def compute_energy(x, y, z):
        return 3 * np.cos(x) * y + 4 * (z - y) ** 2 + 2 * np.sin(2 * x) * z

    run = sample(
        create_config(
            "3*cos(x)*y + 4*(z - y)**2 + 2*sin(2*x)*z",
            {"x": PERIODIC_RANGE, "y": UNIT_RANGE, "z": UNIT_RANGE},
            {"x": 12, "y": 5, "z": 7},
        )
    )
    expected = compute_bin_free_energies(compute_energy, [(0, 2 * np.pi), (0, 1), (0, 1)], [12, 5, 7])
    assert_free_energy(run.free_energy(), expected, 0.01)
    assert_free_energy(run.free_energy(["z", "x"]), -np.log(np.exp(-expected).sum(1)).T, 0.01)
    weights = np.exp(-expected).sum((1, 2))
    difference = run.difference({"x": (5 * np.pi / 3, np.pi / 2)})
    region_weight = weights[[10, 11, 0, 1, 2]].sum()
    assert (
        abs(difference.difference + np.log(region_weight / (weights.sum() - region_weight)))
        < 4 * difference.error
        < 0.02
    )


@pytest.mark.parametrize("method", ["abf", "extended", "unbiased"])
def test_reweighting_removes_bias_from_observables_cvs_and_states(sample, method):
    """One biased CV is periodic and the other is bounded. The third coordinate is unbiased."""
    cv = {"x": 16, "y": 10, "z": {"expression": "z", "bins": 8, "biased": False}}
    coordinates = {"x": PERIODIC_RANGE, "y": UNIT_RANGE, "z": UNIT_RANGE | {"mass": 3}}
    config = create_config(
        "2*cos(x - 2*y) + 3*y*z", coordinates, cv, 1.3, observables={"wave": "sin(x)*z", "V": "energy"}
    )
    run = sample(
        config, "method.extended=true" if method == "extended" else f"method.kind={method}", "stop={steps=6e7}"
    )
    ranges, bins = [(0, 2 * np.pi), (0, 1), (0, 1)], [16, 10, 8]

    def compute_energy(x, y, z):
        return 2 * np.cos(x - 2 * y) + 3 * y * z

    def integrate_weighted(function):
        return integrate_bins(lambda *x: function(*x) * np.exp(-compute_energy(*x) / 1.3), ranges, bins, 5)

    weights = integrate_weighted(lambda *x: 1.0)
    assert_free_energy(run.free_energy(), -1.3 * np.log(weights.sum(2)), 0.015)
    assert_free_energy(run.free_energy("z"), -1.3 * np.log(weights.sum((0, 1))), 0.01)
    for name, function in (("wave", lambda x, y, z: np.sin(x) * z), ("V", compute_energy)):
        mean = integrate_weighted(function).sum() / weights.sum()
        deviation = np.sqrt(integrate_weighted(lambda *x, f=function: f(*x) ** 2).sum() / weights.sum() - mean**2)
        actual = run.observables().sel(name=name)
        assert abs(actual["mean"] - mean) < 4 * actual.error < 0.04 * deviation
    states = run.states()
    np.testing.assert_allclose(states.energy, compute_energy(states.x, states.y, states.z), atol=1e-4)
    effective_count = 1 / float((states.weight**2).sum())
    assert effective_count > 100
    assert abs(float((states.weight * states.energy).sum()) - mean) < 4 * deviation / np.sqrt(effective_count)


@pytest.mark.parametrize("extended", [False, True])
def test_bias_includes_jacobian_term(sample, extended):
    """For a free particle, A(r) = -2 kT ln r. The histogram is flat only if the bias includes this term."""
    cv = {"r": {"expression": "sqrt(x**2 + y**2 + z**2)", "min": 0.5, "max": 2.5, "bins": 20}}
    run = sample(
        create_config("0*x", {name: {"start": 1} for name in "xyz"}, cv, 2.0, 0.004),
        f"method.extended={str(extended).lower()}",
    )
    surface = run.free_energy()
    assert_free_energy(surface, -2.0 * np.log(np.diff(np.linspace(0.5, 2.5, 21) ** 3)), 0.004)
    assert surface["count"][2:-2].max() < 1.3 * surface["count"][2:-2].min()


@pytest.mark.parametrize("extended", ["false", "true"])
@pytest.mark.parametrize("shift", [0, np.pi])
def test_periodic_cv_wraps_at_boundary(sample, extended, shift):
    run = sample(create_config(f"4*cos(x - {shift})", {"x": PERIODIC_RANGE}, {"x": 24}), f"method.extended={extended}")
    expected = compute_bin_free_energies(lambda x: 4 * np.cos(x), [(0, 2 * np.pi)], [24])
    assert_free_energy(run.free_energy(), np.roll(expected, 12 if shift else 0), 0.01)


def test_angle_cv_of_cartesian_coordinates_matches_quadrature(sample):
    cv = {"angle": {"expression": "atan2(y, x)", "min": "-pi", "max": "pi", "periodic": True, "bins": 20}}
    run = sample(
        create_config(
            "10*(sqrt(x**2 + y**2) - 1)**2 + 5*x/sqrt(x**2 + y**2)", {"x": {"start": 1}, "y": {"start": 0}}, cv
        )
    )
    assert_free_energy(
        run.free_energy(), compute_bin_free_energies(lambda a: 5 * np.cos(a), [(-np.pi, np.pi)], [20]), 0.01
    )


@pytest.mark.parametrize("dynamics", DYNAMICS)
def test_uniform_box_has_flat_surface_and_triangular_diagonal_density(sample, dynamics):
    box = {"x": UNIT_RANGE, "y": UNIT_RANGE}
    box_run = sample(create_config("0*x", box, {"x": 10, "y": 10}, dynamics=dynamics, method="unbiased"))
    assert_free_energy(box_run.free_energy(), np.zeros(100), 0.01)
    diagonal_run = sample(
        create_config("0*x", box, {"s": {"expression": "x + y", "min": 0, "max": 2, "bins": 20}}, dynamics=dynamics)
    )
    assert_free_energy(diagonal_run.free_energy(), -np.log(1 - abs(diagonal_run.free_energy().s - 1)), 0.01)


def test_free_energy_includes_energy_discontinuity(sample):
    """The discontinuity does not contribute to any sampled force."""
    run = sample(create_config("2*floor(x + 0.47)", {"x": UNIT_RANGE}, {"x": 10}))
    assert_free_energy(run.free_energy(), -np.log([1] * 5 + [0.3 + 0.7 * np.exp(-2)] + [np.exp(-2)] * 4), 0.01)


def test_unreachable_bins_are_nan_and_run_converges(sample):
    run = sample(
        create_config("3*x", {"x": UNIT_RANGE}, {"x": {"expression": "x", "min": -0.45, "max": 1.55, "bins": 20}})
    )
    surface = run.free_energy()
    assert run.status()["state"] == "converged"
    assert np.flatnonzero(np.isfinite(surface.free_energy)).tolist() == list(range(4, 15))
    edges = np.clip(np.linspace(-0.05, 1.05, 12), 0, 1)
    assert_free_energy(surface.isel(x=slice(4, 15)), -np.log(-np.diff(np.exp(-3 * edges))), 0.01)


def test_cap_excludes_high_free_energy_regions(sample):
    run = sample(
        create_config("x**2/2", {"x": {"start": 0}}, {"x": {"expression": "x", "min": -20, "max": 20, "bins": 80}}),
        "method.cap=15",
    )
    surface = run.free_energy()
    assert 15 < np.nanmax(surface.free_energy) < 40
    assert_free_energy(surface, compute_bin_free_energies(lambda x: x**2 / 2, [(-20, 20)], [80]), 0.01)


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_off_grid_start_gives_exact_result_in_energy_units(sample, temperature):
    cv = {"x": {"expression": "x", "min": -8, "max": 8, "bins": 64}}
    run = sample(create_config("x**2/2", {"x": {"start": 30}}, cv, temperature, 0.002, observables={"square": "x**2"}))
    surface, square = run.free_energy(), run.observables()
    assert_free_energy(surface, compute_bin_free_energies(lambda x: x**2 / 2, [(-8, 8)], [64], temperature), 0.002)
    assert surface["count"].max() < 1.5 * surface["count"].mean()
    assert abs(square["mean"] - temperature) < 4 * square.error < 0.01
    assert "energy" in surface.free_energy.attrs["units"]
    points = np.linspace(-3, 3, 41)
    interpolated = run.free_energy_at(points)
    np.testing.assert_allclose(interpolated - interpolated[20], points**2 / 2, atol=0.01)
    assert np.isnan(run.free_energy_at([[8.1], [np.nan]])).all()
    with pytest.raises(InputError, match="answers for no other"):
        run.free_energy(temperature=3.0)


def test_abf_crosses_barrier_that_unbiased_sampling_does_not(sample):
    expected = compute_bin_free_energies(lambda x: (x**2 - 1) ** 2, [(-1.5, 1.5)], [30], 0.03)
    biased = sample(create_double_well_config(0.03, "abf"))
    assert biased.status()["state"] == "converged"
    assert_free_energy(biased.free_energy(), expected, 0.01)
    for budget in ([], ["stop.steps=2e8"]):
        unbiased = sample(create_double_well_config(0.03, "unbiased"), "stop.error=0.003", *budget)
        assert unbiased.status()["state"] == ("budget" if budget else "stopped")
        assert "never visited" in unbiased.status()["doubts"][0]
        assert np.isnan(unbiased.free_energy().free_energy.sel(x=slice(0, None))).all()


def test_walkers_confined_to_separate_basins_do_not_converge(sample):
    """The barrier is much narrower than a bin, so every bin is visited and the reported error is small."""
    config = create_config(
        "1e4*exp(-(x/0.02)**2)",
        {"x": {"min": -1, "max": 1}},
        {"x": 4},
        error=0.5,
        dynamics="metropolis",
        method="unbiased",
    )
    status = sample(config, "dynamics.step=0.01", "stop.steps=1e8").status()
    assert status["error"] < 0.5 and status["coverage"] == 1
    assert status["state"] == "budget"
    assert any("round trips" in failed_check for failed_check in status["doubts"])


def test_unbiased_lattice_without_cvs_matches_exact_energy(sample):
    config = {"model": {"kind": "ising", "shape": [50]}, "dynamics": {"kind": "metropolis", "temperature": 1.5}}
    run = sample(config | {"method": {"kind": "unbiased"}, "observables": {"E": "energy"}, "stop": {"error": 0.01}})
    actual = run.observables()
    assert abs(actual["mean"] + 50 * np.tanh(1 / 1.5)) < 4 * actual.error < 0.04


@pytest.mark.parametrize(
    ("energy", "overrides", "cause"),
    [
        ("1e4*x**4", ["dynamics.step=5"], "dynamics.step is too large"),
        ("sqrt(x + 2) + y**2", [], "the energy is NaN"),
        ("x**2 + y**2 + 1e8", ["run.precision=single"], "large constant"),
        ("x**2 + y**2 - 1/y**2", [], "unbounded below"),
        (
            "x**2 + (y - x)**2",
            ["dynamics.kind=metropolis", "dynamics.step=1e6", "model.coordinates.x={min=-3, max=3}"],
            "too large for coordinate 1",
        ),
        (
            "x**2 + 1e3*y**2 + 30*x*y",
            ["dynamics.kind=zigzag", "dynamics.step=0.3", "model.coordinates.y.start=0"],
            "too large for coordinate 1",
        ),
        ("x**2 + y**2", ["cv.x.expression='max(x, x) - x'"], "all samples have one value of x"),
        ("x**2 + y**2", ["observables.bad=log(x)"], "mean of bad is not finite"),
    ],
)
def test_failed_run_reports_cause(sample, energy, overrides, cause):
    config = create_config(
        energy, {"x": {"start": 0.5}, "y": {"start": 0.5}}, {"x": {"expression": "x", "min": -3, "max": 3}}
    )
    with pytest.raises(RunError, match=cause):
        sample(config, "stop.steps=3e8", *overrides)


@pytest.mark.parametrize("steps", ["1e6", "1e7"])
@pytest.mark.slow
def test_error_bars_have_nominal_coverage(sample, steps):
    is_covered = []
    for seed in range(20):
        surface = sample(
            "torus.toml", f"seed={seed}", "cv.x1.bins=24", "cv.x2.bins=24", "stop.error=0", f"stop.steps={steps}"
        ).free_energy()
        expected = -np.log(np.exp(-load_reference("torus").free_energy.values).reshape(24, 2, 24, 2).sum((1, 3)))
        residuals, errors = compute_residuals(surface.free_energy, surface.error, expected, 10)
        is_covered.extend(abs(residuals) <= 2 * errors)
    assert 0.90 < np.mean(is_covered) < 0.99


@pytest.mark.slow
def test_extended_system_errors_are_calibrated_on_sharp_barrier(sample):
    """The barrier's curvature is comparable to the spring constant, so the sample weights are heavy-tailed."""
    config, seed_count = create_config("15*(x**2 - 1)**2", {"x": {"min": -1.6, "max": 1.6}}, {"x": 20}, error=0.02), 80
    expected, scores = compute_bin_free_energies(lambda x: 15 * (x**2 - 1) ** 2, [(-1.6, 1.6)], [20]), []
    for seed in range(seed_count):
        surface = sample(config, f"seed={seed}", "method.extended=true").free_energy()
        residuals = surface.free_energy.values - expected
        scores.append((residuals - residuals[expected < expected.min() + 10].mean())[9] / surface.error.values[9])
    assert abs(np.mean(scores)) < 4 / np.sqrt(seed_count)
    assert abs(np.std(scores) - 1) < 4 / np.sqrt(2 * seed_count)


def test_polymer_surface_is_symmetric_in_its_cvs(sample):
    run = sample("polymer.toml")
    surface = run.free_energy()
    assert_within_errors(
        surface.free_energy, np.hypot(surface.error, surface.error.values.T), surface.free_energy.T, 0.1, 10
    )
    assert np.isfinite(run.free_energy("size").free_energy).sum() > 10


@pytest.mark.parametrize("sharpness", [100, 1e4])
@pytest.mark.parametrize("cv", ["x", "2*x - x"])
@pytest.mark.slow
def test_free_energy_includes_step_narrower_than_bin(sample, sharpness, cv):
    """The CV `x` uses boundary densities. `2*x - x` uses visit counts, under a bias that force spikes make noisy."""
    axis = {"x": {"expression": cv, "min": -1.6, "max": 1.6, "bins": 32}}
    config = create_config(f"3*tanh({sharpness}*(x - 0.013)) + x**2", {"x": {}}, axis, error=0.02)
    fine_profile = compute_bin_free_energies(
        lambda x: 3 * np.tanh(sharpness * (x - 0.013)) + x**2, [(-1.6, 1.6)], [32_000]
    )
    expected, scores = -np.log(np.exp(-fine_profile).reshape(32, -1).sum(1)), []
    for seed in range(8):
        surface = sample(config, f"seed={seed}").free_energy()
        assert_free_energy(surface, expected, 0.02)
        residuals, errors = compute_residuals(surface.free_energy, surface.error, expected)
        scores.append((residuals[20] - residuals[12]) / (errors[20] + errors[12]))
    assert abs(np.mean(scores)) < 4 / np.sqrt(8)


@pytest.mark.parametrize(("height", "width"), [(0.2, 1e-4), (0.02, 1e-6)])
def test_step_below_histogram_noise_is_within_error(sample, height, width):
    """The force estimator's error is far smaller than the step, which contributes to no sampled force."""
    coordinates = {"x": {"min": -1.6, "max": 1.6}, "y": {"start": 0}}
    config = create_config(
        f"x**2 + {height / 2}*tanh((x - 0.013)/{width}) + 2*y**2", coordinates, {"x": 64}, error=0.02
    )
    fine_profile = compute_bin_free_energies(
        lambda x: x**2 + height / 2 * np.tanh((x - 0.013) / width), [(-1.6, 1.6)], [64_000]
    )
    for seed in range(3):
        assert_free_energy(
            sample(config, f"seed={seed}").free_energy(), -np.log(np.exp(-fine_profile).reshape(64, -1).sum(1)), 0.02
        )


def test_cusp_preserves_precision_of_force_estimator(sample):
    run = sample(create_config("3*abs(x - 0.013)", {"x": {"min": -1.6, "max": 1.6}}, {"x": 64}, error=0.02))
    fine_profile = compute_bin_free_energies(lambda x: 3 * abs(x - 0.013), [(-1.6, 1.6)], [6400])
    assert_free_energy(run.free_energy(), -np.log(np.exp(-fine_profile).reshape(64, -1).sum(1)), 0.01)


@pytest.mark.parametrize("overrides", [[], ["run.precision=double"], ["method.kind=unbiased"]])
def test_cv_extremum_on_bin_edge_leaves_next_bin_empty(sample, overrides):
    cv = {"s": {"expression": "sin(x)", "min": -2, "max": 2, "bins": 20}}
    surface = sample(create_config("0*x", {"x": PERIODIC_RANGE}, cv), "stop={steps=1e7}", *overrides).free_energy()
    assert np.flatnonzero(np.isfinite(surface.free_energy)).tolist() == list(range(5, 15))
    assert_free_energy(surface.isel(s=slice(5, 15)), -np.log(np.diff(np.arcsin(np.linspace(-1, 1, 11)))), 0.02)


@pytest.mark.parametrize("dynamics", DYNAMICS)
def test_coordinates_of_unequal_stiffness_are_sampled_correctly(sample, dynamics):
    coordinates = {"x": {"min": -1.6, "max": 1.6}, "y": {}, "z": {}}
    config = create_config(
        "8*(x**2 - 1)**2 + 500*y**2 + 1e-5*(z - 100*x)**2", coordinates, {"x": 32}, dynamics=dynamics
    )
    run = sample(config, "observables.soft='2e-5*(z - 100*x)**2'")
    assert_free_energy(
        run.free_energy(), compute_bin_free_energies(lambda x: 8 * (x**2 - 1) ** 2, [(-1.6, 1.6)], [32]), 0.01
    )
    assert abs(run.observables()["mean"] - 1) < 4 * run.observables().error < 0.1


@pytest.mark.parametrize("walker_count", [64, 4096])
def test_barrier_orthogonal_to_cvs_prevents_convergence(sample, walker_count):
    coordinates = {"x": {"min": -1.6, "max": 1.6}, "y": {"min": -2, "max": 2}}
    config = create_config("3*(x**2 - 1)**2 + 60*(y**2 - 1)**2 + x*y + 3*y", coordinates, {"x": 32}, error=0.3)
    status = sample(config, f"run.walkers={walker_count}", "stop.steps=1e8").status()
    assert status["error"] < 0.2 and status["state"] == "budget"
    assert any("stay apart" in failed_check for failed_check in status["doubts"])


@pytest.mark.parametrize("angle", ["t", "atan2(sin(t), cos(t))"])
def test_cv_range_may_cross_periodic_boundary(sample, angle):
    coordinates = {"t": {"min": "-pi", "max": "pi", "periodic": True}}
    run = sample(create_config("3*sin(2*t)", coordinates, {"a": {"expression": angle, "min": 2, "max": 4, "bins": 20}}))
    assert_free_energy(run.free_energy(), compute_bin_free_energies(lambda t: 3 * np.sin(2 * t), [(2, 4)], [20]), 0.01)
