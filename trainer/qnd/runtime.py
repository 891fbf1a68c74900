"""This process's TensorFlow runtime: its threads, its devices and its server."""

import os
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd import logs, network
from qnd.config import RunConfig
from qnd.errors import UserError

v1 = tf.compat.v1

# A replaced pod has a new address, which gRPC would not look up for 30 s.
_QUICK_RECONNECTS = (
    "grpc.dns_min_time_between_resolutions_ms=500,grpc.max_reconnect_backoff_ms=1000"
)

# TensorFlow cannot stop a server, so a process keeps its own to the end.
_servers: dict[int, Any] = {}


def session_config(config: RunConfig) -> Any:
    proto = v1.ConfigProto(
        allow_soft_placement=True,
        log_device_placement=config.log_device_placement,
        intra_op_parallelism_threads=config.num_cores,
        inter_op_parallelism_threads=config.num_cores,
    )
    # Tasks on one machine may share a GPU.
    proto.gpu_options.allow_growth = True
    if config.session_config is not None:
        proto.MergeFrom(config.session_config)
    return proto


def limit_threads(cores: int) -> None:
    """Size the process's pools, which whatever runs first would otherwise size for the machine."""
    if cores:
        with suppress(RuntimeError):  # The script has run an operation already.
            tf.config.threading.set_intra_op_parallelism_threads(cores)
            tf.config.threading.set_inter_op_parallelism_threads(cores)


def start_server(config: RunConfig) -> str:
    """Serve this task's devices to its peers, and return the target for sessions."""
    cluster = config.cluster
    address = cluster.addresses[cluster.task]
    if address.port not in _servers:
        os.environ.setdefault("TF_GRPC_DEFAULT_OPTIONS", _QUICK_RECONNECTS)
        _bypass_proxy({peer.host for peer in cluster.addresses.values()})
        try:
            server = tf.distribute.Server(
                cluster.spec(),
                job_name=cluster.task.job,
                task_index=cluster.task.index,
                config=session_config(config),
                start=False,
            )
        except tf.errors.UnknownError:
            raise UserError(
                f"{cluster.task} cannot listen on port {address.port}: "
                "stop whatever uses it, or give this task another port"
            ) from None
        # It listens on every interface, and runs any graph that it is sent.
        if network.is_loopback(address.host) and not network.keep_private(address.port):
            logs.warn(f"port {address.port} is open to other machines, with no authentication")
        server.start()
        _servers[address.port] = server
    return str(_servers[address.port].target)


def _bypass_proxy(hosts: set[str]) -> None:
    """gRPC would send the job's own traffic to a proxy that is meant for the internet."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        listed = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [listed, *sorted(hosts)]))  # noqa: SIM112
