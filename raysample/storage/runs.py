"""A run's store: its checkpoints, its status, the requests to its driver, and its result."""

import logging
import os
import re
import time
import warnings
from typing import TYPE_CHECKING, Any

from raysample.errors import InputError, StoreError
from raysample.limits import MAX_ACTORS
from raysample.storage.lease import (
    HEARTBEAT_SECONDS,
    Lease,
    LeaseHeartbeat,
    find_max_lease_number,
    read_latest_heartbeat,
)
from raysample.storage.stores import open_store

if TYPE_CHECKING:
    import xarray

    from raysample.storage.checkpoint import Checkpoint

_RETAINED_CHECKPOINT_COUNT = 3
_CHECKPOINT_PATTERN = re.compile(r"\d{6}-\d{6,}\.zarr\.zip")
# A name starts with its writer's lease number, so a superseded writer's checkpoint never sorts as the latest.
_INITIAL_CHECKPOINT = "000001-000000.zarr.zip"
_LOST_STATUS = {"state": "lost", "message": "", "actors": 0, "walkers": 0}
log = logging.getLogger(__name__)


def _get_final_status(heartbeat: LeaseHeartbeat, step_count: int) -> dict[str, Any]:
    """Return the status of a run that ended without a final checkpoint, and whose last one is at `step_count`."""
    if heartbeat.has_running_status or heartbeat.status.get("steps") != step_count:
        return _LOST_STATUS
    return {name: heartbeat.status[name] for name in ("state", "message")}


