"""Annealing: schedules, thermodynamic estimates and the final minimum."""

import itertools
import runpy

import numpy as np
import pytest
import xarray as xr
from exact import compute_canonical_mean, enumerate_states, load_reference
from harness import ROOT, assert_bitwise_equal
from hypothesis import given
from hypothesis import strategies as st

import raysample
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.formats.csv import format_csv
from raysample.methods.anneal.schedules import advance_position, compute_dwell_times, create_temperatures, read_thermo
from raysample.service.server.bias_server import BiasServer
from raysample.storage.runs import RunStore

DUFFING = "duffing_anneal.toml"
GROUND_ENERGY = -27.725425


def format_step_budget(step_count):
    return f"stop={{steps={step_count}}}"


def compute_step_fraction(history, low, high):
    """Return the fraction of all steps that ran at temperatures from `low` to `high`."""
    step_counts = np.interp([low, high], history.temperature[::-1], history.steps[::-1])
    return (step_counts[0] - step_counts[1]) / float(history.steps[-1])


def test_slow_cooling_estimates_exact_rate_and_slows_at_its_minimum(sample):
    run = sample(DUFFING, format_step_budget(4e8))
    history, expected = run.history(), load_reference("duffing_thermo")
    assert 4e8 <= run.status()["steps"] < 4.04e8
    assert (np.diff(history.temperature) < 0).all()
    assert history.temperature[[0, -1]].values == pytest.approx([8, 0.08])
    actual = run.thermo().sel(temperature=slice(0.5, 8))
    for name, max_error in (("energy", 0.1), ("heat_capacity", 0.15), ("diffusion", 1.5), ("cooling_rate", 0.5)):
        errors = actual[f"{name}_error"].values
        residuals = actual[name].values - np.interp(actual.temperature, expected.temperature, expected[name])
        assert np.median(errors) < max_error
        assert np.median(abs(residuals) / errors) < 4 * 0.675  # the median of |z| for a standard normal z
    coldest = run.thermo().isel(temperature=0)  # ten harmonic modes, at any cooling rate
    assert coldest.heat_capacity == pytest.approx(5.03, abs=4 * float(coldest.heat_capacity_error))
    assert coldest.heat_capacity_error < 0.1
    near_minimum = actual.sel(temperature=slice(2.2, 3.1))  # flat within the errors, so fit a parabola
    curvature, slope, _ = np.polyfit(
        near_minimum.temperature, near_minimum.cooling_rate, 2, w=1 / near_minimum.cooling_rate_error
    )
    assert curvature > 0 and -slope / (2 * curvature) == pytest.approx(2.65, abs=0.15)
    # The ratio is 1 for a linear schedule, and 2.8 if each exact rate is known only at its temperature, in 200 chunks.
    assert compute_step_fraction(history, 2.2, 3.2) > 2 * compute_step_fraction(history, 0.7, 1.7)
    assert float(run.minimum().energy) == pytest.approx(GROUND_ENERGY, abs=1e-6)
    assert float(run.minimum()["x[3]"]) == pytest.approx((3 + 5**0.5) / 2, abs=1e-5)
    assert history.best_share[-1] > 0.9
    xr.testing.assert_identical(xr.open_zarr(f"{run.location}/result.zarr"), run.thermo())


@pytest.mark.parametrize("schedule", ["linear", "geometric", "file"])
def test_temperature_follows_configured_schedule(sample, schedule):
    thermo, path = load_reference("duffing_thermo"), ROOT / "tests" / "data" / "duffing_thermo.csv"
    override = f"method.schedule='{path if schedule == 'file' else schedule}'"
    history = sample(DUFFING, format_step_budget(1e7), override, "method.final_temperature=0.5").history()
    dwell_times = {
        "linear": 1 + 0 * thermo.temperature,
        "geometric": 1 / thermo.temperature,
        "file": 1 / thermo.cooling_rate,
    }
    in_range = thermo.temperature.between(2, 4)
    expected = np.trapezoid(dwell_times[schedule][in_range]) / np.trapezoid(dwell_times[schedule])
    assert compute_step_fraction(history, 2, 4) == pytest.approx(0.94 * expected, abs=0.02)  # 6% are warm-up and hold


