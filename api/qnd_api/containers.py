"""The parts of Kubernetes' own pod schema that a job embeds."""

from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, StrictBool, WithJsonSchema

from qnd_api import quantities
from qnd_api.model import CheckedModel, Json, Model, Rule

ObjectName = Annotated[
    str,
    Field(
        max_length=253, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
    ),
]


def _checked_quantity(value: Any) -> Any:
    quantities.parse_quantity(value)
    return value


# Untyped, because Kubernetes' int-or-string refuses the `cpu: 0.5` that a pod takes.
Quantity = Annotated[
    Any,
    AfterValidator(_checked_quantity),
    WithJsonSchema(
        {"x-kubernetes-preserve-unknown-fields": True, "pattern": quantities.PATTERN, "minimum": 0}
    ),
]


class Resources(Model):
    """CPU, memory and other resources, as in a container."""

    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class KeySelector(Model):
    name: ObjectName
    key: str
    optional: StrictBool | None = None


class FieldSelector(Model):
    field_path: str
    api_version: str | None = None


class ResourceSelector(Model):
    resource: str
    container_name: str | None = None
    divisor: Quantity | None = None


class EnvSource(Model):
    secret_key_ref: KeySelector | None = None
    config_map_key_ref: KeySelector | None = None
    field_ref: FieldSelector | None = None
    resource_field_ref: ResourceSelector | None = None


class EnvVar(CheckedModel):
    rules = (
        Rule(
            "set value or valueFrom, not both",
            "!(has(self.value) && has(self.valueFrom))",
            lambda self: self.value is None or self.value_from is None,
        ),
    )

    name: str = Field(pattern=r"^[ -<>-~]+$")
    value: str | None = None
    value_from: EnvSource | None = None


class ObjectSelector(Model):
    name: ObjectName
    optional: StrictBool | None = None


class EnvFrom(Model):
    prefix: str | None = None
    secret_ref: ObjectSelector | None = None
    config_map_ref: ObjectSelector | None = None


class OpenModel(Model):
    """Types only what qnd reads. The API server checks the rest when the pod is made."""

    model_config = ConfigDict(extra="allow")


class TemplateContainer(OpenModel):
    name: str
    """The container named `trainer` runs the task; all others are sidecars."""
    image: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[Json] | None = None
    resources: Resources | None = None


class TemplateSpec(OpenModel):
    containers: list[TemplateContainer] | None = None


class TemplateMetadata(Model):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(Model):
    """A partial pod. Maps are merged by key and lists of named things by name."""

    metadata: TemplateMetadata | None = None
    spec: TemplateSpec | None = None
