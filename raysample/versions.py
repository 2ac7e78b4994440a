"""The versions that a result depends on."""

import platform
from functools import cache
from importlib.metadata import version


@cache
def get_versions() -> dict[str, str]:
    packages = "raysample", "numba", "llvmlite", "numpy", "scipy", "ray", "zarr"
    return {name: version(name) for name in packages} | {"python": platform.python_version()}
