"""The units of a model's parameters and results."""

from typing import NamedTuple


class Units(NamedTuple):
    energy: str = "the model's energy units"
    temperature: str = "the model's energy units"
    boltzmann_constant: float = 1.0  # kT at a temperature of 1


MOLECULAR_UNITS = Units("kJ/mol", "K", 0.00831446261815324)
