"""What a user asks for, in the words of the command's options."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from qnd_api.axes import Axis


def _as_words(given: Any) -> Any:
    """One word for a list of it, and a dict for its NAME=VALUE pairs."""
    if isinstance(given, Mapping):
        lists = ((k, v if isinstance(v, list | tuple | range) else [v]) for k, v in given.items())
        return [f"{name}={','.join(map(str, values))}" for name, values in lists]
    return [given] if isinstance(given, str) else given


def _as_text(given: Any) -> Any:
    return [str(word) for word in given] if isinstance(given, list | tuple) else given


def _as_assignments(given: Any) -> Any:
    """Each value stays whole, a list too."""
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, value in given.items()]
    return [given] if isinstance(given, str) else given


def _as_axes(given: Any) -> Any:
    if isinstance(given, Mapping):
        return [_as_axis(str(name), values) for name, values in given.items()]
    words = [given] if isinstance(given, str) else given
    return [Axis.parse(each) if isinstance(each, str) else each for each in words]


def _as_axis(name: str, values: Any) -> Axis:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    if is_list and (texts := tuple(map(str, values))):
        return Axis(name=name, values=texts)
    return Axis.parse(f"{name}={'' if is_list else values}")


Words = Annotated[Sequence[str], BeforeValidator(_as_words)]
Count = Annotated[int, Field(ge=0)]
_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class JobRequest:
    """What `submit` and `run` both take."""

    # A script, a notebook or a manifest, unless a module is given.
    target: str | Path | None = Field(default=None, kw_only=False)
    module: str | None = None
    args: Annotated[Sequence[str], BeforeValidator(_as_text)] = ()
    fit: bool = False
    name: str | None = None
    ps: Count | None = None
    workers: Count | None = None
    min_workers: Count | None = None
    restart_in_place: bool | None = None
    gpus: Count | None = None
    gpu_type: str | None = None
    node_selector: Words = ()
    time_limit: str | timedelta | None = None
    cpu: str | None = None
    memory: str | None = None
    image: str | None = None
    env: Words = ()
    env_from_secret: Words = ()
    data: Words = ()
    output: str | None = None
    output_size: str | None = None
    model: str | None = None
    requirements: str | Path | None = None
    no_requirements: bool = False
    template: str | Path | None = None
    set: Annotated[Sequence[str], BeforeValidator(_as_assignments)] = ()
    sweep: Annotated[Sequence[Axis], BeforeValidator(_as_axes)] = ()
    trials: Annotated[int, Field(ge=1)] | None = None
    goal: str | None = None
    prune: bool = False
    max_parallel: Annotated[int, Field(ge=1)] | None = None
    resume: bool = False
    fresh: bool = False
    yes: bool = False


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class LocalRequest(JobRequest):
    output_dir: str | Path | None = None
    detach: bool = False


@dataclass(frozen=True, kw_only=True, config=_CONFIG)
class ClusterRequest(JobRequest):
    replace: bool = False
    skip_checks: bool = False
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | Path | None = None
