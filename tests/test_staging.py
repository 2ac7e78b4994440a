"""The staged start: equilibration walkers fill a reservoir, from which the production walkers are resampled."""

import threading

import numpy as np
import pytest
import xarray as xr
from exact import assert_free_energy, load_reference
from harness import (
    ISING_CONFIG,
    NO_ERROR_STOP,
    SMALL_LATTICE,
    assert_bitwise_equal,
    assert_matches_exact_entropy,
    run_in_process,
)

import raysample
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.samplers import reservoir as reservoirs
from raysample.samplers.reservoir import GROUP, PRIORITY, WEIGHT
from raysample.service.server import startup
from raysample.storage.runs import RunStore

MANY_WALKERS = "run.walkers=4096"


def load_server_state(run):
    return RunStore(run.location).load_checkpoint().server_state


def test_subsampling_preserves_expected_weight_of_each_subset():
    rng, weights, totals = np.random.default_rng(0), np.repeat([1.0, 30.0], 200), []
    for _ in range(400):
        reservoir = {"late": weights > 1, WEIGHT: weights, PRIORITY: weights / rng.random(len(weights))}
        subsample = reservoirs.subsample_rows(reservoirs.subsample_rows(reservoir, 150), 60)
        totals.append(np.bincount(subsample["late"], subsample[WEIGHT], 2))
    errors = np.std(totals, 0) / np.sqrt(len(totals))
    assert (abs(np.mean(totals, 0) - [200, 6000]) < 4 * errors).all()
    assert (errors < [10, 60]).all()


def test_resampling_preserves_groups_and_follows_weights():
    reservoir = {GROUP: np.array([[0], [1], [2], [1], [2]]), "row": np.arange(5), WEIGHT: np.array([9.0, 1, 5, 3, 5])}
    walkers = reservoirs.resample_walkers(reservoir, [2, 1], 800, np.random.default_rng(0))
    assert walkers[GROUP][:, 0].tolist() == [2, 1] * 400
    assert np.bincount(walkers["row"]).tolist() == [0, 100, 200, 300, 200]


def test_initial_states_come_from_production_walkers_or_else_from_reservoir():
    run_spec = RunSpec(Config.load(ISING_CONFIG, [SMALL_LATTICE]))
    reservoir = {GROUP: np.array([[0], [1], [2]]), "name": np.array([10, 11, 12]), WEIGHT: np.ones(3)}
    production_states = {GROUP: np.array([[0], [1], [1]]), "name": np.array([20, 21, 22])}
    states = startup.select_initial_states(run_spec, reservoir, [production_states], [1, 2])
    assert states["name"].tolist() == [21, 22, 12]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), 0),
        ((MANY_WALKERS,), 64),
        ((MANY_WALKERS, "run.threads=4"), 256),
        ((MANY_WALKERS, "run.pilots=4096"), 0),
        (("run.pilots=32",), 32),
    ],
)
def test_equilibration_walker_count_follows_run_settings(overrides, expected):
    assert RunSpec(Config.load(ISING_CONFIG, [SMALL_LATTICE, *overrides])).equilibration_walker_count == expected


def test_production_converges_with_fewer_round_trips_than_walkers(sample):
    run = sample("ising32.toml", SMALL_LATTICE, MANY_WALKERS, "seed=1", "stop.error=0.01")
    status = run.status()
    assert (status["state"], status["walkers"], status["waiting_walkers"]) == ("converged", 4096, 0)
    assert status["round_trips"] < 4096
    assert_matches_exact_entropy(run)


def test_staged_run_gives_exact_free_energy(sample):
    run = sample("mueller.toml", MANY_WALKERS, "seed=1", NO_ERROR_STOP, "stop.steps=1e8")
    assert 0 < load_server_state(run)["stage"]["released_at"] < 5e7
    assert_free_energy(run.free_energy(), load_reference("mueller").free_energy, 0.05)


def test_bias_is_frozen_from_before_production_until_walkers_mix(sample):
    arguments = "ising32.toml", SMALL_LATTICE, MANY_WALKERS, "seed=1", NO_ERROR_STOP
    final_state = load_server_state(sample(*arguments, "stop.steps=3e8"))
    bias_freeze_step, production_step = final_state["stage"]["held_since"], final_state["stage"]["released_at"]
    assert 0 < bias_freeze_step < production_step < 2e8
    np.testing.assert_equal(
        load_server_state(sample(*arguments, f"stop.steps={bias_freeze_step}"))["bias"], final_state["bias"]
    )


def test_production_waits_until_equilibration_walkers_mix(sample):
    status = sample("ising32.toml", "run.walkers=65536", "stop.error=1", "stop.steps=2e8").status()
    assert (status["state"], status["walkers"], status["waiting_walkers"]) == ("budget", 64, 65536 - 64)
    assert "65,472 walkers" in status["summary"]["waiting"]


def test_resume_is_bitwise_equal_before_at_and_after_production_step(sample):
    arguments = "ising32.toml", SMALL_LATTICE, "seed=1", "run.walkers=512", "run.actors=2", NO_ERROR_STOP
    uninterrupted = sample(*arguments, "stop.steps=4e8")
    production_step = load_server_state(uninterrupted)["stage"]["released_at"]
    assert 0 < production_step < 3e8
    resumed = sample(*arguments, f"stop.steps={production_step // 2}")
    for steps in (production_step, production_step + 1, 4e8):
        raysample.resume(resumed.location, local=True, overrides=[f"stop.steps={steps}"])
    assert_bitwise_equal(resumed.location, uninterrupted.location)
    xr.testing.assert_identical(resumed.entropy(), uninterrupted.entropy())


def test_actors_added_in_production_preserve_walker_groups(tmp_path, monkeypatch):
    """Each reservoir row stores its group in column 0 of "memory", which copies inherit and no kernel changes."""
    advance_equilibration, store = startup.StartupState.advance_equilibration, RunStore(tmp_path / "run")
    stop_thread = threading.Thread(target=store.stop_run)

    def advance_and_mark(*args):
        state = advance_equilibration(*args)
        if state.production_step:
            # Column 0 is the previous window's length. At 2**20 sweeps, the next window outlasts the test.
            state.reservoir["memory"][:, 0] = 2**20 + state.reservoir[GROUP][:, 0]
        return state

    def scale_then_stop(status):
        if status["walkers"] == 512:
            store.scale_actors(3)
        elif status["walkers"] == 3 * 512 and not stop_thread.ident:
            stop_thread.start()

    monkeypatch.setattr(startup.StartupState, "advance_equilibration", advance_and_mark)
    run = run_in_process(
        tmp_path / "run", "run.walkers=512", NO_ERROR_STOP, "stop.seconds=60", actors=1, observer=scale_then_stop
    )
    stop_thread.join()
    assert (run.status()["state"], run.status()["walkers"]) == ("stopped", 3 * 512)
    walkers = reservoirs.concatenate_rows(load_server_state(run)["walkers"].values())
    assert set(walkers[GROUP][:, 0]) == set(range(32))
    np.testing.assert_array_equal(walkers["memory"][:, 0] - 2**20, walkers[GROUP][:, 0])
    assert_matches_exact_entropy(run)
