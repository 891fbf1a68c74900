"""Whoever lacks the job's secret is dropped before anything else is read, and disturbs nobody."""

import asyncio
import dataclasses
import hmac
import json
import os
import socket
import threading
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from groups import PATIENCE, Trainers, clusters_at, results, started
from qnd.distributed import forming, work_queue
from qnd.distributed.port import Port, call
from qnd.process import authentication, network
from qnd.process.errors import UsageError
from qnd.process.network import Address
from qnd.supervisor.membership import FollowerLink, LeaderLink
from qnd.supervisor.reports import Order, Report
from qnd_api import variables
from training import free_ports

SECRET, ATTEMPT = "the job's secret", "uid-2"
BYTES = 32
FLOOD = 100


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(variables.SECRET, SECRET)
    monkeypatch.setenv(variables.ATTEMPT_ID, ATTEMPT)
    authentication._secret.cache_clear()
    yield
    authentication._secret.cache_clear()


def proving(secret, attempt):
    """By itself, since a process has only one secret."""

    def prove(sock, then):
        own, theirs = os.urandom(BYTES), network.receive(sock, BYTES)
        proof = hmac.digest(f"{secret}/{attempt}".encode(), b"c" + own + theirs, "sha256")
        sock.sendall(own + proof + then)

    return prove


def saying(words):
    def say(sock, then):
        network.receive(sock, BYTES)
        sock.sendall(words and words + then)

    return say


STRANGERS = {
    "garbage": saying(b"GET / HTTP/1.1\r\n" + b"\xff" * 100),
    "no secret": proving("", ATTEMPT),
    "another job": proving("another secret", ATTEMPT),
    "an earlier attempt": proving(SECRET, "uid-1"),
}
each_stranger = pytest.mark.parametrize("stranger", STRANGERS.values(), ids=STRANGERS)


def connect(address):
    return socket.create_connection(tuple(address.rsplit(":", 1)), PATIENCE)


def is_dropped(address, caller, then):
    """With no word beyond the challenge. `then` is what a member would say next."""
    with connect(address) as sock, suppress(ConnectionResetError):
        caller(sock, then)
        return sock.recv(1) == b""
    return True


def framed(*messages):
    return b"".join(len(each).to_bytes(8) + each for each in messages)


def flood(stack, address):
    """Callers that have been answered, and stay silent."""
    for _ in range(FLOOD):
        network.receive(stack.enter_context(connect(address)), BYTES)


def add(groups):
    return results(started(each.sum, np.int64(1), 0) for each in groups)


@each_stranger
def test_a_stranger_cannot_take_a_members_place_in_the_ring(stranger):
    with Trainers(2) as trainers:
        trainers.announce(0, 1)
        first = started(trainers.start, 0)
        purpose = forming.purpose(trainers.memberships[0].notice.view, "ring")

        assert is_dropped(trainers.addresses[0], stranger, framed(purpose.encode()))

        groups = results([first, started(trainers.start, 1)])
        assert is_dropped(trainers.addresses[1], stranger, framed(purpose.encode()))
        assert add(groups) == [2, 2]
        assert not any(each.membership.state.broken for each in groups)


@pytest.mark.parametrize("caller", [*STRANGERS, "a member"])
def test_a_port_hands_on_only_a_members_call(caller):
    with (
        Trainers(2) as trainers,
        closing(Port(trainers.clusters[0], trainers.listeners[0])) as port,
    ):
        served = threading.Event()
        port.serve("state", lambda _: served.set())
        calls = STRANGERS.get(caller, proving(SECRET, ATTEMPT))

        dropped = is_dropped(trainers.addresses[0], calls, framed(b"state"))

        assert dropped == (caller in STRANGERS)
        assert served.wait(0 if dropped else PATIENCE) == (not dropped)


def test_a_flood_of_silent_callers_holds_up_neither_a_ring_nor_its_sums(monkeypatch):
    monkeypatch.setattr(authentication, "PATIENCE_SECONDS", 10 * PATIENCE)
    with Trainers(2) as trainers, ExitStack() as stack:
        trainers.announce(0, 1)
        first = started(trainers.start, 0)

        flood(stack, trainers.addresses[0])

        assert add(results([first, started(trainers.start, 1)])) == [2, 2]


def test_a_silent_caller_is_dropped_by_a_port(monkeypatch):
    monkeypatch.setattr(authentication, "PATIENCE_SECONDS", 0.05)
    with Trainers(2) as trainers, closing(Port(trainers.clusters[0], trainers.listeners[0])):
        assert is_dropped(trainers.addresses[0], saying(b""), b"")


