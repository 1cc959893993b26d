"""The base of all validated data, and how a mistake in it is put to the user."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from dropbench.errors import UsageError


class Frozen(BaseModel):
    """Immutable, validated data that refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (unknown := [key for key in fields if key not in cls.model_fields]):
            raise ValueError(f"unknown key {unknown[0]!r}; choose from {', '.join(cls.model_fields)}")
        return fields

    @classmethod
    def parse(cls, fields: dict[str, Any], origin: str = "") -> Self:
        """Validate what a user gave, in `origin`."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise UsageError(f"{origin}: {explain(error)}" if origin else explain(error)) from None

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes, which are validated like any other input."""
        changed = self.parse({name: getattr(self, name) for name in type(self).model_fields} | changes)
        changed.model_fields_set.intersection_update({*self.model_fields_set, *changes})
        return changed


def explain(error: ValidationError) -> str:
    """The first problem in one line: the field, what it must be and what came."""
    problem = error.errors()[0]
    field = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], dict):
        message += f" (got {problem['input']!r})"
    return f"{field}: {message}" if field else message
