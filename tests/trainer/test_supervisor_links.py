"""The links between supervisors, over loopback."""

import asyncio
import contextlib
import threading

from qnd.process.network import Address, wait_for
from qnd.supervisor import membership
from qnd.supervisor.reports import Order, Report
from training import free_ports


def test_a_leader_that_was_frozen_still_has_the_followers_that_hung_up(monkeypatch):
    for name, seconds in {"SILENCE": 4, "_RETRY": 0.2, "_CALL_AGAIN": 1.9}.items():
        monkeypatch.setattr(membership, f"{name}_SECONDS", seconds)
    address, is_over = Address("127.0.0.1", free_ports(1)[0]), threading.Event()
    leader, follower = membership.LeaderLink(), membership.FollowerLink(address, 0)

    async def follow():
        calling = asyncio.create_task(follower.keep_in_touch())
        while not is_over.is_set():
            follower.send(Report(task="worker-0", supervisor="a"))
            await asyncio.sleep(0.01)
        calling.cancel()

    async def lead():
        await leader.listen(address)
        while not follower.order:
            leader.send(Order())
            await leader.rest(0.01)
        # This blocks the leader's loop.
        assert wait_for("it to hang up", lambda: follower.order is None, timeout=60)
        await leader.rest(0.02)
        return list(leader.reports)

    thread = threading.Thread(target=asyncio.run, args=[follow()])
    thread.start()
    with contextlib.ExitStack() as stack:
        stack.callback(thread.join)
        stack.callback(is_over.set)
        assert asyncio.run(lead()) == ["worker-0"]