def test_a_caller_tells_nothing_to_a_stranger_at_a_peers_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        calling = started(call, Address(*listener.getsockname()), "state")
        with listener.accept()[0] as sock:
            sock.settimeout(PATIENCE)
            sock.sendall(bytes(BYTES))
            # The caller's own proof is none of the answerer's.
            sock.sendall(network.receive(sock, 2 * BYTES)[BYTES:])

            assert isinstance(calling.exception(PATIENCE), authentication.StrangerError)
            assert sock.recv(1) == b""


def test_strangers_get_no_item_of_the_work_queue():
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    leader, worker = clusters_at(addresses)
    kept, is_busy, has_helped = {}, threading.Event(), threading.Event()

    def do_slowly(item, file):
        is_busy.set()
        has_helped.wait(PATIENCE)
        file.write(b"%d" % item)

    def help_out(item, file):
        has_helped.set()
        file.write(b"%d" % item)

    def keep(item, file):
        kept[item] = file.read()

    leading = started(work_queue.lead, leader, "job", range(4), do_slowly, keep)
    assert is_busy.wait(PATIENCE)
    with ExitStack() as stack:
        flood(stack, addresses[0])
        for stranger in STRANGERS.values():
            assert is_dropped(addresses[0], stranger, framed(b"work", b"job", b"forged", b""))

        results([leading, started(work_queue.follow, worker, "job", help_out)])

    assert (kept, has_helped.is_set()) == ({item: b"%d" % item for item in range(4)}, True)


@pytest.mark.parametrize("caller", [*STRANGERS, "silent", "a flood", "a member"])
def test_only_a_member_can_take_a_followers_place_at_the_leaders_supervisor(caller, monkeypatch):
    address = Address("127.0.0.1", *free_ports(1))
    own, forged = (Report(task="worker-0", supervisor=each) for each in ("own", "forged"))
    line = json.dumps(dataclasses.asdict(forged) | {"generation": 9}).encode() + b"\n"
    leader, follower = LeaderLink(), FollowerLink(address, 0)

    async def exchange(order):
        while (follower.order, leader.reports) != (order, {"worker-0": own}):
            follower.send(own)
            leader.send(order)
            await asyncio.sleep(0.005)

    async def run(stack):
        await leader.listen(address)
        stack.callback(leader._server.close)
        touch = asyncio.create_task(follower.keep_in_touch())
        await exchange(Order(round="first"))
        connection = follower._connection
        if caller == "a member":
            sock = stack.enter_context(connect(str(address)))
            await asyncio.to_thread(proving(SECRET, ATTEMPT), sock, line)
            while leader.reports != {"worker-0": forged}:
                await asyncio.sleep(0.005)
        else:
            if caller == "silent":
                monkeypatch.setattr(authentication, "PATIENCE_SECONDS", 0.05)
            if caller == "a flood":
                await asyncio.to_thread(flood, stack, str(address))
            else:
                calls = STRANGERS.get(caller, saying(b""))
                assert await asyncio.to_thread(is_dropped, str(address), calls, line)
            await exchange(Order(round="second"))
            assert follower._connection is connection
        touch.cancel()

    with ExitStack() as stack:
        asyncio.run(asyncio.wait_for(run(stack), PATIENCE))


@pytest.mark.parametrize(
    ("given", "host", "is_refused"),
    [
        ("", "127.0.0.1", False),
        ("", "192.0.2.1", True),
        (" \n", "192.0.2.1", True),
        (SECRET, "192.0.2.1", False),
    ],
)
def test_the_secret_is_needed_off_loopback_and_leaves_the_environment(
    monkeypatch, given, host, is_refused
):
    monkeypatch.setenv(variables.SECRET, given)

    with pytest.raises(UsageError, match=variables.SECRET) if is_refused else ExitStack():
        authentication.require_secret(["127.0.0.1", host])

    assert variables.SECRET not in os.environ


def test_a_port_does_not_open_for_a_job_on_several_machines_without_a_secret(monkeypatch):
    monkeypatch.delenv(variables.SECRET)
    leader, _ = clusters_at([f"127.0.0.1:{free_ports(1)[0]}", "192.0.2.1:2222"])

    with pytest.raises(UsageError, match=variables.SECRET):
        Port(leader)
