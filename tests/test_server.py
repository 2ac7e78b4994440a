"""The bias server, called directly with real tallies."""

import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from harness import ISING_CONFIG, NO_ERROR_STOP, SMALL_LATTICE
from hypothesis import given
from hypothesis import strategies as st

from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import RunError
from raysample.samplers.native.sampler import NativeSampler
from raysample.service.driver import create_initial_status
from raysample.service.messages import ActorId, Tally
from raysample.service.server import scheduler
from raysample.service.server.bias_server import BiasServer
from raysample.service.server.lock_step import LockStepServer
from raysample.statistics.accumulators import sum_accumulators
from raysample.statistics.blocks import BlockSums
from raysample.storage.checkpoint import Checkpoint, decode_checkpoint, encode_checkpoint

EPOCH, SWEEP_COUNT = 7, 14
FIRST_ACTOR, SECOND_ACTOR = ActorId(EPOCH, 0, 1), ActorId(EPOCH, 1, 2)


def create_empty_checkpoint(*overrides):
    config = Config.load(ISING_CONFIG, [SMALL_LATTICE, NO_ERROR_STOP, *overrides])
    return Checkpoint(config.table, config.files, create_initial_status(config))


@pytest.fixture(scope="module")
def sampler():
    return NativeSampler(RunSpec(Config.load(ISING_CONFIG, [SMALL_LATTICE])))


def sample_chunks(sampler, sweep_counts, seed_key=FIRST_ACTOR, walker_state=None):
    """Sample one chunk per element of `sweep_counts`. The same `seed_key` gives the same trajectory."""
    sampler.load_state(seed_key, walker_state)
    sampler.set_bias(sampler.run_spec.create_initial_bias())
    sampler.set_groups(list(range(sampler.run_spec.group_count)))
    return [sampler.run_steps(sweep_count) or sampler.take_samples() for sweep_count in sweep_counts]


def create_tallies(sampler, actor_id, tally_count):
    chunks = enumerate(sample_chunks(sampler, [SWEEP_COUNT] * tally_count, actor_id), 1)
    return [
        Tally(actor_id, sequence_number, sequence_number * samples.step_count, 0, samples)
        for sequence_number, samples in chunks
    ]


def create_server(*actor_ids, checkpoint=None, server_class=BiasServer):
    server = server_class(checkpoint or create_empty_checkpoint(), EPOCH)
    assert not any(server.register_actor(actor_id).is_evicted for actor_id in actor_ids)
    return server


def read_counts(server):
    """Return the step count and the sample count of the server's checkpoint."""
    checkpoint = server.create_checkpoint()
    sample_count = sum(int(block["sums"][..., 0].sum()) for block in checkpoint.server_state["blocks"])
    return checkpoint.status["steps"], sample_count


def compute_expected_counts(sampler, tally_count):
    return (
        tally_count * SWEEP_COUNT * sampler.walker_count * sampler.run_spec.dynamics.steps_per_sweep,
        tally_count * SWEEP_COUNT * sampler.walker_count,
    )


