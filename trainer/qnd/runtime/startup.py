"""This process's TensorFlow runtime: its threads, its devices and its server."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import temporary_files, tf_context
from qnd.contracts.cluster import Cluster, Task
from qnd.contracts.config import RunConfig
from qnd.process import allocator, exits, logs, network, supervisor_link
from qnd.process.errors import PeerLostError
from qnd.process.usage import meter
from qnd.runtime import gpus
from qnd_api import variables
from qnd_api.progress import as_step

v1 = tf.compat.v1

# A replaced pod has a new address. gRPC would try the old one for 20 s, and not look up the
# name again for 30 s. A try must outlast the kernel's third packet, which leaves after 3 s.
_QUICK_RECONNECTS = (
    "grpc.min_reconnect_backoff_ms=4000,grpc.dns_min_time_between_resolutions_ms=500"
)
_DROPS_PRIMITIVES = "TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE"
_GUARD_SECONDS = 0.01
LOST_PEER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError)

# TensorFlow cannot stop a server, so a process keeps its own to the end.
_servers: dict[int, Any] = {}


def _threads(config: RunConfig, pool: str) -> int:
    """The size of TensorFlow's INTRAOP or INTEROP pool."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return config.num_cores or as_step(os.environ.get(f"TF_NUM_{pool}_THREADS")) or cores or 1


def _has_no_spare_core(config: RunConfig) -> bool:
    """Then an idle thread that spins takes its turn from the input, or from another operation."""
    return _threads(config, "INTRAOP") <= 2


def _inter_op_threads(config: RunConfig) -> int:
    """0 is one for each core. With just one, a worker that starts its input waits for itself."""
    return max(2, _threads(config, "INTEROP")) if config.num_ps_replicas else config.num_cores


def session_config(config: RunConfig, *, is_step_small: bool = False) -> Any:
    """Of two cores, a small step leaves one to its input: waking a thread costs it more."""
    has_one_thread = is_step_small and _has_no_spare_core(config)
    proto = v1.ConfigProto(
        allow_soft_placement=True,
        log_device_placement=config.log_device_placement,
        intra_op_parallelism_threads=1 if has_one_thread else config.num_cores,
        inter_op_parallelism_threads=_inter_op_threads(config),
    )
    proto.experimental.disable_thread_spinning = _has_no_spare_core(config)
    # Tasks on one machine may share a GPU.
    proto.gpu_options.allow_growth = True
    # A server has as many as the script has asked for, like the process's own context.
    cpu = tf.config.list_physical_devices("CPU")[0]
    if logical := tf.config.get_logical_device_configuration(cpu):
        proto.device_count["CPU"] = len(logical)
    if config.session_config is not None:
        proto.MergeFrom(config.session_config)
    return proto


def prepare(config: RunConfig) -> None:
    """What must happen once, before a model is built."""
    exits.end_start_up()
    meter.start()
    allocator.keep_freed_memory()
    _limit_threads(config)
    if folder := supervisor_link.parent_of_folders():
        temporary_files.keep_in(folder)
    if wanted := as_step(os.environ.get(variables.GPUS)):
        seen = len(tf.config.list_physical_devices("GPU"))
        gpus.check_count(wanted=wanted, seen=seen, has_cuda=tf.test.is_built_with_cuda())
    # As late as can be, so that the script may still choose.
    tf_context.before_context_starts(_let_memory_grow)
    if _has_no_spare_core(config):
        tf_context.before_context_starts(tf_context.stop_threads_spinning)
        # Or the first session would size the pool of all later ones. The script need not see it.
        os.putenv("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")
        # Or each step would set up its convolutions' gradients anew. Each thread keeps its own.
        os.putenv(_DROPS_PRIMITIVES, os.environ.get(_DROPS_PRIMITIVES, "false"))


def _let_memory_grow() -> None:
    settings = tf.config.experimental.get_memory_growth, tf.config.get_logical_device_configuration
    choices = [get(gpu) for gpu in tf.config.get_visible_devices("GPU") for get in settings]
    if gpus.should_grow(os.environ, choices):
        # A strategy has copied the context's settings by now, but the allocator reads this.
        os.environ[gpus.GROWTH_VARIABLE] = "true"


def _limit_threads(config: RunConfig) -> None:
    """Size the process's pools, which whatever runs first would otherwise size for the machine."""
    with suppress(RuntimeError):  # The script has run an operation already.
        if config.num_cores:
            tf.config.threading.set_intra_op_parallelism_threads(config.num_cores)
        if threads := _inter_op_threads(config):
            tf.config.threading.set_inter_op_parallelism_threads(threads)


def start_server(config: RunConfig) -> str:
    """Serve this task's devices to its peers, and return the target for sessions."""
    cluster = config.cluster
    address = cluster.addresses[cluster.task]
    if address.port not in _servers:
        with opening_port(cluster):
            server = tf.distribute.Server(
                cluster.spec(),
                job_name=cluster.task.job,
                task_index=cluster.task.index,
                config=session_config(config),
                start=False,
            )
        server.start()
        _servers[address.port] = server
    return str(_servers[address.port].target)


@contextmanager
def opening_port(cluster: Cluster) -> Iterator[None]:
    """For a block in which TensorFlow starts this task's server.

    That listens on every interface, and runs any graph that it is sent. A strategy then waits
    for its peers before it returns, so a thread closes the port to strangers meanwhile.
    """
    address = cluster.addresses[cluster.task]
    os.environ.setdefault("TF_GRPC_DEFAULT_OPTIONS", _QUICK_RECONNECTS)
    _bypass_proxy({peer.host for peer in cluster.addresses.values()})
    is_local, done = network.is_loopback(address.host), threading.Event()

    def guard() -> None:
        while is_local and not (done.wait(_GUARD_SECONDS) or network.keep_private(address.port)):
            pass

    thread = threading.Thread(target=guard, daemon=True)
    thread.start()
    try:
        yield
    except tf.errors.UnknownError:
        raise cluster.port_in_use() from None
    finally:
        done.set()
        thread.join()
    if is_local and not network.keep_private(address.port):
        logs.warn(f"port {address.port} is open to other machines, with no authentication")


@contextmanager
def reporting_lost_peers(task: Task, peer: str) -> Iterator[None]:
    try:
        yield
    except LOST_PEER as error:
        raise PeerLostError(task, peer, f" ({type(error).__name__})") from None


def _bypass_proxy(hosts: set[str]) -> None:
    """gRPC would send the job's own traffic to a proxy that is meant for the internet."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        listed = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [listed, *sorted(hosts)]))  # noqa: SIM112
