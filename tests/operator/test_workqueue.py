import asyncio

from qnd_operator.workqueue import WorkQueue


def test_a_key_is_held_once_and_by_one_worker():
    async def scenario():
        queue = WorkQueue()
        for key in "aab":
            queue.add(key)
        taken = [await queue.take()]
        queue.add("a")
        queue.add("c")
        taken += [await queue.take(), await queue.take()]
        queue.done("a")
        return [*taken, await queue.take()], len(queue)

    assert asyncio.run(scenario()) == (["a", "b", "c", "a"], 0)


def test_a_key_comes_back_after_a_failure_or_a_delay():
    async def scenario():
        queue = WorkQueue()
        queue.add("a")
        queue.failed(await queue.take())
        queue.done(await queue.take(), again_in=0.01)
        return await queue.take()

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == "a"
