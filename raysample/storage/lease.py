"""The write lock of a run. Each writer acquires the next numbered lease, and writes its status there as a heartbeat."""

import json
import os
import socket
import time
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from raysample.errors import InputError, RunError
from raysample.storage.stores import Store

HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 10.0
_CLOCK_SKEW_SECONDS = 60.0


class LeaseLostError(RunError):
    """The lease has passed to another process."""


def _format_lease_key(number: int) -> str:
    return f"leases/{number:06d}.json"


def _get_machine_id() -> str:
    """Identify the host and the PID namespace. Process IDs are comparable only where these IDs are equal."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else 0}"


def _compute_checksum(record: Any) -> int:
    return zlib.crc32(json.dumps(record).encode())


def find_max_lease_number(store: Store, directory: str) -> int:
    """Return the highest lease number that prefixes a name in `directory`, or 0."""
    return max((int(name[:6]) for name in store.list_names(directory) if name[:6].isdecimal()), default=0)


class LeaseHeartbeat(NamedTuple):
    lease_number: int
    record: dict[str, Any]  # empty if the file is corrupt or missing

    @property
    def status(self) -> dict[str, Any]:
        return dict(self.record.get("status", {}))

    @property
    def age_seconds(self) -> float:
        return float(time.time() - self.record["time"])

    @property
    def has_running_status(self) -> bool:
        return self.status.get("state") == "running"

    def is_holder_dead(self) -> bool:
        """Return whether the holder's process has exited, which can be detected only on the holder's machine."""
        try:
            return (
                self.record["machine"] == _get_machine_id() and psutil.Process(self.record["pid"]).status() == "zombie"
            )
        except psutil.NoSuchProcess:
            return True

    def is_live(self) -> bool:
        return self.has_running_status and self.age_seconds < LEASE_SECONDS and not self.is_holder_dead()


def read_latest_heartbeat(store: Store) -> LeaseHeartbeat:
    lease_number = find_max_lease_number(store, "leases")
    try:
        envelope = json.loads(store.read_bytes(_format_lease_key(lease_number)) or b"")
        return LeaseHeartbeat(
            lease_number, envelope["record"] if envelope["crc32"] == _compute_checksum(envelope["record"]) else {}
        )
    except ValueError, KeyError, TypeError:
        return LeaseHeartbeat(lease_number, {})


class Lease:
    def __init__(self, store: Store, number: int) -> None:
        self.store, self.number = store, number
        # `number` is not unique: a run may be deleted and recreated at the same location while its driver is running.
        self._holder_id = uuid.uuid4().hex

    def encode_heartbeat(self, status: dict[str, Any]) -> tuple[str, bytes]:
        """Return the store key and the bytes of a heartbeat that contains `status`."""
        metadata = {"holder": self._holder_id, "machine": _get_machine_id(), "pid": os.getpid(), "time": time.time()}
        record = metadata | {"status": status}
        return _format_lease_key(self.number), json.dumps(
            {"crc32": _compute_checksum(record), "record": record}
        ).encode()

    @classmethod
    def acquire_lease(cls, store: Store, status: dict[str, Any], last_lease_number: int) -> Lease:
        """Wait for the lease of an unresponsive holder to expire, measured only by this machine's clock."""
        heartbeat, start_time = read_latest_heartbeat(store), time.monotonic()
        in_use_error = InputError(f"{store.location} is being written by another process; run `raysample stop` first")
        while (
            heartbeat.has_running_status
            and heartbeat.age_seconds < LEASE_SECONDS + _CLOCK_SKEW_SECONDS
            and not heartbeat.is_holder_dead()
        ):
            if time.monotonic() > start_time + LEASE_SECONDS:
                break
            time.sleep(HEARTBEAT_SECONDS / 4)
            previous, heartbeat = heartbeat, read_latest_heartbeat(store)
            if heartbeat != previous and heartbeat.has_running_status:
                raise in_use_error
        lease = cls(store, max(heartbeat.lease_number, last_lease_number) + 1)
        if not store.write_bytes(*lease.encode_heartbeat(status), exclusive=True):
            raise in_use_error
        return lease

    def verify_ownership(self) -> None:
        """Call before each write: a holder that was suspended may have lost the lease."""
        latest = read_latest_heartbeat(self.store)
        if latest.lease_number > self.number or latest.record.get("holder", self._holder_id) != self._holder_id:
            raise LeaseLostError(f"another process has acquired the lease of {self.store.location}")

    def write_heartbeat(self, status: dict[str, Any]) -> None:
        self.verify_ownership()
        self.store.write_bytes(*self.encode_heartbeat(status))
