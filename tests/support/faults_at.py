"""For a program under a supervisor: faults at exact points, each of which strikes once in a job.

FAULTS is a list such as `worker-0:before_sum:7:SIGKILL`. The number counts that event in a process,
from the last fault that has struck in the job. STRUCK is a folder for their marks.
"""

import os
import signal
import subprocess
import time
from collections import Counter

FAULTS = [each.split(":") for each in os.environ.get("FAULTS", "").split()]
_counts, _groups = Counter(), []
# For a program that runs no Python of its own in a step.
before_each_sum = []


def event(name):
    """Faults strike in their order, and only once all tasks are back from the one before."""
    if not (FAULTS and _groups):
        return
    group, number = _groups[0], len(os.listdir(os.environ["STRUCK"]))
    is_whole = group.size == len(group.announced.tasks)
    if number == len(FAULTS) or not (is_whole or name.startswith("joining")):
        return
    task, at, count, how = FAULTS[number]
    _counts[number, name] += 1
    if (task, at, int(count)) == (group.task, name, _counts[number, name]):
        # A follower's own writes outside its folder are diverted.
        subprocess.run(["mkdir", f"{os.environ['STRUCK']}/{number}"], check=True)
        os.kill(os.getpid(), getattr(signal, how))


def pace():
    """For each step. Training must outlast a newcomer's start, however busy the machine is."""
    if _groups and _groups[0].has_joined and _groups[0].size < len(_groups[0].announced.tasks):
        time.sleep(0.25)


def install():
    from qnd.distributed.group import Group
    from qnd.process import logs

    real_sum, real_join = Group.sum, Group.join

    def add_up(group, own, label, ticket=None):
        _groups[:] = [group]
        if label:
            for each in before_each_sum:
                each()
            event("before_sum")
        total = real_sum(group, own, label, ticket)
        if label:
            event("after_sum")
        return total

    def join(group, ticket):
        _groups[:] = [group]
        event("joining")
        real_join(group, ticket)

    Group.sum, Group.join = add_up, join
    logs.say("the script starts")


if "STRUCK" in os.environ:
    install()
