"""An immutable zipped Zarr group that holds a complete run. docs/storage.md describes the format."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.errors import InputError
from raysample.statistics.estimate import Estimate
from raysample.storage.format1 import add_defaults, decode_estimate, encode_estimate

FORMAT_VERSION = 1


class CorruptCheckpointError(Exception):
    """A checkpoint cannot be decoded, or does not match its checksums."""


@dataclass
class Checkpoint:
    config: dict[str, Any]
    files: dict[str, str]
    status: dict[str, Any]
    history: list[dict[str, float]] = field(default_factory=list)
    estimate: Estimate | None = None
    server_state: dict[str, Any] = field(default_factory=dict)  # nested dicts and lists of plain values and arrays
    result_tables: dict[str, Arrays] = field(default_factory=dict)  # the exports that need no estimate, as columns
    estimate_history: list[dict[str, Any]] = field(default_factory=list)  # earlier estimates, by step

    @property
    def main_table_name(self) -> str | None:
        """The name of the main result, for a method that makes no estimate."""
        return next((name for name in self.result_tables if name != "minimum"), None)


def _store_arrays(tree: Any, path: str, arrays: Arrays) -> Any:
    """Make `tree` JSON-serializable by moving its arrays to `arrays`. Paths use indices, as keys may be user input."""
    if isinstance(tree, np.ndarray):
        arrays[path] = tree
        return {"array": path}
    if isinstance(tree, Mapping):
        return {"items": [[key, _store_arrays(v, f"{path}.{i}", arrays)] for i, (key, v) in enumerate(tree.items())]}
    if isinstance(tree, list | tuple):
        return [_store_arrays(item, f"{path}.{index}", arrays) for index, item in enumerate(tree)]
    return tree.item() if isinstance(tree, np.generic) else tree


def _restore_arrays(tree: Any, arrays: Arrays) -> Any:
    if isinstance(tree, dict):
        return arrays[tree["array"]] if "array" in tree else {k: _restore_arrays(v, arrays) for k, v in tree["items"]}
    return [_restore_arrays(item, arrays) for item in tree] if isinstance(tree, list) else tree


def _pack_arrays(arrays: Arrays, section: str) -> Iterator[tuple[str, Array, list[Any]]]:
    """Yield one flat array per dtype: each Zarr array costs milliseconds, and a run has thousands of small arrays."""
    for dtype in sorted({array.dtype.name for array in arrays.values()}):
        members = {path: array for path, array in arrays.items() if array.dtype.name == dtype}
        flat_array = np.concatenate([array.ravel() for array in members.values()])
        yield f"{section}_{dtype}", flat_array, [[path, list(array.shape)] for path, array in members.items()]


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    import zarr
    from zarr.codecs import BloscCodec

    columns = list(dict.fromkeys(name for row in checkpoint.history for name in row))
    history = {name: np.array([row.get(name, np.nan) for row in checkpoint.history]) for name in columns}
    estimate = checkpoint.estimate and encode_estimate(checkpoint.estimate)
    sections: dict[str, Any] = {"history": history, "estimate": estimate, "server": checkpoint.server_state}
    sections |= {"findings": checkpoint.result_tables, "snapshots": checkpoint.estimate_history}
    attributes: dict[str, Any] = {"format_version": FORMAT_VERSION, "status": checkpoint.status, "layout": {}}
    attributes |= {"config": _store_arrays(checkpoint.config, "", {}), "files": checkpoint.files}
    buffers: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(buffers)
    for section, tree in sections.items():
        arrays: Arrays = {}
        attributes[section] = _store_arrays(tree, section, arrays)
        for name, flat_array, members in _pack_arrays(arrays, section):
            codec = BloscCodec(cname="lz4", clevel=1)
            zarr.create_array(
                store, name=name, data=flat_array, chunks=(min(max(flat_array.size, 1), 2**22),), compressors=codec
            )
            attributes["layout"][name] = {"crc32": zlib.crc32(flat_array.data), "members": members}
    zarr.open_group(store, mode="a").attrs.update(attributes)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for key, buffer in sorted(buffers.items()):
            archive.writestr(key, buffer.to_bytes())
    return file.getvalue()


def decode_checkpoint(data: bytes, with_server: bool = True) -> Checkpoint:
    import zarr
    from zarr.core.buffer.cpu import Buffer

    arrays: Arrays = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:  # reading an entry checks its CRC
            buffers: dict[str, Any] = {key: Buffer.from_bytes(archive.read(key)) for key in archive.namelist()}
        group: Any = zarr.open_group(zarr.storage.MemoryStore(buffers, read_only=True), mode="r")
        attributes = dict(group.attrs)
        version = attributes["format_version"]
        for name, layout in attributes["layout"].items() if version == FORMAT_VERSION else ():
            if with_server or not name.startswith("server"):
                arrays |= _unpack_arrays(group[name][:], layout)
    except Exception as error:  # corruption can raise almost any exception, in zipfile or in zarr
        raise CorruptCheckpointError(str(error) or type(error).__name__) from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"this run has format version {version}, but only {FORMAT_VERSION} is supported; upgrade raysample"
        )
    history, estimate = (_restore_arrays(attributes[section], arrays) for section in ("history", "estimate"))
    return Checkpoint(
        add_defaults(_restore_arrays(attributes["config"], arrays)),
        attributes["files"],
        attributes["status"],
        [dict(zip(history, row, strict=True)) for row in zip(*(c.tolist() for c in history.values()), strict=True)],
        estimate and decode_estimate(estimate),
        _restore_arrays(attributes["server"], arrays) if with_server else {},
        _restore_arrays(attributes["findings"], arrays),
        _restore_arrays(attributes["snapshots"], arrays),
    )


def _unpack_arrays(flat_array: Array, layout: Mapping[str, Any]) -> Arrays:
    # Zarr silently reads a missing chunk as zeros.
    if zlib.crc32(flat_array.data) != layout["crc32"]:
        raise ValueError("an array does not match its checksum")
    end_offsets = np.cumsum([int(np.prod(shape)) for _, shape in layout["members"]])
    segments = zip(layout["members"], np.split(flat_array, end_offsets[:-1]), strict=True)
    return {path: segment.reshape(shape) for (path, shape), segment in segments}
