"""A model and a method defined outside the package work with the built-in dynamics, methods and storage."""

import numpy as np
import pytest
from exact import assert_free_energy, compute_bin_free_energies

import raysample
from raysample.lanes import exp, parameter
from raysample.methods import METHODS
from raysample.methods.base import MethodSettings
from raysample.methods.binned import Sample
from raysample.methods.thermal import ThermalMethod
from raysample.models import MODELS
from raysample.models.base import ContinuousModel, ModelSettings
from raysample.space.coordinates import Coordinate
from raysample.statistics.estimate import compute_logs


class DoubleWell(ContinuousModel):
    description = "a double well"

    def __init__(self, barrier):
        super().__init__([Coordinate(-1.5, 1.5)], ["x"])
        self.barrier = barrier

    def compute_quantities(self, x):
        return {"x": x[0], "energy": parameter(self.barrier) * (x[0] ** 2 - 1) ** 2}


class DoubleWellSettings(ModelSettings):
    barrier: float = 8.0

    def build_model(self, files):
        return DoubleWell(self.barrier)


class HeatedMethod(ThermalMethod):
    """Samples at four times the temperature, and reweights."""

    description = "heated sampling"

    def compute_potential(self, quantities):
        return quantities["energy"] * parameter(0.25 / self.temperature)

    def compute_sample(self, quantities, cell, random):
        weight = exp(-3.0 * self.compute_potential(quantities))
        return Sample(weight, self.weight_observables(quantities, weight), cell, [])

    def compute_bias_per_bin(self, bias):
        return np.zeros(self.grid.size)

    def count_explored_bins(self, bias, time_weighted_sums):
        return 0

    def compute_estimate(self, replicates):
        return self.create_estimate(replicates, compute_logs(self.get_column(replicates, "weight")))


class HeatedSettings(MethodSettings):
    def build_method(self, system_spec):
        return HeatedMethod(system_spec, "heated")


@pytest.mark.parametrize(("method", "dynamics"), [("heated", "metropolis"), ("abf", "langevin")])
def test_external_model_and_method_run_and_resume(sample, monkeypatch, tmp_path, method, dynamics):
    monkeypatch.setitem(MODELS, "well", DoubleWellSettings)
    monkeypatch.setitem(METHODS, "heated", HeatedSettings)
    config = {
        "model": {"kind": "well", "barrier": 6},
        "dynamics": {"kind": dynamics, "temperature": 1},
        "cv": {"x": {"expression": "x", "bins": 30}},
        "method": {"kind": method},
    }
    run = sample(config, "stop.steps=1e5")
    raysample.resume(run.location, local=True, overrides=["stop={error=0.02}"])
    assert run.status()["state"] == "converged"
    assert_free_energy(
        run.free_energy(), compute_bin_free_energies(lambda x: 6 * (x**2 - 1) ** 2, [(-1.5, 1.5)], [30]), 0.02
    )
