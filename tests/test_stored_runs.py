"""Runs that earlier releases stored open, give the same results, and resume.

Run this file to generate the stored runs of the current FORMAT_VERSION. Never regenerate those of a released format.
"""

import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import ROOT
from surfaces import create_rotor_config

import raysample
from raysample.config.settings import Config
from raysample.formats.csv import convert_to_frame, format_csv
from raysample.methods import METHODS
from raysample.methods.abf.method import AbfSettings
from raysample.service.server.bias_server import BiasServer
from raysample.storage.checkpoint import FORMAT_VERSION, decode_checkpoint, encode_checkpoint
from raysample.storage.format1 import add_defaults
from raysample.storage.runs import RunStore

DATA_DIRECTORY = ROOT / "tests" / "data"
SMALL_GRID = "cv.x.bins=8", "cv.y.bins=8"
RUNS = {
    "entropic": ("ising32", "model.shape=[8,8]", "stop.steps=1e6"),
    "abf": ("mueller", *SMALL_GRID, "stop.steps=2e5"),
    "unbiased": ("mueller", *SMALL_GRID, "method.kind=unbiased", "stop.steps=2e5"),
    "tensor-abf": (create_rotor_config(), *(f"cv.{name}.bins=6" for name in "abcd"), "method.mesh=8", "stop.steps=2e6"),
    "anneal": ("duffing_anneal", "stop={steps=1e6}"),
    "hebbian": ("hebbian", "method.trials=8", "stop.steps=2e5"),
    "molecule": ("ala2", "cv.phi.bins=8", "cv.psi.bins=8", "stop.steps=1e5"),
}


parametrize_stored_runs = pytest.mark.parametrize(
    "directory", sorted(DATA_DIRECTORY.glob("format*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)


def read_attributes(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return json.loads(archive.read("zarr.json"))["attributes"]


def list_key_paths(tree, prefix=()):
    """The path of each key in a stored tree, without list indices."""
    if isinstance(tree, list):
        return {path for item in tree for path in list_key_paths(item, prefix)}
    items = tree.get("items", []) if isinstance(tree, dict) else []
    return {path for key, value in items for path in ((*prefix, key), *list_key_paths(value, (*prefix, key)))}


def test_every_method_has_stored_run():
    assert METHODS.keys() <= {path.name for path in (DATA_DIRECTORY / f"format{FORMAT_VERSION}").iterdir()}


@parametrize_stored_runs
def test_stored_run_opens_and_resumes(directory, tmp_path):
    run = raysample.open_run(shutil.copytree(directory, tmp_path / "run"))
    stored_steps, expected = run.status()["steps"], pd.read_csv(directory / "expected.csv")
    pd.testing.assert_frame_equal(
        convert_to_frame(run.result())[expected.columns], expected, check_dtype=False, rtol=1e-6
    )
    raysample.resume(run.location, local=True, overrides=[f"stop.steps={3 * stored_steps}", "stop.error=0"])
    assert run.status()["state"] != "failed" and run.status()["steps"] > stored_steps
    assert format_csv(run.result()) != (directory / "expected.csv").read_text()


@parametrize_stored_runs
def test_restored_server_reproduces_stored_estimate_and_keys(directory):
    (data,) = (path.read_bytes() for path in (directory / "checkpoints").iterdir())
    stored = decode_checkpoint(data)
    restored = BiasServer(decode_checkpoint(data), 1).create_checkpoint()
    for name in ("counters", "stage", "blocks", "ancient", "bias", "walkers"):
        np.testing.assert_equal(restored.server_state[name], stored.server_state[name], err_msg=name)
    for section in ("server", "estimate"):
        expected, actual = (
            list_key_paths(read_attributes(item)[section]) for item in (data, encode_checkpoint(restored))
        )
        assert expected <= actual
    if stored.estimate:
        # The burn-in rule may select other blocks of the same samples, so the bound is statistical.
        expected, actual = (item.estimate.compute_main_result(np.inf) for item in (stored, restored))
        residuals, errors = actual[0] - expected[0], stored.estimate.compute_error(expected)
        assert np.std(residuals) <= np.sqrt(np.nanmean(errors**2))


def test_stored_defaults_are_unaffected_by_later_default_change(sample, monkeypatch):
    run = sample("mueller.toml", *SMALL_GRID, "stop.steps=2e5")
    (*_, newest) = sorted(Path(run.location, "checkpoints").iterdir())
    assert ("method", "full_samples") in list_key_paths(read_attributes(newest.read_bytes())["config"])

    class LaterSettings(AbfSettings):
        full_samples: float = 99.0

    monkeypatch.setitem(METHODS, "abf", LaterSettings)
    assert Config.load(ROOT / "configs" / "mueller.toml").method.full_samples == 99
    assert Config.from_dict(RunStore(run.location).load_checkpoint().config).method.full_samples == 10


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem)
def test_format1_defaults_cover_every_optional_setting(path):
    config = Config.load(path)
    completed = Config.from_dict(add_defaults(config.table), config.files)
    assert completed.resolve_defaults() == completed.table
    assert (
        Config.from_dict(config.resolve_defaults(), config.files).get_immutable_settings()
        == config.get_immutable_settings()
    )


def generate_stored_runs():
    for name, (config, *overrides) in RUNS.items():
        config = config if isinstance(config, dict) else ROOT / "configs" / f"{config}.toml"
        with tempfile.TemporaryDirectory() as temporary_directory:
            overrides += ["seed=1", "run.deterministic=true", "run.walkers=16"]
            run = raysample.run(config, Path(temporary_directory, "run"), local=True, actors=1, overrides=overrides)
            output_directory = DATA_DIRECTORY / f"format{FORMAT_VERSION}" / name
            (output_directory / "checkpoints").mkdir(parents=True)
            shutil.copy(
                max(Path(temporary_directory, "run", "checkpoints").iterdir()), output_directory / "checkpoints"
            )
            (output_directory / "expected.csv").write_text(format_csv(run.result()))


if __name__ == "__main__":
    generate_stored_runs()
