"""Tasks share a call only if all have come to it, and none waits for ever. Each is a thread."""

import random
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from groups import PATIENCE, Trainers, results, started
from qnd.distributed.group import RegroupedError
from qnd.distributed.meeting import CHILDREN, Arbiter, Call, Meeting, Verdict

TOGETHER, ALONE, DIFFERENT, PAUSE = Verdict
# An arbiter with FOR_EVER must decide with no timeout.
FOR_EVER = 3600
A, B, OTHER_A = Call(1, 1, 0), Call(2, 1, 0), Call(1, 2, 0)


class Tree:
    """An arbiter for each task, used as one is."""

    def __init__(self, size, patience, children):
        self.arbiters = []
        for rank in range(size):
            parent = None
            if rank:
                above, at = self.arbiters[(rank - 1) // children], (rank - 1) % children + 1
                parent = SimpleNamespace(
                    arrive=partial(above.arrive, at), reach_barrier=partial(above.reach_barrier, at)
                )
            below = range(size)[children * rank + 1 :][:children]
            self.arbiters.append(Arbiter(1 + len(below), patience, parent=parent))

    def arrive(self, rank, call):
        return self.arbiters[rank].arrive(0, call)

    def reach_barrier(self, rank, number):
        self.arbiters[rank].reach_barrier(0, number)


def verdicts(arbiter, scripts):
    """For each task's calls, in order."""

    def run(rank, calls):
        return [arbiter.arrive(rank, call) for call in calls]

    return [x.result(PATIENCE) for x in [started(run, *each) for each in enumerate(scripts)]]


@pytest.mark.parametrize("children", [1, 2])
@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ([[A]], [[TOGETHER]]),
        ([[A, A, B]] * 3, [[TOGETHER] * 3] * 3),
        ([[A, B], [A, B], [OTHER_A, B]], [[DIFFERENT, TOGETHER]] * 3),
        ([[B, B, A], [A], [A]], [[ALONE, ALONE, TOGETHER], [TOGETHER], [TOGETHER]]),
        ([[B, A], [B, A], [A]], [[ALONE, TOGETHER], [ALONE, TOGETHER], [TOGETHER]]),
        # A call that only the leader has made is forgotten once all have met.
        ([[B, A, B], [A, B]], [[ALONE, TOGETHER, TOGETHER], [TOGETHER, TOGETHER]]),
    ],
)
def test_when_all_have_come_nobody_waits_out_its_patience(scripts, expected, children):
    assert verdicts(Tree(len(scripts), FOR_EVER, children), scripts) == expected


def test_a_task_that_comes_late_catches_up_without_waiting():
    arbiter = Arbiter(2, 0.01)
    assert verdicts(arbiter, [[A, A, B], []]) == [[ALONE] * 3, []]
    arbiter._patience = FOR_EVER

    assert verdicts(arbiter, [[], [A, A, B]]) == [[], [ALONE] * 3]
    assert verdicts(arbiter, [[A], [A]]) == [[TOGETHER]] * 2


@pytest.mark.parametrize("children", [1, 2])
@pytest.mark.parametrize("is_first", [True, False])
def test_nobody_waits_for_a_task_at_a_barrier(is_first, children):
    arbiter = Tree(3, FOR_EVER, children)
    if is_first:
        arbiter.reach_barrier(2, 1)
    waiting = [started(arbiter.arrive, rank, A) for rank in (0, 1)]
    arbiter.reach_barrier(2, 1)

    assert [each.result(PATIENCE) for each in waiting] == [ALONE, ALONE]
    for rank in (0, 1):
        arbiter.reach_barrier(rank, 1)
    assert verdicts(arbiter, [[A._replace(barriers=1)]] * 3) == [[TOGETHER]] * 3


def test_a_call_that_one_task_makes_again_and_again_soon_costs_no_wait():
    calls = [A._replace(content=number) for number in range(2 * PATIENCE * 10)]

    assert verdicts(Arbiter(2, 0.1), [calls, []]) == [[ALONE] * len(calls), []]


