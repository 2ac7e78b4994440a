"""Checkpoints, the store's writes, and the lease."""

import errno
import io
import itertools
import os
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from harness import read_directory
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import raysample
from raysample.errors import InputError, StoreError
from raysample.storage import checkpoint, lease, stores
from raysample.storage.checkpoint import Checkpoint, CorruptCheckpointError, decode_checkpoint, encode_checkpoint
from raysample.storage.format1 import add_defaults
from raysample.storage.lease import LeaseLostError
from raysample.storage.runs import RunStore, RunWriter

RUNNING, STOPPED = {"state": "running"}, {"state": "stopped"}
THREE_AXES = {
    "seed": 2**62 + 1,
    "model": {
        "kind": "expression",
        "energy": "x**2 + y*z",
        "coordinates": {name: {"min": -1, "max": 1, "start": 0} for name in "xyz"},
    },
    "dynamics": {"kind": "overdamped", "temperature": 1},
    "cv": {name: {"expression": name, "bins": bins} for name, bins in zip("xyz", (3, 5, 7), strict=True)},
    "observables": {"ρ²": "x**2 + y**2"},
    "method": {"kind": "abf"},
    "stop": {"steps": 2_000_000},
}


def create_checkpoint(step_count):
    status = RUNNING | {"message": "", "steps": step_count, "checkpoint_steps": step_count}
    return Checkpoint(add_defaults({"seed": 1}), {}, status, server_state={"sums": np.arange(100.0) + step_count})


def create_stored_run(directory, *step_counts):
    writer = RunStore(directory).create_run(create_checkpoint(0))
    for step_count in step_counts:
        writer.save_checkpoint(create_checkpoint(step_count))
        writer.lease.write_heartbeat(create_checkpoint(step_count).status)
    return writer


def list_checkpoint_paths(directory):
    return sorted((directory / "checkpoints").iterdir())


LEAVES = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**63),
    st.floats(),
    st.text(max_size=5),
    arrays.arrays(st.sampled_from(["f4", "f8", "i1", "u2", "i8", "u8"]), arrays.array_shapes(min_side=0)),
)
NAMES = st.text("abc_", min_size=1, max_size=3)


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3)))
def test_arbitrary_state_survives_round_trip(tree):
    loaded = decode_checkpoint(
        encode_checkpoint(Checkpoint({"seed": 1}, {}, RUNNING, server_state={"tree": tree}))
    ).server_state["tree"]
    np.testing.assert_equal(loaded, tree)
    assert getattr(loaded, "dtype", None) == getattr(tree, "dtype", None)


def test_run_checkpoint_survives_round_trip(sample, monkeypatch):
    written, save_checkpoint = [], RunWriter.save_checkpoint
    monkeypatch.setattr(
        RunWriter, "save_checkpoint", lambda writer, state: written.append(state) or save_checkpoint(writer, state)
    )
    loaded = RunStore(sample(THREE_AXES).location).load_checkpoint()
    assert loaded.estimate.grid.shape == (3, 5, 7)
    assert loaded.server_state["walkers"] and loaded.history and loaded.estimate.states
    np.testing.assert_equal(asdict(loaded), asdict(written[-1]))
    for name, rows in written[-1].server_state["walkers"][0].items():
        assert loaded.server_state["walkers"][0][name].dtype == rows.dtype


def test_corrupt_byte_is_detected_or_harmless():
    data, rejected_count = encode_checkpoint(create_checkpoint(5)), 0
    for offset in range(0, len(data), 3):
        try:
            loaded = decode_checkpoint(data[:offset] + bytes([data[offset] ^ 0x10]) + data[offset + 1 :])
        except CorruptCheckpointError:
            rejected_count += 1
        else:  # some bytes of a zip file, such as timestamps, do not affect its contents
            np.testing.assert_equal(asdict(loaded), asdict(create_checkpoint(5)))
    assert rejected_count > len(data) / 6


def test_truncated_checkpoint_is_rejected():
    data = encode_checkpoint(create_checkpoint(5))
    for length in range(len(data)):
        with pytest.raises(CorruptCheckpointError):
            decode_checkpoint(data[:length])


def test_missing_chunk_fails_checksum():
    incomplete = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(encode_checkpoint(create_checkpoint(5)))) as original,
        zipfile.ZipFile(incomplete, "w") as archive,
    ):
        for key in set(original.namelist()) - {"server_float64/c/0"}:
            archive.writestr(key, original.read(key))
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        decode_checkpoint(incomplete.getvalue())


def test_newer_format_error_names_the_version(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        data = encode_checkpoint(create_checkpoint(5))
    with pytest.raises(InputError, match="format version 2"):
        decode_checkpoint(data)


def test_interrupted_save_leaves_previous_or_new_checkpoint(tmp_path, monkeypatch):
    """Copy the directory before each file operation and during each write, to simulate a kill at that point."""
    directory, counter = tmp_path / "run", itertools.count()
    writer, write = create_stored_run(directory, 1, 2, 3), stores._write_synced

    def wrap_with_copy(operation):
        def copy_and_call(*args, **kwargs):
            shutil.copytree(directory, tmp_path / f"cut{next(counter):03d}")
            return operation(*args, **kwargs)

        return copy_and_call

    def write_prefixes(path, data):
        for length in (0, 1, len(data) // 2, len(data) - 1, len(data)):
            wrap_with_copy(write)(path, data[:length])

    with monkeypatch.context() as patch:
        patch.setattr(stores, "_write_synced", write_prefixes)
        for owner, name in (Path, "replace"), (Path, "unlink"), (os, "fsync"):
            patch.setattr(owner, name, wrap_with_copy(getattr(owner, name)))
        writer.save_checkpoint(create_checkpoint(4))
    checkpoints = [RunStore(copy_path).load_checkpoint() for copy_path in sorted(tmp_path.glob("cut*"))]
    steps = [state.status["steps"] for state in checkpoints]
    assert steps == sorted(steps) and set(steps) == {3, 4}
    for state in checkpoints:
        np.testing.assert_equal(state.server_state, create_checkpoint(state.status["steps"]).server_state)


def test_failed_write_leaves_store_unchanged(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    writer = create_stored_run(tmp_path / "run", 1)
    before = read_directory(tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StoreError, match="No space left"):
        writer.save_checkpoint(create_checkpoint(2))
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-40])])
def test_fallback_to_older_checkpoint_is_logged(tmp_path, caplog, corrupt):
    create_stored_run(tmp_path / "run", 1, 2, 3, 4, 5)
    assert len(list_checkpoint_paths(tmp_path / "run")) == 3
    corrupt(list_checkpoint_paths(tmp_path / "run")[-1])
    assert RunStore(tmp_path / "run").load_checkpoint().status["steps"] == 4
    assert "at step 4: the one at step 5 is damaged or missing" in caplog.text


