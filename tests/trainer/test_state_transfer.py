"""Newcomers get the state from a live group, over real connections. Each task is a thread."""

from groups import PATIENCE, Trainers, results, started
from qnd.distributed.state_transfer import Answer, Donor, JoinPoint, Receiver
from qnd.process import network

POINT = JoinPoint(
    ticket="here", pauses_for=lambda _: True, answer=lambda *_: Answer({}), needs_all=False
)


def test_the_group_waits_for_a_newcomer_whose_donor_has_given_way_to_a_new_leader():
    with Trainers(3) as trainers:
        (survivor,) = trainers.form(1)
        standing = [started(Donor(survivor).stand_by, POINT)]
        leader, follower = trainers.start(0), trainers.start(2)
        answers = results(started(Receiver(each).ask) for each in (leader, follower))

        def join(group, received):
            Receiver(group).join(received)
            Donor(group).stand_by(POINT)

        standing.append(started(join, leader, answers[0]))
        trainers.announce(0, 1)
        assert network.wait_for("a view", lambda: survivor.size == 2, timeout=PATIENCE, poll=0.01)
        sums = survivor._history.sums

        def has_gone_on_or_waits():
            return standing[0].done() or survivor._history.sums > sums + 20

        assert network.wait_for("sums", has_gone_on_or_waits, timeout=PATIENCE, poll=0.01)
        assert not standing[0].done()

        standing.append(started(join, follower, answers[1]))
        trainers.announce(0, 1, 2)
        results(standing)
        assert [each.size for each in (leader, survivor, follower)] == [3] * 3