def test_best_share_is_fraction_of_walkers_in_ordered_basin(sample):
    run = sample(DUFFING, format_step_budget(3e5))
    is_ordered = RunStore(run.location).load_checkpoint().server_state["walkers"][0]["position"].mean(1) > 1
    assert 0.1 < is_ordered.mean() < 0.9
    assert run.history().best_share[-1] == is_ordered.mean()


def test_time_budget_covers_single_cooling(tmp_path):
    run = raysample.run(
        ROOT / "configs" / DUFFING, tmp_path / "run", local=True, actors=2, overrides=["stop.seconds=1"]
    )
    assert (np.diff(run.history().temperature) < 0).all()
    assert run.history().temperature[-1] < 2
    assert float(run.minimum().energy) == pytest.approx(GROUND_ENERGY, abs=1e-6)


def test_resumed_cooling_is_bitwise_equal_and_larger_budget_repeats_it(sample):
    overrides = "method.steps=20000", "run.actors=2"
    uninterrupted, resumed = (
        sample(DUFFING, *overrides, "stop={}"),
        sample(DUFFING, *overrides, format_step_budget(1e6)),
    )
    assert "only as far as" in resumed.status()["doubts"][0]
    raysample.resume(resumed.location, local=True, overrides=["stop={}"])
    assert_bitwise_equal(uninterrupted.location, resumed.location)
    xr.testing.assert_equal(*(run.history().drop_vars("seconds") for run in (uninterrupted, resumed)))
    extended = sample(DUFFING, format_step_budget(1e6))
    raysample.resume(extended.location, local=True, overrides=[format_step_budget(3e6)])
    temperatures = extended.history().temperature.values
    assert (np.diff(temperatures) > 0).sum() == 1
    assert temperatures[-1] == pytest.approx(0.08)


def test_checkpoint_between_stages_preserves_best_share(sample):
    checkpoint = RunStore(sample("duffing_anneal.toml", "stop={steps=2e7}").location).load_checkpoint()
    server = BiasServer(checkpoint, epoch=99)
    server._run_spec.method._compute_stage_metrics = lambda method_state, stage: {}  # simulates a stage without samples
    assert server.create_checkpoint().history[-1]["best_share"] == checkpoint.history[-1]["best_share"]


def test_spin_glass_heat_capacity_and_ground_state_match_enumeration(sample, tmp_path):
    first, second, couplings = np.loadtxt(ROOT / "configs" / "spin_glass.txt").T

    def compute_energy(spins):
        return -(spins[..., first.astype(int)] * spins[..., second.astype(int)]) @ couplings

    energies, run = compute_energy(2 * enumerate_states(16, 2) - 1), sample("spin_glass_anneal.toml")
    assert run.minimum().energy == compute_energy(run.minimum().s.values) == energies.min()
    actual = run.thermo().sel(temperature=slice(1, 3))
    expected = [
        (compute_canonical_mean(energies, t, energies**2) - compute_canonical_mean(energies, t, energies) ** 2) / t**2
        for t in actual.temperature.values
    ]
    assert actual.heat_capacity_error.max() < 0.15
    assert np.sqrt(np.mean(((actual.heat_capacity - expected) / actual.heat_capacity_error) ** 2)) < 2
    (tmp_path / "thermo.csv").write_text(format_csv(actual[["heat_capacity"]]))  # as in an entropic lattice export
    scheduled_run = sample(
        "spin_glass_anneal.toml", f"method.schedule='{tmp_path / 'thermo.csv'}'", format_step_budget(1e6)
    )
    assert scheduled_run.minimum().energy == energies.min()


