"""A molecule's time-step error: its contribution to the error bars, and the selection of dynamics.step."""

import numpy as np
import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

import raysample
from raysample.dynamics.molecular_step import select_step
from raysample.errors import InputError
from raysample.models.molecule.parameters import Parameters
from raysample.space.units import MOLECULAR_UNITS
from raysample.storage.runs import RunStore

KT = 300 * MOLECULAR_UNITS.boltzmann_constant
ION_PAIR = ROOT / "benchmarks" / "cases" / "ion_pair.toml"
WELL_OVERRIDES = "cv.d.max=0.32", "cv.d.bins=20", "seed=1"
SYSTEMATIC_ERROR = 0.01 * 2**2  # kT, at twice the standard step
FREE_ATOMS = Parameters(np.ones(2))


def test_error_bars_cover_step_error_that_exceeds_sampling_error(sample):
    """The reference has a quarter of the step, and so 1/16 of its error."""
    reference, run = (
        sample(
            raysample.Config.load(
                ION_PAIR, [*WELL_OVERRIDES, f"dynamics.step={step}", "stop={steps=1e8}", "observables.d=d"]
            )
        )
        for step in (0.001, 0.004)
    )
    actual, expected = run.free_energy(), reference.free_energy()
    residuals = (actual.free_energy - expected.free_energy).where(expected.free_energy < 10 * KT)
    estimate = RunStore(run.location).load_checkpoint().estimate
    sampling_error = KT * np.sqrt(np.nanmean(estimate.compute_error(estimate.compute_main_result(10) / KT) ** 2))
    assert 4 * np.sqrt(2) * sampling_error < residuals.std() < actual.error.min()
    means = run.observables(), reference.observables()
    states = run.states()
    deviation = np.sqrt(np.cov(states.d, aweights=states.weight))
    assert means[0].error.item() == pytest.approx(SYSTEMATIC_ERROR * deviation, rel=0.2)
    assert abs(means[0]["mean"] - means[1]["mean"]).item() < means[0].error.item()
    assert run.difference({"d": (0.22, 0.25)}).error >= np.sqrt(2) * SYSTEMATIC_ERROR * KT


def test_resumed_run_shortens_its_step_to_reach_smaller_error(sample):
    run = sample(raysample.Config.load(ION_PAIR, WELL_OVERRIDES))
    assert RunStore(run.location).load_checkpoint().estimate.systematic_error == pytest.approx(0.01)
    status = raysample.resume(run.location, local=True, overrides=["stop.error=0.02"]).status()
    assert status["state"] == "converged" and status["error"] <= 0.02 < 0.01 * KT


@given(st.floats(1e-4, 10))
def test_default_step_minimises_time_to_target(target_error):
    def compute_time(size, error):
        return 1 / (size * np.maximum(target_error**2 - error**2, 1e-300))

    standard = select_step(FREE_ATOMS, None, 0.0, KT)
    fractions = np.linspace(0.01, 1, 500)
    best_time = compute_time(standard.size * fractions, standard.error * fractions**2).min()
    step = select_step(FREE_ATOMS, None, target_error, KT)
    assert step.size <= standard.size and compute_time(*step) < 1.02 * best_time


def test_step_that_cannot_reach_stop_error_is_rejected():
    with pytest.raises(InputError, match=r"0.002 ps may leave an error of 0.025 kJ/mol.*selects 0.00085 ps"):
        select_step(FREE_ATOMS, 0.002, 0.01 / KT, KT)
