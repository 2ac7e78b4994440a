"""The registry of models, by `model.kind`."""

from raysample.models.base import ModelSettings
from raysample.models.continuous.duffing import DuffingSettings
from raysample.models.continuous.expression import ExpressionSettings
from raysample.models.lattice.hopfield import HopfieldSettings
from raysample.models.lattice.ising import IsingSettings
from raysample.models.lattice.potts import PottsSettings
from raysample.models.molecule import MoleculeSettings
from raysample.models.python import PythonSettings

MODELS: dict[str, type[ModelSettings]] = {
    "duffing": DuffingSettings,
    "expression": ExpressionSettings,
    "hopfield": HopfieldSettings,
    "ising": IsingSettings,
    "molecule": MoleculeSettings,
    "potts": PottsSettings,
    "python": PythonSettings,
}
