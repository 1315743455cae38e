"""The base class and the number types of a recipe's sections."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _is_an_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
        raise ValueError("give an address such as http://127.0.0.1:8000")
    return url


Address = Annotated[str, AfterValidator(_is_an_address)] | None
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
