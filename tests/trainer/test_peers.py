"""Short trouble in connecting is no lost peer."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from qnd.contracts.cluster import find_cluster
from qnd.distributed import rendezvous
from qnd.distributed.peers import PeerMonitor
from qnd.process import network
from qnd.process.network import Address
from training import free_ports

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


def test_the_leader_hears_a_name_that_comes_long_after_its_call():
    master, worker = (("127.0.0.1", port) for port in free_ports(2))
    hosts = {"master_host": "{}:{}".format(*master), "worker_hosts": "{}:{}".format(*worker)}
    pool = ThreadPoolExecutor()
    met = pool.submit(rendezvous.barrier, find_cluster(**hosts, task_type="master"), 7)
    assert network.wait_for("it", lambda: network.is_listening(Address(*master)), timeout=30)

    with socket.create_connection(master, timeout=30) as call:
        time.sleep(BLIP)  # The fault itself.
        call.sendall(b"worker-0")

        assert call.recv(64) == b"qnd" + (7).to_bytes(8)
        number, (link,) = met.result()
        with link:
            assert (number, link.getpeername()) == (7, call.getsockname())
