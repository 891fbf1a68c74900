"""What all parts of the TFQndJob model share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


class Model(BaseModel):
    """Snake case in Python, camel case in manifests. Docstrings end up in `kubectl explain`."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        use_attribute_docstrings=True,
        extra="forbid",
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def to_short_json(self) -> Json:
        """Without defaults, so that it stays the same when a release adds a field."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Rule(NamedTuple):
    """One that spans fields: in CEL for the API server, and in Python for other manifests."""

    message: str
    cel: str
    # A rule on changes has nothing to check in Python.
    holds: Callable[[Any], object] = lambda _: True


def _add_rules(schema: Json, model: Any) -> None:
    schema["x-kubernetes-validations"] = [
        {"rule": rule.cel, "message": rule.message} for rule in model.rules
    ]


class CheckedModel(Model):
    model_config = ConfigDict(json_schema_extra=_add_rules)
    rules: ClassVar[Sequence[Rule]]

    @model_validator(mode="after")
    def _check(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self
