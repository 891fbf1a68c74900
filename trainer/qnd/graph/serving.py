"""A ps: it holds variables until the job ends, or until its leader is lost."""

import time

from qnd import logs, runtime, signals
from qnd.config import RunConfig
from qnd.errors import PeerLostError
from qnd.graph import board
from qnd.graph.board import Board
from qnd.peers import Peer

_POLL_SECONDS = 0.1
# Lets the answers to the last calls leave the ps.
_LINGER_SECONDS = 0.3
# A drained node stops the leader and the ps at once, and the leader needs its ps to save.
# This stays within a pod's usual 30 s.
_SAVE_SECONDS = 25


def serve(config: RunConfig) -> None:
    cluster = config.cluster
    task, leader = cluster.task, cluster.trainers[0]
    own = Board(runtime.start_server(config), task, task, runtime.session_config(config))
    logs.say(f"{task} is serving at {cluster.addresses[task]}")
    while not any(own.read(board.READY, board.RELEASED)):
        time.sleep(_POLL_SECONDS)

    peer = Peer(cluster.addresses[leader])
    with signals.deferred() as stop:
        while True:
            # In this order, because the leader releases its ps and then exits.
            is_alone = peer.is_gone()
            if own.read(board.RELEASED)[0]:
                break
            if stop and (is_alone or stop.seconds_ago() > _SAVE_SECONDS):
                return
            if is_alone:
                raise PeerLostError(f"{task} lost {leader}")
            time.sleep(_POLL_SECONDS)
    time.sleep(_LINGER_SECONDS)
    logs.say("the job has ended")
