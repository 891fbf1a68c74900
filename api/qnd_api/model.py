"""What all parts of the TFQndJob model share."""

from typing import Any

from pydantic import BaseModel, ConfigDict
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


def rules(*checks: tuple[str, str]) -> Json:
    """Schema keywords for (CEL rule, message) pairs, which the API server enforces."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in checks]}
