"""Densities of states and free-energy surfaces from many walkers that share one adaptive bias."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raysample.errors import InputError, Interrupted, RaysampleError, RunError

if TYPE_CHECKING:
    from raysample.api import Run, open_run, resume, run
    from raysample.config.settings import Config

__all__ = ["Config", "InputError", "Interrupted", "RaysampleError", "Run", "RunError", "open_run", "resume", "run"]


def __getattr__(name: str) -> Any:
    """Import `raysample.api` lazily, so that the command line starts quickly."""
    if name in __all__:
        return getattr(import_module("raysample.api"), name)
    raise AttributeError(f"module 'raysample' has no attribute {name!r}")
