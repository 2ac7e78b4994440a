"""The complete config, assembled from the settings of each component."""

import copy
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from raysample.dynamics import DYNAMICS
from raysample.dynamics.base import DynamicsSettings
from raysample.errors import InputError, format_suggestion
from raysample.formats.text import read_text
from raysample.limits import MAX_ACTORS, MAX_CONFIG_BYTES, MAX_FILE_BYTES
from raysample.methods import METHODS
from raysample.methods.base import MethodSettings
from raysample.models import MODELS
from raysample.models.base import ModelSettings
from raysample.space.coordinates import CoordinateSettings
from raysample.space.settings import Integer, Number, Positive, Settings
from raysample.space.variables import VariableSettings

DEFAULT_TARGET_ERROR = 0.02  # in kT, or in ln g
Device = Literal["cpu", "cuda"]


class StopSettings(Settings):
    """The stop rules. A value of 0 disables a rule."""

    error: Annotated[Number, Field(ge=0)] | None = None
    seconds: Annotated[Number, Field(ge=0)] | None = None
    steps: Annotated[Integer, Field(ge=0)] | None = None
    window: Positive = 10.0


class RunSettings(Settings):
    actors: Annotated[Integer, Field(ge=1, le=MAX_ACTORS)] | None = None
    threads: Annotated[Integer, Field(ge=1, le=1024)] = 1
    walkers: Annotated[Integer, Field(ge=8, le=2**20)] | None = None
    pilots: Annotated[Integer, Field(ge=32, le=2**20)] | None = None
    device: Device = "cpu"
    cpu_actors: Annotated[Integer, Field(ge=0, le=MAX_ACTORS)] = 0
    precision: Literal["single", "double"] = "single"
    checkpoint_seconds: Positive = 30.0
    placement_seconds: Positive = 60.0
    deterministic: bool = False
    start_from: Annotated[str, Field(min_length=1)] | None = None


class _TopLevelSettings(Settings):
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] | None = None
    model: dict[str, Any]
    dynamics: dict[str, Any]
    method: dict[str, Any]
    cv: dict[str, dict[str, Any]] = Field(default={}, max_length=64)
    observables: dict[str, str] = Field(default={}, max_length=64)
    stop: dict[str, Any] = {}
    run: dict[str, Any] = {}


