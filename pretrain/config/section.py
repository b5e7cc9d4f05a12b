"""The base of every config section, and the kinds of value that they share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """Checks across keys raise ValueError, with a message that names the keys in full."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]  # 2e9 is a count too
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]  # a folder may be called 2024
Texts = Annotated[list[Text], BeforeValidator(as_list)]
