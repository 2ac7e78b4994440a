"""The base class and field types from which each component defines its config table."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from raysample.space.expressions import check_name, evaluate_constant


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


def _parse_number(value: Any) -> Any:
    return evaluate_constant(value) if isinstance(value, str) else value


def _parse_integer(value: Any) -> Any:
    number = _parse_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


Number = Annotated[float, BeforeValidator(_parse_number)]
Positive = Annotated[Number, Field(gt=0)]
Integer = Annotated[int, BeforeValidator(_parse_integer)]  # so that steps = 1e9 works
Name = Annotated[str, AfterValidator(check_name)]
