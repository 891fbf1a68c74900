"""How all-reduce tasks find each other, on the ports that TensorFlow will take afterwards."""

import functools
import selectors
import socket
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from qnd.contracts.cluster import Cluster, Task
from qnd.distributed import heartbeat
from qnd.distributed.ring import Ring
from qnd.process import network
from qnd.process.errors import PeerLostError

_POLL_SECONDS = 0.2
_AT_START = " as the job started"
_WORD_BYTES = 8
# Whoever comes late reaches TensorFlow's server, whose greeting must not pass for the leader's.
_GREETING = b"qnd"
# All have registered by then, but a cache may still say that a name has no address.
_RING_SECONDS = 60
_NAME_BYTES = 64


def barrier(cluster: Cluster, number: int = 0) -> tuple[int, list[socket.socket]]:
    """Wait until all tasks are there. Returns the leader's number, and this task's connections.

    Those are the leader's to each follower, or a follower's to the leader.
    """
    if not cluster.is_leader:
        call, word = _register(cluster)
        return int.from_bytes(word), [call]
    with listen(cluster) as listener:
        calls = _accept(cluster.task, listener, list(map(str, cluster.trainers[1:])))
    return number, _greeted(calls, number)


def form_ring(cluster: Cluster) -> Ring:
    """Wait until all tasks are there, start the leader's heartbeat, and join them in a ring."""
    tasks = cluster.trainers
    rank = tasks.index(cluster.task)
    with listen(cluster) as listener:
        if cluster.is_leader:
            heartbeat.send(_greeted(_accept(cluster.task, listener, list(map(str, tasks[1:]))), 0))
        else:
            heartbeat.receive(_register(cluster)[0], tasks[0])
        after = _connect(cluster, tasks[(rank + 1) % len(tasks)], _RING_SECONDS)
        with suppress(OSError):
            # Of one length, since the first sum may follow at once.
            after.sendall(f"ring {cluster.task}".encode().ljust(_NAME_BYTES))
        (before,) = _accept(cluster.task, listener, [f"ring {tasks[rank - 1]}"], _RING_SECONDS)
    ring = Ring(rank, len(tasks), before, after)
    try:
        ring.sum(np.zeros(1), 0)  # All ports are free now.
    except OSError:
        raise PeerLostError(cluster.task, how=_AT_START) from None
    return ring


def listen(cluster: Cluster) -> socket.socket:
    address = cluster.addresses[cluster.task]
    host = address.host if network.is_loopback(address.host) else ""
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, address.port), family=family, dualstack_ipv6=is_dual)
    except OSError:
        raise cluster.port_in_use() from None


def _accept(
    task: Task, listener: socket.socket, names: Sequence[str], timeout: float = float("inf")
) -> list[socket.socket]:
    present: dict[str, socket.socket] = {}
    with selectors.DefaultSelector() as unnamed:
        unnamed.register(listener, selectors.EVENT_READ, listener)

        def has_come(name: str) -> bool:
            # A name may come any time after its call, and a stranger gives none.
            while name not in present and (ready := unnamed.select(_POLL_SECONDS)):
                sock = ready[0][0].data
                with suppress(OSError):
                    if sock is listener:
                        caller = listener.accept()[0]
                        unnamed.register(caller, selectors.EVENT_READ, caller)
                    else:
                        unnamed.unregister(sock)
                        present[sock.recv(_NAME_BYTES).decode(errors="replace").rstrip()] = sock
            return name in present

        listener.settimeout(_POLL_SECONDS)
        for name in names:
            if not network.wait_for(name, functools.partial(has_come, name), timeout=timeout):
                raise PeerLostError(task, name, _AT_START)
    return [present[name] for name in names]


def _greeted(calls: list[socket.socket], number: int) -> list[socket.socket]:
    for call in calls:
        with suppress(OSError):
            call.sendall(_GREETING + number.to_bytes(_WORD_BYTES))
    return calls


def _connect(cluster: Cluster, task: Task, timeout: float = float("inf")) -> socket.socket:
    address = cluster.addresses[task]
    calls: list[socket.socket] = []

    def has_called() -> bool:
        with suppress(OSError):
            calls.append(socket.create_connection((address.host, address.port), timeout=2))
        return bool(calls)

    if not network.wait_for(
        f"{task} at {address}", has_called, timeout=timeout, poll=_POLL_SECONDS
    ):
        raise PeerLostError(cluster.task, task, _AT_START)
    return calls[0]


def _register(cluster: Cluster) -> tuple[socket.socket, bytes]:
    leader = cluster.trainers[0]
    call = _connect(cluster, leader)
    network.keep_alive(call)
    with suppress(OSError):
        call.sendall(str(cluster.task).encode())
        call.settimeout(None)
        is_greeted = call.recv(len(_GREETING), socket.MSG_WAITALL) == _GREETING
        if is_greeted and len(word := call.recv(_WORD_BYTES, socket.MSG_WAITALL)) == _WORD_BYTES:
            return call, word
    call.close()
    raise PeerLostError(cluster.task, leader, ", or came after the others had started")