@dataclass(frozen=True)
class Config:
    """A validated config, with the text of every file that it names."""

    table: dict[str, Any]  # the input table, with the seed added
    files: dict[str, str]
    seed: int
    model: ModelSettings
    dynamics: DynamicsSettings
    method: MethodSettings
    cv: dict[str, VariableSettings]
    observables: dict[str, str]
    stop: StopSettings
    run: RunSettings

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Self:
        """Load a TOML file. Each of `overrides` is a KEY=VALUE string, as for `--set`."""
        text = read_text(Path(path), MAX_CONFIG_BYTES)
        try:
            table = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            excerpt = _format_error_line(error) if isinstance(error, tomllib.TOMLDecodeError) else ""
            raise InputError(f"{path} is not valid TOML: {error}{excerpt}") from None
        return cls.from_dict(merge_overrides(table, overrides), Path(path).parent)

    @classmethod
    def from_dict(cls, table: Mapping[str, Any], files: Path | Mapping[str, str] = Path()) -> Self:
        """`files` is the base directory of relative paths, or a mapping from each file name to its text."""
        table = _to_toml_types(table)
        tables = _validate_table(_TopLevelSettings, table, "")
        seed = int(np.random.default_rng().integers(2**53)) if tables.seed is None else tables.seed
        model = _validate_kind(MODELS, tables.model, "model")
        dynamics = _validate_kind(DYNAMICS, tables.dynamics, "dynamics")
        method = _validate_kind(METHODS, tables.method, "method")
        if isinstance(files, Path):
            read_file = partial(read_text, limit=MAX_FILE_BYTES)
            files = model.read_files(files, read_file) | {
                name: read_file(files / name) for name in method.get_input_files()
            }
        cv = {name: _validate_table(VariableSettings, cv_table, f"cv.{name}") for name, cv_table in tables.cv.items()}
        stop, run = _validate_table(StopSettings, tables.stop, "stop"), _validate_table(RunSettings, tables.run, "run")
        if run.device == "cuda" and run.deterministic:
            raise InputError(
                "run.deterministic: run.device = 'cuda' accumulates sums in no fixed order; use run.device = 'cpu'"
            )
        if run.device == "cpu" and run.walkers and run.walkers < run.threads:
            raise InputError(f"run.walkers: must be at least run.threads = {run.threads}, not {run.walkers}")
        return cls(
            {**table, "seed": seed}, dict(files), seed, model, dynamics, method, cv, tables.observables, stop, run
        )

    def apply_overrides(self, overrides: Iterable[str]) -> Self:
        return self.from_dict(merge_overrides(self.table, overrides), self.files)

    def resolve_defaults(self) -> dict[str, Any]:
        """`table` with the defaults that affect results, so that a later release cannot change a stored run."""
        resolved = {"stop": {"window": self.stop.window}, "run": {"precision": self.run.precision}}
        return _merge_tables(self.table, self._dump_physics() | resolved)

    @cached_property
    def cpu_walker_count(self) -> int:
        """The walker count of each CPU actor. `run.walkers` applies only to the actors on `run.device`."""
        configured_count = self.run.walkers if self.run.device == "cpu" else None
        return configured_count or self.model.get_walkers_per_thread(self.files) * self.run.threads

    @property
    def kT(self) -> float | None:
        return self.dynamics.temperature and self.dynamics.temperature * self.model.units.boltzmann_constant

    @property
    def error_unit(self) -> float:
        """The value of `stop.error` that corresponds to an error of 1 in the logarithm of a weight."""
        return (self.method.is_canonical and self.kT) or 1.0

    @property
    def target_error(self) -> float:
        """The error at which the run stops, or 0 if that stop rule is disabled."""
        if not self.method.uses_error_target:
            return 0.0
        if self.stop.error is None and self.stop.seconds is None and self.stop.steps is None:
            return DEFAULT_TARGET_ERROR * self.error_unit
        return self.stop.error or 0.0

    @property
    def has_budget(self) -> bool:
        return bool(self.stop.steps or self.stop.seconds)

    def describe_exhausted_budget(self, step_count: int, seconds: float) -> str | None:
        """Describe the budget that `step_count` or `seconds` exhausts, or return None."""
        if self.stop.steps and step_count >= self.stop.steps:
            return f"the budget stop.steps = {self.stop.steps:g} is exhausted"
        if self.stop.seconds and seconds >= self.stop.seconds:
            return f"the budget stop.seconds = {self.stop.seconds:g} is exhausted"
        return None

    def _dump_physics(self) -> dict[str, Any]:
        sections: dict[str, BaseModel] = {"model": self.model, "dynamics": self.dynamics, "method": self.method}
        tables = {name: settings.model_dump() for name, settings in sections.items()}
        return tables | {"cv": {name: cv.model_dump() for name, cv in self.cv.items()}, "observables": self.observables}

    def get_immutable_settings(self) -> dict[str, Any]:
        """Return the settings that tallies depend on, by dotted key. They cannot change when a run is resumed."""
        return _flatten_table(self._dump_physics() | {"run": {"precision": self.run.precision}}) | {"seed": self.seed}


