"""The TFQndJob resource."""

import re
from typing import Literal

from pydantic import ConfigDict, Field

from qnd_api import assignments
from qnd_api.model import Model
from qnd_api.spec import JobSpec
from qnd_api.status import JobStatus

# Leaves room for `-evaluator-0` and `-tensorboard` in a DNS label.
MAX_NAME_LENGTH = 50
NAME_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"


def to_job_name(text: str) -> str:
    """The nearest valid name."""
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"job-{name}")[:MAX_NAME_LENGTH].rstrip("-")


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: str = Field(max_length=MAX_NAME_LENGTH, pattern=NAME_PATTERN)
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class TFQndJob(Model):
    """A TensorFlow program that trains on one or many pods."""

    api_version: Literal["tfqnd.dev/v1"]
    kind: Literal["TFQndJob"]
    metadata: Metadata
    spec: JobSpec
    status: JobStatus = Field(default_factory=JobStatus)

    @property
    def assignments(self) -> list[assignments.Assignment]:
        """Those of its spec, and those that a search has drawn."""
        drawn = self.status.trial.values if self.status.trial else ()
        return assignments.parse_all([*drawn, *self.spec.set])

    def pod_name(self, task_name: str) -> str:
        return f"{self.metadata.name}-{task_name}"