def test_resume_fails_without_valid_checkpoint(tmp_path):
    directory = tmp_path / "run"
    with pytest.raises(InputError, match="there is no run"):
        raysample.resume(directory, local=True)
    create_stored_run(directory, 1)
    (path,) = list_checkpoint_paths(directory)
    path.write_bytes(b"")
    with pytest.raises(StoreError, match=r"every checkpoint .* is damaged"):
        raysample.resume(directory, local=True)
    path.unlink()
    with pytest.raises(InputError, match="holds no checkpoint"):
        raysample.resume(directory, local=True)


@pytest.mark.parametrize(
    "corrupt", [lambda text: "", lambda text: "[]", lambda text: text.replace('"steps": 1', '"steps": 9')]
)
def test_corrupt_lease_is_ignored(tmp_path, corrupt):
    create_stored_run(tmp_path / "run", 1)
    path = tmp_path / "run" / "leases" / "000001.json"
    path.write_text(corrupt(path.read_text()))
    status = RunStore(tmp_path / "run").read_status()
    assert (status["state"], status["steps"]) == ("lost", 1)


def test_loaded_checkpoint_has_final_state_from_lease(tmp_path):
    writer = create_stored_run(tmp_path / "run", 1)
    assert writer.run_store.load_checkpoint().status["state"] == "running"
    writer.lease.write_heartbeat(create_checkpoint(1).status | {"state": "failed"})
    assert writer.run_store.load_checkpoint().status["state"] == "failed"


def test_second_concurrent_lease_acquisition_is_rejected(tmp_path, monkeypatch):
    writer = create_stored_run(tmp_path / "run")
    writer.lease.write_heartbeat(STOPPED)
    stale_heartbeat = lease.read_latest_heartbeat(writer.run_store.store)
    monkeypatch.setattr(lease, "read_latest_heartbeat", lambda store: stale_heartbeat)
    writer.run_store.acquire_writer(RUNNING)
    with pytest.raises(InputError, match="another process"):
        writer.run_store.acquire_writer(RUNNING)


def test_lease_is_acquired_when_holder_stops_during_wait(tmp_path, monkeypatch):
    writer = create_stored_run(tmp_path / "run")
    monkeypatch.setattr(lease.time, "sleep", lambda seconds: writer.lease.write_heartbeat(STOPPED))
    assert writer.run_store.acquire_writer(RUNNING).lease.number == 2


def test_writer_cannot_write_after_losing_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.0)
    old_writer = create_stored_run(tmp_path / "run", 1)
    RunStore(tmp_path / "run").acquire_writer(RUNNING)
    before = read_directory(tmp_path)
    for write in (
        lambda: old_writer.save_checkpoint(create_checkpoint(2)),
        lambda: old_writer.lease.write_heartbeat(RUNNING),
    ):
        with pytest.raises(LeaseLostError):
            write()
    assert read_directory(tmp_path) == before


def test_in_flight_write_of_old_lease_is_not_loaded_as_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.0)
    old_writer = create_stored_run(tmp_path / "run", 1)
    monkeypatch.setattr(old_writer.lease, "verify_ownership", lambda: None)
    RunStore(tmp_path / "run").acquire_writer(RUNNING).save_checkpoint(create_checkpoint(2))
    for steps in range(10, 15):
        old_writer.save_checkpoint(create_checkpoint(steps))
    assert old_writer.run_store.load_checkpoint().status["steps"] == 2


def test_old_writer_cannot_write_to_recreated_run(tmp_path):
    old_writer = create_stored_run(tmp_path / "run", 1)
    shutil.rmtree(tmp_path / "run")
    create_stored_run(tmp_path / "run")
    with pytest.raises(LeaseLostError):
        old_writer.save_checkpoint(create_checkpoint(2))


def test_run_without_lease_directory_accepts_new_writer(tmp_path):
    writer = create_stored_run(tmp_path / "run", 1, 2)
    shutil.rmtree(tmp_path / "run" / "leases")
    writer.run_store.acquire_writer(RUNNING).save_checkpoint(create_checkpoint(3))
    assert writer.run_store.load_checkpoint().status["steps"] == 3


def test_request_applies_only_to_current_lease(tmp_path):
    writer = create_stored_run(tmp_path / "run")
    writer.lease.write_heartbeat(RUNNING | {"deterministic": False})
    writer.run_store.scale_actors(5)
    assert writer.read_requests() == {"scale": 5}
    writer.lease.write_heartbeat(STOPPED)
    assert writer.run_store.acquire_writer(RUNNING).read_requests() == {}
