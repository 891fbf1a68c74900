"""The operator's Prometheus metrics."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from qnd_api.model import Json
from qnd_api.status import Phase

ACTIVE = Gauge("qnd_active", "1 in the replica that may act, and 0 in a standby.")
JOBS = Gauge("qnd_jobs", "Jobs by phase.", ["phase"])
RESTARTS = Counter("qnd_restarts", "Recoveries, from a failure or a disruption.", ["cause"])
RECONCILE_SECONDS = Histogram("qnd_reconcile_seconds", "The time that one reconcile takes.")
RECONCILE_ERRORS = Counter("qnd_reconcile_errors", "Reconciles that ended in an error.")
QUEUE_DEPTH = Gauge("qnd_queue_depth", "Jobs that wait for a reconcile.")
API_REQUESTS = Counter("qnd_api_requests", "Requests to the API server, but watches.", ["method"])
API_ERRORS = Counter(
    "qnd_api_errors", "Failed requests by HTTP status, 0 for none. Not 404 and 409.", ["code"]
)

# By the field of `status.usage`. Prometheus keeps the label `job` for itself.
_USAGE = {
    field: Gauge(name, f"For each task: {text}.", ["namespace", "tfqndjob", "role"])
    for field, name, text in (
        ("cpu", "qnd_usage_cpu_cores", "the cores that it keeps busy"),
        ("cpuRequested", "qnd_usage_cpu_requested_cores", "the cores that it requests"),
        ("peakMemory", "qnd_usage_peak_memory_bytes", "the most memory that it has held"),
        ("memoryRequested", "qnd_usage_memory_requested_bytes", "the memory that it requests"),
        ("gpu", "qnd_usage_gpu_ratio", "the share of the time that its GPUs work"),
        ("gpusRequested", "qnd_usage_gpus_requested", "the GPUs that it requests"),
        ("peakGpuMemory", "qnd_usage_peak_gpu_memory_bytes", "the most taken on one GPU"),
        ("input", "qnd_usage_input_ratio", "the share of the time that it waits for input"),
        ("exchange", "qnd_usage_exchange_ratio", "the share of time spent in the exchange"),
    )
}


def show_usage(jobs: Iterable[Json]) -> None:
    """Only of running jobs, or the series would pile up."""
    for gauge in _USAGE.values():
        gauge.clear()
    for job in jobs:
        status = job.get("status", {})
        for role, used in (
            status.get("usage", {}).items() if status.get("phase") == Phase.RUNNING else ()
        ):
            labels = job["metadata"]["namespace"], job["metadata"]["name"], role
            for field in used.keys() & _USAGE.keys():
                _USAGE[field].labels(*labels).set(used[field])
