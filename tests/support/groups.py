"""Real groups on loopback with a thread for each task, and a test in the supervisors' place."""

import dataclasses
import itertools
import socket
import threading
from concurrent.futures import Future

from qnd.contracts.cluster import find_cluster
from qnd.contracts.membership import MemberState, Notice, View
from qnd.distributed.group import Group

# Only a failing test waits this long.
PATIENCE = 60


def started(function, *given):
    """On a thread that cannot hold up the end of the tests."""
    future = Future()

    def run():
        try:
            future.set_result(function(*given))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def results(futures):
    return [each.result(PATIENCE) for each in [*futures]]


def clusters_at(addresses):
    """As each task sees it. The first is the master."""
    hosts = {"master_host": addresses[0], "worker_hosts": ",".join(addresses[1:])}
    tasks = [("master", 0), *(("worker", number) for number in range(len(addresses) - 1))]
    return [find_cluster(**hosts, task_type=role, task_index=at) for role, at in tasks]


class FakeMembership:
    is_supervised = True

    def __init__(self, task, view):
        self.notice, self.state = Notice(task=task, view=view), MemberState()
        self.on_notice = lambda: None

    def listen(self, on_notice):
        self.on_notice = on_notice

    def tell(self, **changes):
        self.state = dataclasses.replace(self.state, **changes)


class Trainers:
    """All are named by their first ranks."""

    def __init__(self, size):
        self.listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
        self.addresses = ["{}:{}".format(*each.getsockname()) for each in self.listeners]
        self.clusters = clusters_at(self.addresses)
        self.tasks = [str(each.task) for each in self.clusters]
        self.groups, self.memberships, self._numbers = {}, {}, itertools.count(1)

    def announce(self, *ranks):
        number = next(self._numbers)
        members = {self.tasks[rank]: self.addresses[rank] for rank in ranks}
        view = View(number=number, id=f"view-{number}", addresses=members, tasks=self.tasks)
        for rank, task in enumerate(self.tasks):
            membership = self.memberships.setdefault(rank, FakeMembership(task, view))
            membership.notice = dataclasses.replace(membership.notice, view=view)
            membership.on_notice()

    def start(self, rank):
        self.groups[rank] = Group(
            self.clusters[rank], membership=self.memberships[rank], listener=self.listeners[rank]
        )
        return self.groups[rank]

    def form(self, *ranks):
        self.announce(*ranks)
        return results(started(self.start, rank) for rank in ranks)

    def kill(self, rank):
        self.groups[rank].end()
        self.groups[rank].port.close()

    def close(self):
        for rank in self.groups:
            self.kill(rank)
        for each in self.listeners:
            each.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