@given(st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_duplicate_tally_is_counted_once(sampler, repeat_counts):
    server, tallies = create_server(FIRST_ACTOR), create_tallies(sampler, FIRST_ACTOR, 3)
    for index, tally in enumerate(tallies):
        for delivered in [tally, *(tallies[repeat % (index + 1)] for repeat in range(repeat_counts[index]))]:
            server.submit_tally(delivered, 0)
    assert read_counts(server) == compute_expected_counts(sampler, 3)
    assert server.get_report().status["dropped_tallies"] == sum(repeat_counts)


def test_duplicate_registration_does_not_reset_sequence_number(sampler):
    server, (tally,) = create_server(FIRST_ACTOR), create_tallies(sampler, FIRST_ACTOR, 1)
    server.submit_tally(tally, 0)
    server.register_actor(FIRST_ACTOR)
    server.submit_tally(tally, 0)
    assert read_counts(server) == compute_expected_counts(sampler, 1)


def test_gap_in_sequence_numbers_raises_run_error(sampler):
    with pytest.raises(RunError, match="has sent"):
        create_server(FIRST_ACTOR).submit_tally(create_tallies(sampler, FIRST_ACTOR, 2)[1], 0)


def test_restored_server_drops_tallies_of_previous_epoch(sampler):
    server, (tally,) = create_server(FIRST_ACTOR), create_tallies(sampler, FIRST_ACTOR, 1)
    server.submit_tally(tally, 0)
    restored = BiasServer(decode_checkpoint(encode_checkpoint(server.create_checkpoint())), EPOCH + 1)
    assert restored.register_actor(FIRST_ACTOR).is_evicted
    assert not restored.register_actor(FIRST_ACTOR._replace(epoch=EPOCH + 1)).is_evicted
    assert restored.submit_tally(tally, 0).is_evicted
    assert read_counts(restored) == compute_expected_counts(sampler, 1)


def test_evicted_actor_cannot_submit_or_register(sampler):
    server, (first, late) = create_server(FIRST_ACTOR), create_tallies(sampler, FIRST_ACTOR, 2)
    server.submit_tally(first, 0)
    server.evict_actor(FIRST_ACTOR)
    assert server.submit_tally(late, 0).is_evicted
    assert server.register_actor(FIRST_ACTOR).is_evicted
    assert read_counts(server) == compute_expected_counts(sampler, 1)


def test_draining_actor_submits_final_chunk(sampler):
    server, (first, last) = create_server(FIRST_ACTOR), create_tallies(sampler, FIRST_ACTOR, 2)
    server.drain_actor(FIRST_ACTOR)
    assert server.submit_tally(first, 0).is_final
    server.submit_tally(last, 0)
    assert read_counts(server) == compute_expected_counts(sampler, 2)
    assert server.get_report().status["actors"] == 0


def test_actor_drained_before_registration_is_evicted():
    server = create_server()
    server.drain_actor(FIRST_ACTOR)
    assert server.register_actor(FIRST_ACTOR).is_evicted


def test_report_omits_actor_after_heartbeat_timeout(monkeypatch):
    server = create_server(FIRST_ACTOR, SECOND_ACTOR)
    expiry_time = time.monotonic() + server.get_report().heartbeat_timeout + 1
    monkeypatch.setattr(time, "monotonic", lambda: expiry_time)
    server.record_heartbeat(SECOND_ACTOR)
    assert server.get_report().live_incarnations == {SECOND_ACTOR.incarnation}


@pytest.mark.parametrize("chunk_count", [1, 2, 7])
@given(data=st.data())
def test_block_sums_are_independent_of_chunk_boundaries_and_order(sampler, chunk_count, data):
    boundaries = data.draw(
        st.lists(st.integers(1, SWEEP_COUNT - 1), min_size=chunk_count - 1, max_size=chunk_count - 1, unique=True)
    )
    chunks = sample_chunks(sampler, np.diff([0, *sorted(boundaries), SWEEP_COUNT]).tolist())
    (single_chunk,), method = sample_chunks(sampler, [SWEEP_COUNT]), sampler.run_spec.method
    split_sums, single_sums = (
        BlockSums((sampler.run_spec.group_count, method.row_count, len(method.columns))) for _ in range(2)
    )
    single_sums.add_samples(single_chunk)
    with patch("raysample.statistics.blocks._MAX_BLOCK_COUNT", chunk_count):  # so that no block expires
        for index in data.draw(st.permutations(range(chunk_count))):
            split_sums.add_samples(chunks[index])
    assert split_sums.step_count == single_sums.step_count
    np.testing.assert_allclose(sum(block.sums for block in split_sums.blocks), single_sums.blocks[0].sums, rtol=1e-6)
    for name, total in sum_accumulators(block.totals for block in split_sums.blocks).items():
        np.testing.assert_allclose(total, single_chunk.accumulators[name], rtol=1e-6, err_msg=name)


@given(st.integers(20, 400))
def test_two_blocks_follow_equilibration_by_twice_its_step_count(sampler, chunks_before_change):
    (chunk,), method = sample_chunks(sampler, [1]), sampler.run_spec.method
    block_sums = BlockSums((sampler.run_spec.group_count, method.row_count, len(method.columns)))
    equilibration_step = chunks_before_change * chunk.step_count
    while block_sums.step_count < 2 * equilibration_step:
        block_sums.add_samples(chunk, min(block_sums.step_count, equilibration_step))
    later_steps = [block.step_count for block in block_sums.blocks if block.first_step >= equilibration_step]
    assert len(later_steps) >= 2
    assert sum(later_steps) >= 0.9 * equilibration_step


def test_lock_step_round_is_pending_until_every_slot_submits(sampler):
    server = create_server(
        FIRST_ACTOR, SECOND_ACTOR, checkpoint=create_empty_checkpoint("run.actors=2"), server_class=LockStepServer
    )
    (first,), (second,) = create_tallies(sampler, FIRST_ACTOR, 1), create_tallies(sampler, SECOND_ACTOR, 1)
    assert server.submit_tally(first, 0).is_round_pending
    assert read_counts(server) == (0, 0)
    assert not server.submit_tally(second, 0).is_round_pending
    assert not server.submit_tally(first, 0).is_round_pending
    assert read_counts(server) == compute_expected_counts(sampler, 2)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")  # one bin makes no entropy
def test_counts_do_not_overflow_32_bits(sampler):
    server, (samples,) = create_server(FIRST_ACTOR), sample_chunks(sampler, [1])

    def create_samples(sample_count):
        rows = samples.rows.copy()
        rows[:, 0] = 0
        rows[0, 0] = sample_count
        return replace(samples, step_count=sample_count, rows=rows)

    server.submit_tally(Tally(FIRST_ACTOR, 1, 2**32 - 5, 0, create_samples(2**32 - 5)), 0)
    server = create_server(FIRST_ACTOR, checkpoint=decode_checkpoint(encode_checkpoint(server.create_checkpoint())))
    server.submit_tally(Tally(FIRST_ACTOR, 1, 10, 0, create_samples(10)), 0)
    checkpoint = decode_checkpoint(encode_checkpoint(server.create_checkpoint()))
    assert read_counts(create_server(checkpoint=checkpoint)) == (2**32 + 5, 2**32 + 5)
    assert checkpoint.estimate.bin_counts.sum() == 2**32 + 5


def test_every_walker_has_distinct_random_stream(example):
    sampler = NativeSampler(RunSpec(Config.from_dict(example("duffing"))))
    sampler.load_state(FIRST_ACTOR, None)
    initial_state = {name: rows[:1] for name, rows in sampler.save_state().items()}
    # An actor, its replacement, a second actor and an actor after a resume all start from `initial_state`.
    actor_ids = FIRST_ACTOR, FIRST_ACTOR._replace(incarnation=3), SECOND_ACTOR, FIRST_ACTOR._replace(epoch=EPOCH + 1)
    states = []
    for actor_id in actor_ids:
        sample_chunks(sampler, [SWEEP_COUNT], actor_id, initial_state)
        states.append(sampler.save_state()["position"])
    assert len(np.unique(np.vstack(states), axis=0)) == len(actor_ids) * sampler.walker_count


def test_scheduler_lengthens_chunks_under_load():
    chunk_scheduler = scheduler.Scheduler()
    for _ in range(100):
        chunk_scheduler.record_merge(0.002, 100_000)
    idle_seconds, _ = chunk_scheduler.get_chunk_seconds(2)
    busy_seconds, max_seconds = chunk_scheduler.get_chunk_seconds(1000)
    assert idle_seconds < 0.1
    assert 1000 * 0.002 / busy_seconds < 0.5  # the fraction of one core that merging takes
    assert chunk_scheduler.get_heartbeat_timeout(1000) > max_seconds >= busy_seconds


def test_row_subsampling_keeps_rows_of_every_walker():
    tally = {"list_states": np.tile(np.arange(64.0)[:, None], (8, 100))}
    rows = sum_accumulators([tally] * 200)["list_states"]
    assert len(rows) < 20 * 512 and len(set(rows[:, 0])) == 64