def test_salesman_finds_shortest_tour(sample):
    distances = runpy.run_path(ROOT / "configs" / "salesman.py")["DISTANCES"]
    tours = np.insert(np.array(list(itertools.permutations(range(1, 10))), np.int8), 0, 0, axis=1)
    min_length = distances[tours, np.roll(tours, 1, 1)].sum(1).min()
    actual = sample("salesman.toml", format_step_budget(1e6)).minimum()
    assert sorted(actual.s.values) == list(range(10))
    assert [float(actual.energy), distances[actual.s, np.roll(actual.s, 1)].sum()] == pytest.approx([min_length] * 2)


def test_lj13_reaches_icosahedral_minimum(sample):
    assert float(sample("lj13_anneal.toml", format_step_budget(1e6)).minimum().energy) == pytest.approx(
        -44.326801, abs=1e-6
    )


@given(
    st.lists(st.floats(0, 1e6) | st.just(np.nan), min_size=129, max_size=129), st.floats(0, 0.99), st.floats(0, 0.99)
)
def test_two_schedule_advances_equal_one_combined_advance(times, first, second):
    dwell_times = compute_dwell_times(create_temperatures(1, 0.1), np.array(times))
    midpoint = advance_position(0, first, dwell_times)
    assert advance_position(midpoint, second, dwell_times) == pytest.approx(
        advance_position(0, first + second * (1 - first), dwell_times), abs=1e-6
    )
    assert advance_position(midpoint, 1, dwell_times) == len(dwell_times)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method.final_temperature=9"], "must be below dynamics.temperature"),
        (["dynamics.temperature="], "dynamics.temperature: the method 'anneal' needs it"),
        (["method.schedule=runs/duffing"], "export RUN thermo"),
        (["method.schedule=spin_glass.txt"], "needs a column temperature"),
        (["run.deterministic=true"], "give stop.steps or method.steps"),
        (["observables.best_share=energy"], "taken by a column"),
        (["dynamics.kind=glauber"], "needs a discrete model"),
    ],
)
def test_invalid_input_reports_cause(overrides, message):
    with pytest.raises(InputError, match=message):
        RunSpec(Config.load(ROOT / "configs" / DUFFING, overrides))


@pytest.mark.parametrize(
    ("rows", "message"),
    [("1,2,5", "line 2: expected 2 cells"), ("1,nan", "every cooling_rate"), ("5,1\n6,1", "covers the temperatures")],
)
def test_invalid_rate_table_is_rejected(rows, message):
    with pytest.raises(InputError, match=message):
        read_thermo(f"temperature,cooling_rate\n{rows}", "thermo.csv", create_temperatures(2, 0.5))


@pytest.mark.parametrize("separator", [",", "; ", "\t", "  "])
def test_rate_table_columns_are_selected_by_header(separator):
    rows = ["Temperature", '"my mean, x"', "cooling_rate"], ["3", "n/a", "30"], ["1", "-2", "10"]
    text = "Cooling\n\n" + "\n".join(map(separator.join, rows))
    np.testing.assert_allclose(read_thermo(text, "t", np.array([4, 2.5, 1])).cooling_rate, [np.nan, 25, 10])


def test_annealing_keeps_peptide_bonds_trans(sample):
    """The observable is 1 if either peptide bond is cis. Without the barrier, many walkers end with one."""
    cosines = (f"cos(dihedral({atoms}) * pi / 180)" for atoms in ("0, 4, 6, 8", "8, 14, 16, 18"))
    overrides = "method.kind=anneal", "dynamics.temperature=1300", "stop={steps=2e6}", "seed=1"
    overrides += (f"observables.cis=1 + floor(max({', '.join(cosines)}))",)
    assert sample("ala2.toml", *overrides).thermo().cis.max() == 0
    assert sample("ala2.toml", *overrides, "method.preserve_isomer=false").thermo().cis[0] > 0.03
