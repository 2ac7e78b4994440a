import copy
import itertools
import os
import tomllib
from pathlib import Path

import pytest
from hypothesis import settings

import raysample

ROOT = Path(__file__).parent.parent
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory, worker_id):
    """Share one temporary kernel cache between all pytest workers, so that the user's cache is not modified."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory if worker_id == "master" else base_directory.parent
    os.environ.setdefault("RAYSAMPLE_CACHE", str(shared_directory / "kernels"))
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture
def example():
    return lambda name: tomllib.loads((ROOT / "configs" / f"{name}.toml").read_text())


@pytest.fixture
def sample(tmp_path):
    """Run a config deterministically with one local actor, so that results do not depend on the CPU load."""
    run_numbers = itertools.count()

    def run_config(config, *overrides):
        if isinstance(config, dict | str):
            config = {"seed": 1, **copy.deepcopy(config)} if isinstance(config, dict) else ROOT / "configs" / config
        overrides = ["run.deterministic=true", "run.actors=1", *overrides]
        return raysample.run(config, tmp_path / f"run{next(run_numbers)}", local=True, overrides=overrides)

    return run_config
