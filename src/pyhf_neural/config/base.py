"""What all settings share: strict keys, and errors in the user's terms."""

import re
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import BeforeValidator, ConfigDict

from pyhf_neural.errors import UserError, unknown

MOST_PROBLEMS = 30
T = TypeVar("T")
OneOrMany = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]


def _whole(value: Any) -> Any:
    """Let 1e5 be a count."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value) else value


Count = Annotated[int, BeforeValidator(_whole), pydantic.Field(ge=1)]


class Settings(pydantic.BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, content: Any) -> Any:
        return cls.only_known_keys(content)

    @classmethod
    def only_known_keys(cls, content: Any) -> Any:
        strange = [key for key in content if key not in cls.model_fields] if isinstance(content, dict) else []
        if strange:
            raise UserError(" ".join(str(unknown("key", str(key), cls.model_fields)) for key in strange))
        return content

    @classmethod
    def parse(cls, content: Any, **context: Any) -> Self:
        try:
            return cls.model_validate(content, context=context)
        except pydantic.ValidationError as error:
            lines = []
            for problem in error.errors()[:MOST_PROBLEMS]:
                where = ".".join(str(part) for part in problem["loc"])
                message = problem["msg"].removeprefix("Value error, ")
                if problem["type"] != "value_error" and isinstance(problem["input"], str | float | int):
                    message += f", not {str(problem['input'])[:80]!r}"
                lines.append(f"{where}: {message}" if where else message)
            raise UserError("\n".join(lines)) from error
