"""Two replicas, one Lease, and a clock that the test moves."""

import asyncio
import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnd_api.kube.protocol import ApiError
from qnd_operator.client import UNSENT_SECONDS
from qnd_operator.election import LEASE_SECONDS, WRITE_SECONDS, Election


class World:
    """An API server that keeps one object, and refuses a write from a stale copy."""

    def __init__(self):
        self.now, self.lease, self.version = 0.0, None, 0

    def store(self, body):
        self.version += 1
        self.lease = body | {"metadata": {"resourceVersion": self.version}}
        return self.lease


class Replica:
    """An election and its line to the API server."""

    def __init__(self, world, *, clock_offset=0):
        self.world, self.fault, self.delay = world, None, 0
        self.election = Election(
            self, namespace="system", name="operator", clock=lambda: world.now + clock_offset
        )

    def step(self):
        asyncio.run(self.election.step())
        return self.election.may_write

    async def get(self, _):
        return self._answer(lambda: self.world.lease)

    async def create(self, _, body):
        return self._answer(lambda: self._write(body, expected=None))

    async def replace(self, _, body):
        return self._answer(lambda: self._write(body, expected=body["metadata"]))

    def _write(self, body, *, expected):
        if (self.world.lease or {}).get("metadata") != expected:
            raise ApiError(409, "conflict", "Conflict")
        return self.world.store(body)

    def _answer(self, act):
        if self.fault == "unplugged":
            raise ApiError(0, "no answer")
        answer = copy.deepcopy(act())
        self.world.now += self.delay
        if self.fault == "answer lost":
            raise ApiError(0, "no answer")
        return answer


@pytest.fixture
def world():
    return World()


@pytest.fixture
def pair(world):
    active, standby = Replica(world), Replica(world, clock_offset=-5000)
    assert (active.step(), standby.step()) == (True, False)
    return active, standby


def seconds_until_it_writes(replica, *, beside=None):
    for second in range(1, 100):
        replica.world.now += 1
        if beside:
            beside.step()
        if replica.step():
            return second
    return None


def test_a_holder_that_renews_is_never_replaced(pair):
    active, standby = pair

    assert seconds_until_it_writes(standby, beside=active) is None
    assert active.election.may_write


def test_a_frozen_holder_wakes_up_unable_to_write_and_learns_that_it_has_lost(pair):
    active, standby = pair

    assert seconds_until_it_writes(standby) == LEASE_SECONDS
    assert not active.election.may_write
    assert not active.step()
    assert active.election.has_lost


def test_a_slow_answer_does_not_lengthen_the_right_to_write(pair):
    active, _ = pair
    active.delay = WRITE_SECONDS

    assert not active.step()


def test_after_an_outage_the_holder_goes_on_even_if_the_standby_is_back_first(world, pair):
    active, standby = pair
    active.fault = standby.fault = "unplugged"
    assert seconds_until_it_writes(standby, beside=active) is None
    assert not active.election.may_write

    active.fault = standby.fault = None

    assert (standby.step(), active.step()) == (False, True)


def test_a_renewal_whose_answer_was_lost_costs_nothing(world, pair):
    active, _ = pair
    active.fault = "answer lost"
    active.step()
    active.fault = None
    world.now += WRITE_SECONDS

    assert active.step()


def test_resigning_hands_over_at_once_and_only_the_holder_can(pair):
    active, standby = pair
    asyncio.run(standby.election.resign())
    assert not standby.step()

    asyncio.run(active.election.resign())

    assert not active.election.may_write
    assert standby.step()


def test_a_deleted_lease_is_waited_out(world, pair):
    _, standby = pair
    world.lease = None

    assert seconds_until_it_writes(standby) > LEASE_SECONDS


TURNS = st.tuples(
    st.integers(0, 2),
    st.sampled_from([0, 1, 2, WRITE_SECONDS - 1, LEASE_SECONDS - 1, LEASE_SECONDS]),
    st.sampled_from([None, None, None, "unplugged", "answer lost"]),
    st.sampled_from([0, 0, 3, 20]),
)


@given(st.lists(TURNS, min_size=10, max_size=40))
def test_whatever_the_faults_one_replicas_writes_are_over_before_anothers_begin(turns):
    world = World()
    replicas = [Replica(world, clock_offset=1000 * number) for number in range(3)]
    for number, pause, fault, delay in turns:
        replica = replicas[number]
        world.now += pause
        replica.fault, replica.delay = fault, delay
        if not replica.election.has_lost and replica.step():
            world.now -= UNSENT_SECONDS
            assert [each for each in replicas if each.election.may_write] == [replica]
            world.now += UNSENT_SECONDS