def _merge_tables(table: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`table`, with each entry of `defaults` that it lacks, at any depth. None and empty containers are omitted."""
    result = dict(table)
    for key, default in defaults.items():
        if key not in table and default not in (None, [], {}):
            result[key] = default
        elif isinstance(default, dict) and isinstance(table.get(key), dict):
            result[key] = _merge_tables(table[key], default)
    return result


def _format_error_line(error: tomllib.TOMLDecodeError) -> str:
    """Quote the invalid line: tomllib reports only its position, and non-ASCII characters can resemble ASCII."""
    if error.pos >= len(error.doc):
        return ""
    line, column = error.doc.split("\n")[error.lineno - 1], error.colno
    excerpt = f": {line[max(column - 60, 0) : column + 40].strip()}"
    if non_ascii := re.search(r"[^\0-\x7f]", line[column - 1 :].partition("#")[0]):
        return f"{excerpt}. Retype the {unicodedata.name(non_ascii[0], 'character').lower()} in plain ASCII"
    return excerpt + ". Write paths with /, not \\" * ("\\" in line)


def _flatten_table(table: Mapping[str, Any]) -> dict[str, Any]:
    flat_table: dict[str, Any] = {}
    for key, value in table.items():
        flat_table |= (
            {f"{key}.{subkey}": v for subkey, v in _flatten_table(value).items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat_table


def _to_toml_types(value: Any) -> Any:
    """Convert the tuples, paths and numpy values of a Python dict to the types that tomllib returns."""
    if isinstance(value, Mapping):
        return {key: _to_toml_types(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_to_toml_types(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def merge_overrides(table: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    result = copy.deepcopy(dict(table))
    for override in overrides:
        key, separator, text = (token.strip() for token in override.partition("="))
        if not (key and separator):
            raise InputError(f"--set takes KEY=VALUE, such as stop.seconds=5, not {override!r}")
        *parents, leaf_key = key.split(".")
        subtable = result
        for parent in parents:
            subtable = subtable.setdefault(parent, {})
            if not isinstance(subtable, dict):
                raise InputError(f"--set {key}: {parent} is not a table")
        if text:
            subtable[leaf_key] = _parse_toml_value(text)
        elif subtable.pop(leaf_key, None) is None and (suggestion := format_suggestion(leaf_key, subtable)).startswith(
            "Did"
        ):
            raise InputError(f"--set {key}: there is no such key to remove. {suggestion}")
    return result


def _parse_toml_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        return text


def _validate_kind[T: BaseModel](kinds: Mapping[str, type[T]], table: dict[str, Any], key: str) -> T:
    kind = table.get("kind")
    if kind is None:
        raise InputError(f"{key}.kind is missing. It is one of: {', '.join(kinds)}")
    if not isinstance(kind, str) or kind not in kinds:
        raise InputError(f"{key}.kind: {kind!r} is unknown. {format_suggestion(str(kind), kinds)}")
    return _validate_table(kinds[kind], table, key)


def _validate_table[T: BaseModel](settings_type: type[T], table: Mapping[str, Any], key: str) -> T:
    try:
        return settings_type.model_validate(table)
    except ValidationError as validation_error:
        # A misspelt key causes both an unknown-key and a missing-key error; report the first, which is the cause.
        error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
    path, subtable = [key] if key else [], table
    for segment in error["loc"]:  # "loc" also contains union branch names, which are not config keys
        if (isinstance(subtable, Mapping) and segment in subtable) or error["type"] == "missing":
            path.append(str(segment))
            subtable = subtable.get(str(segment), {})
    dotted_key = ".".join(path)
    if error["type"] == "extra_forbidden":
        known_keys = CoordinateSettings.model_fields if "coordinates" in path[1:-1] else settings_type.model_fields
        raise InputError(f"{dotted_key}: unknown key. {format_suggestion(path[-1], known_keys)}")
    if error["type"] == "missing":
        raise InputError(f"{dotted_key} is missing")
    if error["type"] == "value_error":
        raise InputError(f"{dotted_key}: {error['ctx']['error']}")
    if error["type"] == "too_long":
        raise InputError(
            f"{dotted_key}: expected at most {error['ctx']['max_length']} entries, not {len(error['input'])}"
        )
    expected = error["msg"].replace("Input should", "should").replace("dictionary", "table")
    raise InputError(f"{dotted_key}: {expected.partition(' or instance of')[0]}, not {repr(error['input'])[:60]}")
