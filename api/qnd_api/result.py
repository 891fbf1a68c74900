"""A task's last words: its final step and metrics, or its error."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from qnd_api import records
from qnd_api.metrics import MetricsSource, as_metrics, as_number, as_text, for_json
from qnd_api.progress import as_step
from qnd_api.usage import UsageLine

# The kubelet cuts a termination message at this size.
MAX_BYTES = 4096
MAX_ERROR_LENGTH = 1000
_COUNTS = ("step", "steps", "checkpoint", "resumed_from", "crashes", "metrics_step")


@dataclass(frozen=True, kw_only=True)
class Result:
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    checkpoint: int | None = None
    resumed_from: int | None = None
    crashes: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The checkpoint that the metrics describe. After early stopping it is the best, not the last.
    metrics_step: int | None = None
    # With one, even no metrics are the result, in place of an earlier model's.
    metrics_source: MetricsSource | None = None
    usage: UsageLine | None = None
    error: str | None = None

    def encode(self) -> str:
        """JSON of at most MAX_BYTES."""
        metrics = {name: for_json(value) for name, value in as_metrics(self.metrics).items()}
        error = self.error and _as_error(self.error)
        loss = None if self.loss is None else for_json(float(self.loss))
        while True:
            fields = vars(self) | {"loss": loss, "metrics": metrics, "error": error}
            fields["usage"] = self.usage and str(self.usage)
            if source := self.metrics_source:
                reported = [name for name in source.reported or () if name in metrics]
                own = MetricsSource.of_json(vars(source) | {"reported": reported})
                fields["metrics_source"] = vars(own)
            text = json.dumps({k: v for k, v in fields.items() if v not in (None, {})})
            if len(text) <= MAX_BYTES:
                return text
            if metrics:
                metrics.popitem()
            else:
                error = error and error[: len(error) // 2]

    @classmethod
    def decode(cls, text: str) -> "Result":
        """Read a termination message. Of plain text, such as a log, the last line is the error."""
        if (fields := records.parse(text)) is None:
            return cls(error=_as_error(text.strip().rpartition("\n")[2]))
        metrics, usage, error = map(fields.get, ("metrics", "usage", "error"))
        return cls(
            **{name: as_step(fields.get(name)) for name in _COUNTS},
            loss=as_number(fields.get("loss")),
            metrics=as_metrics(metrics) if isinstance(metrics, dict) else {},
            metrics_source=MetricsSource.of_json(fields.get("metrics_source")),
            usage=UsageLine.parse(usage) if isinstance(usage, str) else None,
            error=_as_error(error if isinstance(error, str) else text) if error else None,
        )


def _as_error(text: str) -> str | None:
    return as_text(text[:MAX_ERROR_LENGTH])[:MAX_ERROR_LENGTH] or None
