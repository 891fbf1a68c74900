"""A task that only lends its devices, such as a ps: until the job ends or its leader is lost."""

import functools
import time

from qnd.contracts.cluster import PS
from qnd.contracts.config import RunConfig
from qnd.distributed import coordination
from qnd.distributed.coordination import CoordinationTable
from qnd.distributed.peers import PeerMonitor
from qnd.process import exits, logs, network, signals
from qnd.process.errors import PeerLostError
from qnd.runtime import startup

_POLL_SECONDS = 0.1
# Lets the answers to the last calls leave the ps.
_LINGER_SECONDS = 0.3
# A drained node stops the leader and the ps at once, and the leader needs its ps to save.
# This stays within a pod's usual 30 s.
_SAVE_SECONDS = 25


def serve(config: RunConfig) -> None:
    try:
        _serve_until_released(config)
    finally:
        exits.skip_native_destructors()


def _serve_until_released(config: RunConfig) -> None:
    cluster = config.cluster
    task, leader = cluster.task, cluster.trainers[0]
    own = CoordinationTable(
        startup.start_server(config), task, task, startup.session_config(config)
    )
    logs.say(f"{task} is serving at {cluster.addresses[task]}")
    while not (
        own.read(coordination.RELEASED)[0] or network.is_listening(cluster.addresses[leader])
    ):
        time.sleep(_POLL_SECONDS)

    peer = PeerMonitor(cluster.addresses[leader])
    with signals.deferred() as stop:
        while True:
            # In this order, because the leader releases its ps and then exits.
            is_alone = peer.is_gone(in_a_hurry=bool(stop))
            if own.read(coordination.RELEASED)[0]:
                break
            if stop and (task.role != PS or is_alone or stop.seconds_ago() > _SAVE_SECONDS):
                return
            if is_alone:
                raise PeerLostError(task, leader)
            time.sleep(_POLL_SECONDS)
    time.sleep(_LINGER_SECONDS)
    logs.say("the job has ended")


def release(config: RunConfig) -> None:
    """On the leader: let all tasks that only serve exit."""
    for task, address in config.cluster.addresses.items():
        is_up = functools.partial(network.is_listening, address)
        # One that is being replaced has nothing to be told.
        if task != config.cluster.task and network.wait_for(
            str(task), is_up, timeout=network.BLIP_SECONDS, poll=_POLL_SECONDS
        ):
            theirs = CoordinationTable(
                f"grpc://{address}", task, task, startup.session_config(config)
            )
            theirs.write_last(coordination.RELEASED)
