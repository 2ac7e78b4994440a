"""The contract of `Sampler`, which every implementation must pass. Add a new implementation to `CASES`."""

import numpy as np
import pytest
from harness import ROOT
from mock_gpu import MockDevice

from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.samplers import create_sampler
from raysample.samplers.reservoir import GROUP, WEIGHT, count_rows

GROUP_IDS, SWEEP_COUNT = [3, 1], 8
CASES = {
    "lattice": ("ising32", "model.shape=[8,8]"),
    "formula on two threads": ("mueller", "run.threads=2"),
    "molecule": ("ala2",),
    "emulated GPU": ("mueller", "run.device=cuda"),
}


@pytest.fixture(params=CASES)
def run_spec(request, monkeypatch):
    name, *overrides = CASES[request.param]
    MockDevice().install_patches(monkeypatch)
    return RunSpec(Config.load(ROOT / "configs" / f"{name}.toml", ["seed=1", "run.walkers=32", *overrides]))


def start_sampler(run_spec, seed=1, state=None, keep_streams=False):
    sampler = create_sampler(run_spec, 0 if run_spec.config.run.device == "cuda" else None)
    assert sampler.wait_for_backend(120)
    sampler.load_state([seed], state, keep_streams)
    sampler.set_groups(GROUP_IDS)
    sampler.set_bias(run_spec.create_initial_bias())
    return sampler


def run_chunk(sampler):
    sampler.run_steps(SWEEP_COUNT)
    return sampler.take_samples()


def test_samples_count_each_step_once(run_spec):
    sampler = start_sampler(run_spec)
    samples = run_chunk(sampler)
    assert samples.step_count == SWEEP_COUNT * run_spec.dynamics.steps_per_sweep * sampler.walker_count
    assert (samples.group_ids, samples.walker_count) == (GROUP_IDS, sampler.max_walker_count)
    assert 0 < samples.rows[:, 0].sum() <= SWEEP_COUNT * sampler.walker_count
    remainder = sampler.take_samples()
    assert remainder.step_count == 0 and not remainder.rows.any()


def test_saved_streams_continue_exactly_and_other_seed_keys_diverge(run_spec):
    original = start_sampler(run_spec)
    run_chunk(original)
    state = original.save_state()
    expected = run_chunk(original)
    restored = start_sampler(run_spec, 2, state, keep_streams=True)
    np.testing.assert_array_equal(run_chunk(restored).rows, expected.rows)
    np.testing.assert_equal(restored.save_state(), original.save_state())
    first, second = (run_chunk(start_sampler(run_spec, seed, state)).rows for seed in (2, 3))
    assert not np.array_equal(first, second) and not np.array_equal(first, expected.rows)


def test_state_has_one_numeric_row_per_walker(run_spec):
    sampler = start_sampler(run_spec)
    state = sampler.save_state()
    assert {len(rows) for rows in state.values()} == {sampler.walker_count}
    assert not any(rows.dtype.hasobject for rows in state.values())
    assert state[GROUP][:, 0].tolist() == GROUP_IDS * (sampler.walker_count // 2)
    np.testing.assert_equal(sampler.save_state(5), {name: rows[:5] for name, rows in state.items()})


def test_recorded_states_restart_sampling(run_spec):
    sampler = start_sampler(run_spec)
    sampler.run_steps(SWEEP_COUNT)
    sampler.record_walker_states(SWEEP_COUNT)
    samples = sampler.take_samples()
    assert count_rows(samples.reservoir) == sampler.walker_count
    assert samples.reservoir[WEIGHT].sum() == samples.step_count
    sampler.load_from_reservoir([2], samples.reservoir, GROUP_IDS)
    sampler.set_groups(GROUP_IDS)
    assert run_chunk(sampler).step_count == samples.step_count
