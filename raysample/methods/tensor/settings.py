"""The config keys of `tensor-abf`."""

from typing import Annotated

from pydantic import Field

from raysample.limits import MAX_RANK
from raysample.methods.base import EquilibriumMethod, MethodSettings, SystemSpec
from raysample.space.settings import Integer, Positive


class TensorAbfSettings(MethodSettings):
    extended: bool | None = None
    cap: Positive | None = None
    max_rank: Annotated[Integer, Field(ge=0, le=MAX_RANK)] = 256
    mesh: Annotated[Integer, Field(ge=8, le=128)] = 32

    def build_method(self, system_spec: SystemSpec) -> EquilibriumMethod:
        from raysample.methods.tensor.method import TensorAbf  # its scipy modules are slow to import

        return TensorAbf(self, system_spec)
