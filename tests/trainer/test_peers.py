"""Short trouble in connecting is no lost peer."""

import socket
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

from groups import PATIENCE, Trainers
from qnd.distributed.peers import PeerMonitor
from qnd.distributed.port import Connection, Port
from qnd.process import authentication, network
from qnd.process.network import Address

BLIP = 1.5


@contextmanager
def refusing(port):
    yield


@contextmanager
def silent(port):
    """The kernel drops the calls to a port whose queue is full."""
    address = ("127.0.0.1", port)
    with socket.create_server(address, backlog=0), socket.create_connection(address):
        yield


@pytest.fixture
def dropped():
    """A peer that has closed the connection to it, as gRPC does with an idle one, and its port."""
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            peer = stack.enter_context(closing(PeerMonitor(Address("127.0.0.1", port))))
            assert not peer.is_gone()
            listener.accept()[0].close()
        yield peer, port


@pytest.mark.parametrize("trouble", [refusing, silent])
def test_a_peer_outlives_a_blip(dropped, trouble):
    peer, port = dropped

    with trouble(port):
        assert not network.wait_for("the blip's end", peer.is_gone, timeout=BLIP)

    with socket.create_server(("127.0.0.1", port)) as listener:
        assert not peer.is_gone()
        listener.settimeout(0)
        listener.accept()[0].close()


@pytest.mark.parametrize("trouble", [refusing, silent])
def test_a_peer_that_stays_away_is_soon_gone(dropped, trouble):
    peer, port = dropped
    with trouble(port):
        assert network.wait_for("the loss", peer.is_gone, timeout=6)


def test_a_task_that_must_stop_waits_out_no_blip(dropped):
    assert dropped[0].is_gone(in_a_hurry=True)


def test_a_port_hears_a_caller_that_speaks_long_after_its_call():
    with Trainers(2) as trainers, ExitStack() as stack:
        listener = trainers.listeners[0]
        port = stack.enter_context(closing(Port(trainers.clusters[0], listener)))
        call = stack.enter_context(socket.create_connection(listener.getsockname(), PATIENCE))

        time.sleep(BLIP)  # The fault itself.
        authentication.prove(call, is_caller=True)
        Connection(call).send(b"ring")

        with port.take("ring", PATIENCE) as link:
            assert link.socket.getpeername() == call.getsockname()
