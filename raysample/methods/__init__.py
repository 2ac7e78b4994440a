"""The sampling methods. Each defines its bias, its tallies, and how tallies become a new bias and a result."""

from raysample.methods.abf.method import AbfSettings
from raysample.methods.anneal.method import AnnealSettings
from raysample.methods.base import MethodSettings
from raysample.methods.entropic.method import EntropicSettings
from raysample.methods.hebbian import HebbianSettings
from raysample.methods.tensor.settings import TensorAbfSettings
from raysample.methods.unbiased import UnbiasedSettings

METHODS: dict[str, type[MethodSettings]] = {
    "abf": AbfSettings,
    "anneal": AnnealSettings,
    "entropic": EntropicSettings,
    "tensor-abf": TensorAbfSettings,
    "hebbian": HebbianSettings,
    "unbiased": UnbiasedSettings,
}
