"""A task's server, started in this process."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import tensorflow as tf

import qnd
from qnd.contracts.cluster import PS, Task, find_cluster
from qnd.distributed import coordination
from qnd.engines.graph import replicas
from qnd.engines.graph.model import build_model
from qnd.process import network
from qnd.process.errors import UserError
from qnd.runtime import startup
from training import free_ports

v1 = tf.compat.v1


def configs(ps: int) -> list[qnd.RunConfig]:
    """The master's, then those of the ps."""
    master, *hosts = (f"localhost:{port}" for port in free_ports(1 + ps))
    return [
        qnd.RunConfig(
            cluster=find_cluster(
                master_host=master, ps_hosts=",".join(hosts), task_type=role, task_index=index
            )
        )
        for role, index in [("master", 0), *(("ps", i) for i in range(ps))]
    ]


def port_of(config: qnd.RunConfig) -> int:
    return config.cluster.addresses[config.cluster.task].port


def model_fn(features: Any, mode: str) -> qnd.EstimatorSpec:
    loss = tf.add_n([v1.get_variable(name, []) for name in "abc"])
    train_op = v1.train.get_global_step().assign_add(1)
    return qnd.EstimatorSpec(mode, loss=loss, train_op=train_op)


def input_fn() -> Any:
    return tf.zeros([1])


def test_a_loopback_task_listens_on_the_loopback_device_only() -> None:
    (config,) = configs(ps=0)

    startup.start_server(config)

    devices = {
        sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
        for sock in network._own_sockets(port_of(config))
    }
    assert devices == {b"lo\0"}
    assert network.is_listening(config.cluster.addresses[config.cluster.task])


def test_a_port_that_cannot_be_kept_private_is_warned_of(
    capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.delattr(socket, "SO_BINDTODEVICE")  # As on macOS.
    (config,) = configs(ps=0)

    startup.start_server(config)

    assert network.keep_private(port_of(config)) is False
    assert "is open to other machines" in capsys.readouterr().err
    monkeypatch.undo()
    network.keep_private(port_of(config))


def test_a_port_in_use_is_named() -> None:
    (config,) = configs(ps=0)
    with (
        socket.create_server(("localhost", port_of(config))),
        pytest.raises(UserError, match=f"cannot listen on port {port_of(config)}"),
    ):
        startup.start_server(config)


def test_variables_go_round_robin_over_ps() -> None:
    model = build_model(model_fn, input_fn, "train", configs(ps=2)[0], {})

    devices = [variable.device for variable in model.graph.get_collection("variables")]
    assert devices == ["/job:ps/task:0", "/job:ps/task:1"] * 2


def test_concurrent_claims_add_up_to_the_limit() -> None:
    _, ps = configs(ps=1)
    task = Task(PS)
    shared = coordination.CoordinationTable(
        startup.start_server(ps), task, task, startup.session_config(ps)
    )
    shared.write({coordination.LIMIT: 1000})

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(shared.claim, [7] * 200)) == 1000


def test_the_leader_takes_the_steps_that_a_dead_worker_had_claimed(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(replicas, "_LOST_STEPS_SECONDS", 0.1)
    master, ps = configs(ps=1)
    task = Task(PS)
    dead = coordination.CoordinationTable(
        startup.start_server(ps), task, task, startup.session_config(ps)
    )

    with qnd.Estimator(model_fn, tmp_path, master).engine.training(input_fn) as training:
        training.start(None, 10)
        assert dead.claim(4) == 4
        assert training.run(100, summarize=False).global_step == 6
        assert network.wait_for(
            "the last step",
            lambda: training.run(100, summarize=False).global_step == 10,
            timeout=60,
        )