@pytest.mark.parametrize("seed", range(40))
def test_all_hear_together_or_none_does_and_they_meet_again(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 7)
    arbiter = Tree(size, rng.choice([1e-4, 1e-3, 0.02]), rng.randint(1, 3))
    # Each is a barrier, or a site with the content in each task that makes the call.
    program = []
    for _ in range(40):
        makers = range(size) if rng.random() < 0.6 else rng.sample(range(size), rng.randrange(size))
        contents = {rank: rng.randrange(2) if rng.random() < 0.1 else 0 for rank in makers}
        program.append(None if rng.random() < 0.05 else (rng.randrange(3), contents))
    pauses = [[rng.random() < 0.1 for _ in program] for _ in range(size)]
    # It stands for a sum, which returns only once all tasks have joined it, and in one order.
    in_a_sum, joined = threading.Barrier(size, timeout=PATIENCE), [None] * size

    def add_up(rank, what):
        joined[rank] = what
        in_a_sum.wait()
        assert joined == [what] * size
        in_a_sum.wait()

    def run(rank):
        barriers = 0
        for line, pauses_here in zip(program, pauses[rank], strict=True):
            threading.Event().wait(0.002 * pauses_here)  # Tasks differ in speed.
            if line is None:
                arbiter.reach_barrier(rank, barriers := barriers + 1)
                add_up(rank, barriers)
            elif rank in line[1]:
                call = Call(line[0], line[1][rank], barriers)
                if arbiter.arrive(rank, call) == TOGETHER:
                    add_up(rank, call)
        return barriers

    (barriers,) = {x.result(PATIENCE) for x in [started(run, rank) for rank in range(size)]}

    for each in arbiter.arbiters:
        each._patience = PATIENCE * 4**10
    loop = [Call(0, 2 + number, barriers) for number in range(3)]
    assert verdicts(arbiter, [loop] * size) == [[TOGETHER] * 3] * size


@pytest.fixture
def trainers():
    with Trainers(3) as made:
        yield made


def arrive(meetings, contents, *, pausing=None):
    def one(rank, content):
        return meetings[rank].arrive(2**55, content, pauses=rank == pausing)

    return results(started(one, *each) for each in enumerate(contents))


def test_followers_meet_the_leader_over_their_links(trainers):
    tasks = [Meeting(group) for group in trainers.form(0, 1, 2)]

    assert arrive(tasks, [1, 1, 1]) == [TOGETHER] * 3
    assert arrive(tasks, [1, 1, 1], pausing=0) == [PAUSE] * 3
    assert arrive(tasks, [1, 1, 1], pausing=1) == [TOGETHER] * 3
    assert arrive(tasks, [1, 1, 2]) == [DIFFERENT] * 3
    tasks[2].reach_barrier()
    assert arrive(tasks, [3, 3]) == [ALONE] * 2


@pytest.mark.parametrize("lost", [0, 1, 2, CHILDREN + 1])
def test_many_tasks_meet_over_a_few_links_each_and_hear_of_a_loss(lost):
    size = 2 * CHILDREN + 2
    with Trainers(size) as trainers:
        tasks = [Meeting(group) for group in trainers.form(*range(size))]

        assert arrive(tasks, [1] * size, pausing=0) == [PAUSE] * size
        assert arrive(tasks, [1] * (size - 1) + [2]) == [DIFFERENT] * size
        assert arrive(tasks, [3] * size) == [TOGETHER] * size
        assert [len(each._links) for each in tasks[:3]] == [CHILDREN, CHILDREN + 1, 2]

        del tasks[lost]
        waiting = [started(each.arrive, 1, 1) for each in tasks]
        trainers.kill(lost)
        trainers.announce(*sorted({*range(size)} - {lost}))

        assert all(isinstance(each.exception(PATIENCE), RegroupedError) for each in waiting)
        assert arrive(tasks, [2] * (size - 1)) == [TOGETHER] * (size - 1)


@pytest.mark.parametrize("lost", range(3))
def test_those_that_wait_for_a_lost_task_hear_of_it_and_meet_again(trainers, lost):
    tasks = [Meeting(group) for group in trainers.form(0, 1, 2)]
    assert arrive(tasks, [1, 1, 1]) == [TOGETHER] * 3
    del tasks[lost]
    waiting = [started(each.arrive, 1, 1) for each in tasks]

    trainers.kill(lost)
    trainers.announce(*sorted({0, 1, 2} - {lost}))

    assert all(isinstance(each.exception(PATIENCE), RegroupedError) for each in waiting)
    assert arrive(tasks, [2, 2]) == [TOGETHER] * 2


def test_a_follower_that_outlives_all_others_goes_on_alone(trainers):
    _, follower = (Meeting(group) for group in trainers.form(0, 1))
    waiting = started(follower.arrive, 1, 1)

    trainers.kill(0)
    trainers.announce(1)

    assert isinstance(waiting.exception(PATIENCE), RegroupedError)
    follower.reach_barrier()
    assert arrive([follower], [2]) == [TOGETHER]
