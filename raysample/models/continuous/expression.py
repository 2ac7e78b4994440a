"""A model whose energy is an expression in the config."""

from collections.abc import Mapping

from raysample.models.continuous.named import NamedModel, NamedSettings
from raysample.space.expressions import Expression


class ExpressionSettings(NamedSettings):
    energy: str

    def build_model(self, files: Mapping[str, str]) -> ExpressionModel:
        return ExpressionModel(self)


class ExpressionModel(NamedModel):
    def __init__(self, settings: ExpressionSettings) -> None:
        super().__init__(settings, {"energy": Expression(settings.energy, "model.energy")})
        self.description = f"an expression in {len(self.coordinates)} coordinate{'s' * (len(self.coordinates) > 1)}"