class RunStore:
    """Reads a run and writes requests to its driver. Needs no lease."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.store = open_store(location)
        self.location = self.store.location

    def list_checkpoints(self) -> list[str]:
        return [name for name in self.store.list_names("checkpoints") if _CHECKPOINT_PATTERN.fullmatch(name)]

    def require_run(self) -> None:
        if not self.store.exists():
            raise InputError(f"there is no run at {self.location}")
        if not self.list_checkpoints():
            raise InputError(f"{self.location} holds no checkpoint, so it is not a run")

    def require_unused_location(self) -> None:
        if self.store.exists():
            raise InputError(f"{self.location} already exists; choose another --out, or use `raysample resume`")

    def load_checkpoint(self, with_server: bool = True) -> Checkpoint:
        """Load the latest intact checkpoint, and log a warning on each fallback to an older one."""
        from raysample.storage.checkpoint import CorruptCheckpointError, decode_checkpoint

        self.require_run()
        tried_names: set[str] = set()
        heartbeat = read_latest_heartbeat(self.store)
        saved_steps = heartbeat.status.get("checkpoint_steps", 0)
        while names := sorted(set(self.list_checkpoints()) - tried_names):  # a live run may delete checkpoints
            tried_names.add(names[-1])
            if (data := self.store.read_bytes(f"checkpoints/{names[-1]}")) is None:
                continue
            try:
                checkpoint = decode_checkpoint(data, with_server)
            except CorruptCheckpointError as error:
                log.warning("checkpoint %s is damaged (%s)", names[-1], error)
                continue
            if checkpoint.status["steps"] < saved_steps:
                log.warning(
                    "falling back to checkpoint %s at step %d: the one at step %d is damaged or missing",
                    *(names[-1], checkpoint.status["steps"], saved_steps),
                )
            if checkpoint.status["state"] == "running" and not heartbeat.is_live():  # the stored state is stale
                checkpoint.status |= _get_final_status(heartbeat, checkpoint.status["steps"])
            return checkpoint
        raise StoreError(f"every checkpoint in {self.location} is damaged")

    def read_status(self) -> dict[str, Any]:
        self.require_run()
        heartbeat = read_latest_heartbeat(self.store)
        if heartbeat.has_running_status and not heartbeat.is_live():
            if read_latest_heartbeat(self.store) != heartbeat:  # the driver exited normally between the two reads
                return self.read_status()
            return self.load_checkpoint(with_server=False).status | _LOST_STATUS
        return heartbeat.status or self.load_checkpoint(with_server=False).status

    def stop_run(self) -> dict[str, Any]:
        """Request that a live run stop, wait until it has, and return its status. Idempotent."""
        self.require_run()
        heartbeat = read_latest_heartbeat(self.store)
        if heartbeat.is_live():
            self._write_request(heartbeat, "stop", 1)
        while (latest := read_latest_heartbeat(self.store)).lease_number == heartbeat.lease_number and latest.is_live():
            time.sleep(HEARTBEAT_SECONDS / 4)
        return self.read_status()

    def scale_actors(self, actor_count: int) -> None:
        if not 1 <= actor_count <= MAX_ACTORS:
            raise InputError(f"the number of actors must be from 1 to {MAX_ACTORS:,}, not {actor_count}")
        if self.read_status()["deterministic"]:
            raise InputError("cannot scale a run with run.deterministic = true; stop it, and resume it with --actors")
        heartbeat = read_latest_heartbeat(self.store)
        if not heartbeat.is_live():
            raise InputError(f"{self.location} is not running: its state is {self.read_status()['state']}")
        self._write_request(heartbeat, "scale", actor_count)

    def _write_request(self, heartbeat: LeaseHeartbeat, name: str, value: int) -> None:
        """The key contains the lease number, so a later driver ignores the request."""
        self.store.write_bytes(f"requests/{heartbeat.lease_number:06d}-{name}", str(value).encode())

    def create_run(self, checkpoint: Checkpoint) -> RunWriter:
        from raysample.storage.checkpoint import encode_checkpoint

        lease = Lease(self.store, 1)
        if not self.store.create_tree(
            dict(
                [
                    (f"checkpoints/{_INITIAL_CHECKPOINT}", encode_checkpoint(checkpoint)),
                    lease.encode_heartbeat(checkpoint.status),
                ]
            )
        ):
            self.require_unused_location()
        return RunWriter(self, lease)

    def acquire_writer(self, status: dict[str, Any]) -> RunWriter:
        # If a run was copied without its leases, its new checkpoints must still sort after its old ones.
        writer = RunWriter(
            self, Lease.acquire_lease(self.store, status, find_max_lease_number(self.store, "checkpoints"))
        )
        self.store.remove_temporary_files()
        return writer


class RunWriter:
    """Writes a run under a lease. Only the driver has an instance."""

    def __init__(self, run_store: RunStore, lease: Lease) -> None:
        self.run_store, self.lease, self._store = run_store, lease, run_store.store
        self._saved_count = 0

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        from raysample.storage.checkpoint import encode_checkpoint

        data = encode_checkpoint(checkpoint)
        self._saved_count += 1
        name = f"{self.lease.number:06d}-{self._saved_count:06d}.zarr.zip"
        self.lease.verify_ownership()
        self._store.write_bytes(f"checkpoints/{name}", data)
        older_names = [other for other in self.run_store.list_checkpoints() if other < name]
        # Also delete the initial checkpoint, since a fallback to it would restart the run from step 0.
        for stale_name in {
            *older_names[: 1 - _RETAINED_CHECKPOINT_COUNT],
            *{_INITIAL_CHECKPOINT}.intersection(older_names),
        }:
            self._store.delete_key(f"checkpoints/{stale_name}")

    def read_requests(self) -> dict[str, int]:
        prefix = f"{self.lease.number:06d}-"
        names = [name for name in self._store.list_names("requests") if name.startswith(prefix)]
        texts = {name.removeprefix(prefix): self._store.read_bytes(f"requests/{name}") for name in names}
        return {name: int(text) for name, text in texts.items() if text and text.isdigit()}

    def save_result(self, result: xarray.Dataset) -> None:
        import zarr

        buffers: dict[str, Any] = {}
        with warnings.catch_warnings(action="ignore"):  # zarr warns of consolidating; xarray warns without it
            result.to_zarr(zarr.storage.MemoryStore(buffers), mode="w", consolidated=True, zarr_format=3)
        self.lease.verify_ownership()
        self._store.replace_tree("result.zarr", {key: buffer.to_bytes() for key, buffer in buffers.items()})
