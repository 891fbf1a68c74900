"""As much of a TFJob's form as its conversion relies on, so that a mistake is named by its line."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from qnd_client.manifests.documents import Document
from qnd_client.manifests.jobs import explain, refusal


def _unquoted(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(f"must be a number, not the text {value!r}: take the quotes off")
    return value


class _StrictModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)


class _ObjectMeta(_StrictModel):
    name: str = ""
    generate_name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _ContainerPort(_StrictModel):
    container_port: Annotated[int, BeforeValidator(_unquoted)]


class _ResourceList(_StrictModel):
    gpus: int = Field(default=0, alias="nvidia.com/gpu", strict=False)


class _ResourceRequirements(_StrictModel):
    limits: _ResourceList | None = None
    requests: _ResourceList | None = None


class _Container(_StrictModel):
    name: str
    image: str
    ports: list[_ContainerPort] = []
    resources: _ResourceRequirements | None = None


class _PodSpec(_StrictModel):
    containers: list[_Container] = Field(min_length=1)


class _PodTemplateSpec(_StrictModel):
    metadata: _ObjectMeta | None = None
    spec: _PodSpec


class _ReplicaSpec(_StrictModel):
    replicas: Annotated[int, BeforeValidator(_unquoted)] = 1
    restart_policy: Literal["Never", "ExitCode", "OnFailure", "Always"] = "Never"
    template: _PodTemplateSpec


class _TFJobPolicy(_StrictModel):
    scheduling_policy: dict[str, Any] = {}
    backoff_limit: Annotated[int, BeforeValidator(_unquoted)] = 0
    active_deadline_seconds: Annotated[int, BeforeValidator(_unquoted)] = 0
    ttl_seconds_after_finished: Annotated[int, BeforeValidator(_unquoted)] = 0
    suspend: bool = False


class _TFJobSpec(_TFJobPolicy):
    tf_replica_specs: dict[str, _ReplicaSpec] = Field(min_length=1)
    run_policy: _TFJobPolicy | None = None


class _TFJob(_StrictModel):
    metadata: _ObjectMeta | None = None
    spec: _TFJobSpec


def check(document: Document) -> None:
    try:
        _TFJob.model_validate(document.value)
    except ValidationError as error:
        raise refusal(document, [(each["loc"], explain(each)) for each in error.errors()]) from None
