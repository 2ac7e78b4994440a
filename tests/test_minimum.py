"""The minimum-energy state of a run, and its local minimisation."""

import numpy as np
import pytest
from exact import create_square_bonds
from hypothesis import given
from hypothesis import strategies as st

from raysample.errors import InputError
from raysample.formats.csv import format_csv
from raysample.models.continuous.expression import ExpressionSettings
from raysample.models.lattice.potts import PottsSettings


def minimize_expression(energy, initial_states, **coordinates):
    settings = ExpressionSettings.model_validate({"kind": "expression", "energy": energy, "coordinates": coordinates})
    return settings.build_model({}).minimize_energy(np.array(initial_states, float))


def test_abf_finds_global_minimum_of_mueller_potential(sample):
    run = sample("mueller.toml", "stop={steps=3e6}")
    header, row = format_csv(run.minimum()).splitlines()
    assert header == "energy,x,y"
    assert list(map(float, row.split(","))) == pytest.approx([-146.699517, -0.558224, 1.441726], abs=1e-6)
    with pytest.raises(InputError, match="only a hebbian run has couplings"):
        run.couplings()


def test_entropic_sampling_finds_lattice_ground_state_with_two_threads(sample):
    run = sample("ising32.toml", "model.shape=[8,8]", "model.coupling=-1", "run.threads=2", "stop={steps=1e7}")
    spins = run.minimum().s.values
    assert run.minimum().energy == sum(spins[i] * spins[j] for i, j in create_square_bonds(8, 8)) == -128
    assert format_csv(run.minimum()).startswith("energy,s[0],s[1],")


@given(
    st.floats(-3, 3).filter(lambda x: abs(x) > 1e-3), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from([1e-3, 1, 1e3])
)
def test_minimizer_stays_in_initial_basin_at_any_scale(start, depth, length):
    energy = f"{depth} * (((x / {length})**2 - 1)**2 + 50 * ((y - x) / {length})**2)"
    ((min_energy, *position),) = minimize_expression(energy, [[start * length] * 2], x={}, y={})
    assert min_energy == pytest.approx(0, abs=1e-8 * depth)
    assert position == pytest.approx([np.sign(start) * length] * 2, rel=1e-3)


def test_minimizer_respects_bounds_and_periodicity():
    periodic, bounded = {"min": 0, "max": "2*pi", "periodic": True}, {"min": 1, "max": 2}
    actual = minimize_expression(
        "x**2 + (y - x)**2 - cos(t + 0.5)", [[1.7, 0, 0.3], [2, 5, 4]], x=bounded, y={}, t=periodic
    )
    np.testing.assert_allclose(actual, [[0, 1, 1, 2 * np.pi - 0.5]] * 2, atol=1e-5)


def test_minimizer_keeps_initial_state_if_energy_is_unbounded():
    np.testing.assert_allclose(minimize_expression("x**2 - x**3", [[2], [0.3]], x={}), [[-4, 2], [0, 0]], atol=1e-6)


@given(st.integers(2, 4), st.sampled_from([1, -1, 0.7]), st.sampled_from([0, 1, -(2**0.5)]), st.integers(0, 1000))
def test_minimized_lattice_is_stable_to_single_site_changes(states, coupling, field, seed):
    model = PottsSettings(kind="potts", shape=[3, 4], states=states, coupling=coupling, field=field).build_model({})
    initial_states = np.random.default_rng(seed).integers(states, size=(1, 12))

    def compute_energy(s):
        return -coupling * sum(s[i] == s[j] for i, j in create_square_bonds(3, 4)) - field * (s == 0).sum()

    (row,) = model.minimize_energy(initial_states)
    assert row[0] == pytest.approx(compute_energy(row[1:]))
    neighbours = (np.where(np.arange(12) == site, value, row[1:]) for site in range(12) for value in range(states))
    assert row[0] <= min(compute_energy(initial_states[0]), *map(compute_energy, neighbours)) + 1e-9
