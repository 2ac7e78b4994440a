"""Storage operations on a local directory or an S3 bucket. Each write is atomic."""

import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from raysample.errors import InputError, StoreError


class Store(ABC):
    location: str

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def create_tree(self, files: Mapping[str, bytes]) -> bool:
        """Create the store with `files`. Return False if another process has already created it."""

    @abstractmethod
    def read_bytes(self, key: str) -> bytes | None: ...

    @abstractmethod
    def write_bytes(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        """Return False if `exclusive` is true and `key` exists."""

    @abstractmethod
    def list_names(self, directory: str) -> list[str]:
        """Return the names in `directory`, sorted."""

    @abstractmethod
    def delete_key(self, key: str) -> None: ...

    @abstractmethod
    def replace_tree(self, directory: str, files: Mapping[str, bytes]) -> None: ...

    def remove_temporary_files(self) -> None:  # noqa: B027  (a bucket has no partial writes)
        """Remove the temporary files of a writer that was killed."""

    @contextmanager
    def _translate_errors(self, action: str, *error_types: type[Exception]) -> Iterator[None]:
        try:
            yield
        except error_types as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise StoreError(f"cannot {action} {self.location}: {reason}") from error


def open_store(location: str | os.PathLike[str]) -> Store:
    location_text = os.fspath(location)
    if location_text.startswith("s3://"):
        return BucketStore(location_text)
    if "://" in location_text:
        raise InputError(f"{location_text}: unsupported URL scheme; expected a local directory or an s3:// URL")
    return LocalStore(Path(location_text).expanduser())


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class LocalStore(Store):
    """Zarr's own local store never calls fsync, and cannot replace several keys at once."""

    def __init__(self, path: Path) -> None:
        self.location, self._root = str(path), path.absolute()

    @contextmanager
    def _reserve_temporary_path(self, sibling_path: Path) -> Iterator[Path]:
        temporary_path = sibling_path.with_name(f".draft-{uuid.uuid4().hex}")
        try:
            yield temporary_path
        finally:
            _remove_path(temporary_path)

    def _write_tree(self, root: Path, files: Mapping[str, bytes]) -> None:
        for key, data in files.items():
            (root / key).parent.mkdir(parents=True, exist_ok=True)
            _write_synced(root / key, data)
        for directory in {root / parent for key in files for parent in Path(key).parents}:
            _sync_directory(directory)

    def exists(self) -> bool:
        return os.path.lexists(self._root)

    def create_tree(self, files: Mapping[str, bytes]) -> bool:
        with self._translate_errors("create", OSError), self._reserve_temporary_path(self._root) as temporary_path:
            self._write_tree(temporary_path, files)
            try:
                temporary_path.rename(self._root)
            except OSError:
                if self.exists():
                    return False
                raise
            _sync_directory(self._root.parent)
        return True

    def read_bytes(self, key: str) -> bytes | None:
        with self._translate_errors("read", OSError):
            try:
                return (self._root / key).read_bytes()
            except FileNotFoundError:
                return None

    def write_bytes(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        path = self._root / key
        with self._translate_errors("write to", OSError), self._reserve_temporary_path(path) as temporary_path:
            path.parent.mkdir(exist_ok=True)
            _write_synced(temporary_path, data)
            try:
                path.hardlink_to(temporary_path) if exclusive else temporary_path.replace(path)
            except FileExistsError:
                return False
            _sync_directory(path.parent)
        return True

    def list_names(self, directory: str) -> list[str]:
        with self._translate_errors("read", OSError):
            return sorted(path.name for path in (self._root / directory).glob("[!.]*"))

    def delete_key(self, key: str) -> None:
        with self._translate_errors("write to", OSError):
            (self._root / key).unlink(missing_ok=True)

    def replace_tree(self, directory: str, files: Mapping[str, bytes]) -> None:
        path = self._root / directory
        with (
            self._translate_errors("write to", OSError),
            self._reserve_temporary_path(path) as new_path,
            self._reserve_temporary_path(path) as old_path,
        ):
            self._write_tree(new_path, files)
            if path.exists():
                path.rename(old_path)
            new_path.rename(path)
            _sync_directory(self._root)

    def remove_temporary_files(self) -> None:
        for temporary_path in [*self._root.glob(".draft-*"), *self._root.glob("checkpoints/.draft-*")]:
            _remove_path(temporary_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink(missing_ok=True)


class BucketStore(Store):
    """Credentials, region and endpoint come from the usual AWS_* variables."""

    def __init__(self, url: str) -> None:
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        self.location, self._error_types = url, (BaseError, OSError, ValueError)
        with self._translate_errors("open", *self._error_types):
            self._store = S3Store.from_url(
                url.rstrip("/"),
                # Options given here override AWS_ALLOW_HTTP. Plain HTTP is used only if the endpoint's URL asks for it.
                client_options={"allow_http": True, "connect_timeout": "5s", "read_timeout": "30s", "timeout": "10m"},
                retry_config={"max_retries": 30, "retry_timeout": timedelta(seconds=10)},
            )

    def _list_keys(self, directory: str | None) -> list[str]:
        with self._translate_errors("read", *self._error_types):
            return sorted(entry["path"] for entry in self._store.list(directory).collect())

    def exists(self) -> bool:
        with self._translate_errors("read", *self._error_types):
            return bool(next(self._store.list(chunk_size=1), None))

    def create_tree(self, files: Mapping[str, bytes]) -> bool:
        return all(self.write_bytes(key, data, exclusive=True) for key, data in files.items())

    def read_bytes(self, key: str) -> bytes | None:
        with self._translate_errors("read", *self._error_types):
            try:
                return bytes(self._store.get(key).bytes())
            except FileNotFoundError:
                return None

    def write_bytes(self, key: str, data: bytes, exclusive: bool = False) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._translate_errors("write to", *self._error_types):
            try:
                self._store.put(key, data, mode="create" if exclusive else "overwrite")
            except AlreadyExistsError:
                return self.read_bytes(key) == data  # a retry may collide with its own first attempt
        return True

    def list_names(self, directory: str) -> list[str]:
        return [key.removeprefix(f"{directory}/") for key in self._list_keys(directory)]

    def delete_key(self, key: str) -> None:
        with self._translate_errors("write to", *self._error_types):
            self._store.delete(key)

    def replace_tree(self, directory: str, files: Mapping[str, bytes]) -> None:
        # Zarr cannot open a group without its root metadata, so that key is deleted first and written last.
        root_key = "zarr.json"
        for key in [f"{directory}/{root_key}", *self._list_keys(directory)]:
            self.delete_key(key)
        for key in sorted(files, key=lambda key: key == root_key):
            self.write_bytes(f"{directory}/{key}", files[key])
