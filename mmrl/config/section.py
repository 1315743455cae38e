"""The base class and the number types of a recipe's sections."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Number = BeforeValidator(_not_a_boolean)
Positive = Annotated[int, Field(gt=0), Number]
Count = Annotated[int, Field(ge=0), Number]
Rate = Annotated[float, Field(gt=0), Number]
Amount = Annotated[float, Field(ge=0), Number]
Share = Annotated[float, Field(gt=0, le=1), Number]


class Section(BaseModel):
    """A frozen section of a recipe, which refuses unknown keys and documents each key by its docstring."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
