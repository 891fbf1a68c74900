"""A group's sums through losses and arrivals, over real connections."""

import threading

import numpy as np
import pytest

from groups import PATIENCE, Trainers, clusters_at, results, started
from qnd.contracts.membership import Standing
from qnd.distributed import forming
from qnd.distributed.group import Group, RegroupedError
from qnd.process import network
from qnd.process.errors import PeerLostError, StalledError

REGROUPED = "regrouped"


@pytest.fixture
def trainers():
    with Trainers(3) as made:
        yield made


def adding(groups, count=1, ticket=None):
    """Each adds 1, 10 or 100, so that a total names its tasks."""

    def add(group):
        own = np.int64(10 ** group.announced.tasks.index(group.task))
        try:
            return int(group.sum(own, 0, ticket))
        except RegroupedError:
            return REGROUPED

    return [started(lambda each: [add(each) for _ in range(count)], each) for each in groups]


def until(condition):
    assert network.wait_for("it", condition, timeout=PATIENCE, poll=0.005)


def test_survivors_drop_a_sum_that_none_has_and_take_it_again(trainers):
    first, lost, last = groups = trainers.form(0, 1, 2)
    assert results(adding(groups)) == [[111]] * 3
    sums = adding([first, last], 2)

    trainers.kill(1)
    until(lambda: first.membership.state.broken == last.membership.state.broken == "view-1")
    trainers.announce(0, 2)

    assert results(sums) == [[REGROUPED, 101]] * 2
    assert [(each.rank, each.size) for each in (first, last)] == [(0, 2), (1, 2)]
    assert results(adding([lost], 2)) == [[REGROUPED, 10]]
    assert lost.is_over


@pytest.mark.parametrize(
    ("survivors", "outcomes"),
    [
        ((0, 1), [111, REGROUPED, 11]),
        ((0, 2), [111, REGROUPED, 101]),
        ((0, 1, 2), [111, REGROUPED, 111]),
        ((0,), [REGROUPED, 1, 1]),
    ],
)
def test_a_sum_that_completes_in_some_is_had_by_all_survivors_or_none(
    trainers, survivors, outcomes
):
    unlucky, *others = groups = trainers.form(0, 1, 2)
    ring, others_have_it = unlucky._ring, threading.Event()

    def lose_the_total(own, label):
        type(ring).sum(ring, own, label)
        others_have_it.wait(PATIENCE)
        raise ConnectionResetError

    ring.sum = lose_the_total
    (late,) = adding([unlucky], 3)
    assert results(adding(others)) == [[111]] * 2
    others_have_it.set()
    until(lambda: unlucky.membership.state.broken)

    for rank in {1, 2} - set(survivors):
        trainers.kill(rank)
    trainers.announce(*survivors)

    rest = adding([groups[rank] for rank in survivors[1:]], 2)
    assert results([late, *rest]) == [outcomes, *[outcomes[1:]] * len(rest)]


def test_a_view_that_only_one_has_formed_is_seen_by_all(trainers, monkeypatch):
    first, _, last = trainers.form(0, 1, 2)
    reconcile, has_failed = forming.reconcile, threading.Event()

    def fail_once_in_the_last(ring, *given):
        found = reconcile(ring, *given)
        if ring.rank and not has_failed.is_set():
            has_failed.set()
            raise ConnectionResetError
        return found

    monkeypatch.setattr(forming, "reconcile", fail_once_in_the_last)
    trainers.kill(1)
    trainers.announce(0, 2)
    until(lambda: last.membership.state.broken == first._history.view_id == "view-2")
    trainers.announce(0, 2)

    assert results(adding([first, last], 3)) == [[REGROUPED, REGROUPED, 101]] * 2


@pytest.mark.parametrize("has_moved_on", [False, True])
def test_a_newcomer_joins_only_with_the_state_that_the_members_have(trainers, has_moved_on):
    members, newcomer = trainers.form(0, 1), trainers.start(2)
    assert newcomer.membership.state.standing == Standing.PREPARING
    assert results(adding(members, ticket="step 7")) == [[11]] * 2
    assert results(adding(members, int(has_moved_on))) == [[11] * has_moved_on] * 2

    joined = started(newcomer.join, "step 7")
    until(lambda: newcomer.membership.state.standing == Standing.SURVIVING)
    trainers.announce(0, 1, 2)

    if has_moved_on:
        assert isinstance(joined.exception(PATIENCE), StalledError)
        trainers.announce(0, 1)
        assert results(adding(members, 2)) == [[REGROUPED, 11]] * 2
    else:
        joined.result(PATIENCE)
        sums = [*adding(members, 2), *adding([newcomer])]
        assert results(sums) == [[REGROUPED, 111], [REGROUPED, 111], [111]]


def test_a_neighbour_that_does_not_come_to_a_new_view_is_reported(trainers, monkeypatch):
    monkeypatch.setattr(forming, "PATIENCE_SECONDS", 0.1)
    first, *_ = trainers.form(0, 1, 2)
    trainers.memberships[2].on_notice = lambda: None

    trainers.announce(0, 2)

    until(lambda: first.membership.state.broken == "view-2")
    assert first.membership.state.suspect == "worker-1"


def test_without_supervisors_a_loss_ends_the_group(trainers):
    def start(cluster, listener):
        return Group(cluster, listener=listener)

    pairs = zip(clusters_at(trainers.addresses), trainers.listeners, strict=True)
    trainers.groups = dict(enumerate(results(started(start, *each) for each in pairs)))
    first, _, last = trainers.groups.values()
    sums = adding([first, last])

    trainers.kill(1)

    assert results(sums) == [[REGROUPED]] * 2
    assert all(each.is_over and isinstance(each.loss, PeerLostError) for each in (first, last))
