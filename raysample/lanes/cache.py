"""The disk cache of compiled kernels, which many processes may write concurrently."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from platformdirs import user_cache_path

from raysample.errors import RunError

# numba caches a function beside its source file, so each kernel gets a file that only calls its intrinsic.
_ENTRY_SOURCE = "def advance(blocks, arrays):\n    body(blocks, arrays)\n"


def get_cache_directory() -> Path:
    return Path(os.environ.get("RAYSAMPLE_CACHE") or user_cache_path("raysample")).absolute()


@cache
def _read_compiler_source() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))


@contextmanager
def _lock_entry(description: str, suffix: str) -> Iterator[Path]:
    """Lock the cache entry for `description` and yield its path. Equal descriptions must imply equal code."""
    key = hashlib.sha256(_read_compiler_source() + description.encode()).hexdigest()[:32]
    path = get_cache_directory() / f"kernel_{key}{suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")).acquire(poll_interval=0.01):
            yield path
    except OSError as error:
        raise RunError(f"cannot use the kernel cache: {error}. Set RAYSAMPLE_CACHE to a writable directory.") from error


def compile_cached_kernel(description: str, body: Any, signature: Any) -> Callable[..., None]:
    """Compile or load the intrinsic `body`. numba's cache index distinguishes numba versions and CPU models."""
    with _lock_entry(description, ".py") as source_path:
        if not source_path.exists():
            source_path.write_text(_ENTRY_SOURCE)
        scope: dict[str, Any] = {"body": body, "__name__": __name__}
        exec(compile(_ENTRY_SOURCE, source_path, "exec"), scope)
        compiled: Callable[..., None] = numba.njit(signature, cache=True, nogil=True, _nrt=False)(scope["advance"])
    return compiled


def load_or_build_binary(description: str, build: Callable[[], bytes]) -> bytes:
    """Return the cached result of `build`. An entry starts with its checksum, so that a truncated entry is rebuilt."""
    with _lock_entry(description, ".bin") as path:
        checksum, _, contents = (path.read_bytes() if path.exists() else b"").partition(b"\n")
        if checksum != _compute_checksum(contents):
            contents = build()
            path.write_bytes(_compute_checksum(contents) + b"\n" + contents)
    return contents


def _compute_checksum(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()
