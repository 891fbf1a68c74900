"""Sums over real connections, with a thread for each task."""

import itertools
import multiprocessing
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from groups import PATIENCE, Trainers, started
from qnd.distributed import all_reduce, forming
from qnd.distributed import ring as ring_module
from qnd.distributed.group import Group
from qnd.distributed.membership import view_of
from qnd.distributed.port import Connection, call
from qnd.distributed.ring import Ring
from qnd.distributed.spinning import Spinner
from qnd.fit import checksums
from qnd.process import thread_state
from qnd.process.errors import PeerLostError


@pytest.fixture
def make_rings():
    made = []

    def make(size):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            where = listener.getsockname()
            pairs = [(socket.create_connection(where), listener.accept()[0]) for _ in range(size)]
        pairs = [[*map(Connection, pair)] for pair in pairs]
        made.extend(Ring(at, size, pairs[at - 1][1], pairs[at][0]) for at in range(size))
        return made[-size:]

    yield make
    for ring in made:
        ring.abort()
        ring.close()


def at_once(function, items):
    pool = ThreadPoolExecutor(len(items))
    return [pool.submit(function, item) for item in items]


@pytest.mark.parametrize("size", [2, 3, 7])
def test_all_tasks_get_the_same_bits_of_the_sum(make_rings, size):
    rings, rng = make_rings(size), np.random.default_rng(size)
    # Fewer numbers than tasks, and more than the kernel has room for.
    for label, shape in enumerate([(), (0,), (1,), (size - 1,), (5, 3), (1001,), (9_000_001,)]):
        for dtype in (np.float32, np.float16, np.float64, np.int64)[: 1 if label == 6 else 4]:
            parts = (rng.random([size, *shape], np.float32) * 100).astype(dtype)
            before = parts.copy()

            sums = at_once(lambda r, parts=parts, label=label: r.sum(parts[r.rank], label), rings)

            first, *others = (each.result(PATIENCE) for each in sums)
            assert (first.shape, first.dtype) == (shape, dtype)
            assert all(each.tobytes() == first.tobytes() for each in others)
            slack = size * np.finfo(dtype).eps if first.dtype.kind == "f" else 0
            assert np.allclose(first, parts.sum(0, np.float64), slack, 0)
            assert np.array_equal(parts, before)


@pytest.mark.filterwarnings("error")
def test_an_overflow_is_passed_on_in_silence(make_rings):
    parts = np.float16([[60000, np.inf], [60000, -np.inf]])

    for each in at_once(lambda ring: ring.sum(parts[ring.rank], 0), make_rings(2)):
        np.testing.assert_array_equal(each.result(PATIENCE), [np.inf, np.nan])


@pytest.mark.parametrize(("label", "length"), [(1, 8), (0, 9), (0, 0)])
def test_no_task_gets_a_sum_of_different_tensors(make_rings, label, length):
    def add(ring):
        return ring.sum(np.ones(length), label) if ring.rank == 2 else ring.sum(np.ones(8), 0)

    errors = [each.exception(PATIENCE) for each in at_once(add, make_rings(4))]

    assert all(errors)
    assert any("adding up different tensors" in str(error) for error in errors)


@pytest.mark.parametrize("length", [1, 9_000_000])
@pytest.mark.parametrize("fault", [Ring.abort, Ring.close])
def test_all_tasks_hear_of_a_lost_one(make_rings, fault, length):
    lost, *others = make_rings(4)
    sums = at_once(lambda ring: ring.sum(np.ones(length, np.float32), 0), others)

    fault(lost)

    assert all(isinstance(each.exception(PATIENCE), OSError) for each in sums)


def test_a_task_that_waits_to_send_hears_of_an_abort(make_rings):
    lost, other = make_rings(2)
    total = started(other.sum, own := np.ones(18_000_000, np.float32), 0)
    lost._send(ring_module._HEADER.pack(0, own.nbytes), own[: len(own) // 2], 0)

    lost.abort()

    assert isinstance(total.exception(PATIENCE), OSError)


def test_a_forked_child_keeps_no_connection_alive(make_rings):
    lost, other = make_rings(2)
    child = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
    child.start()
    try:
        lost._after.close()
        other._before.settimeout(PATIENCE)
        assert other._before.recv(1) == b""
    finally:
        child.kill()
        child.join()


def test_a_task_that_calls_and_dies_holds_up_nobody_for_ever():
    with Trainers(2) as trainers:
        cluster, listener = trainers.clusters[0], trainers.listeners[0]
        trainers.listeners[1].close()
        (linked,) = at_once(lambda each: Group(each, listener=listener), [cluster])

        call(cluster.addresses[cluster.task], forming.purpose(view_of(cluster), "ring")).close()

        with pytest.raises(PeerLostError, match="as the job started"):
            linked.result(PATIENCE)


def test_a_gradient_through_a_sum_is_refused_and_not_dropped():
    with Trainers(2) as trainers:
        tasks, _ = trainers.form(0, 1)
    member = all_reduce.Communicator(all_reduce.new_group(), 0, 2, "/device:CPU:0", tasks=tasks)

    def step(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            (total,) = member.sum([own])
        return tape.gradient(total, own)

    with pytest.raises(LookupError):
        tf.function(step, autograph=False).get_concrete_function(tf.ones([2]))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int64])
@pytest.mark.parametrize("factor", [-1, 2])
def test_a_change_of_every_weight_alike_changes_their_digest(dtype, factor):
    ones = tf.ones([64, 1024], dtype)

    assert checksums.of_tensors([ones]) == checksums.of_tensors([ones * 1])
    assert checksums.of_tensors([ones]) != checksums.of_tensors([ones * factor])


def test_each_variables_checksum_depends_on_its_values_alone():
    values = [np.full([2, n], n, "int32" if n % 5 else "float32") for n in range(40)]
    variables = [keras.Variable(each, dtype=each.dtype, trainable=False) for each in values]
    alone = [checksums.of_each([each]) for each in variables]

    assert (alone[0], len({x for (x,) in alone[1:]})) == ([], 39)
    assert sorted(checksums.of_each(variables)) == sorted(x for (x,) in alone[1:])
    variables[39].assign(np.where(np.arange(39) == 38, 0, values[39]))
    assert checksums.of_each(variables[39:]) != alone[39]


@pytest.mark.parametrize(
    ("seconds_per_yield", "answer_after", "looks"),
    [
        (0.0001, 3, [4, 1]),
        (0.0003, 99, [7, 7]),
        # Another thread has had the core, so the next wait sleeps at once.
        (0.001, 99, [1, 0]),
    ],
)
def test_a_wait_spins_only_briefly_and_on_a_free_core(seconds_per_yield, answer_after, looks):
    looked, clock = [], itertools.count(0, seconds_per_yield)
    spinner = Spinner(lambda: looked.append(1) or len(looked) > answer_after, clock.__next__)

    spinner.spin()
    first = len(looked)
    spinner.spin()

    assert [first, len(looked) - first] == looks


def test_a_thread_of_tensorflows_keeps_its_python_state_between_sums():
    own, calls = threading.local(), []

    def note():
        thread_state.keep()
        calls.append((threading.get_ident(), hasattr(own, "has_called")))
        own.has_called = True
        return np.int64(0)

    call = tf.function(lambda: tf.numpy_function(note, [], tf.int64), autograph=False)
    for _ in range(os.cpu_count() + 2):
        call()

    assert sum(not is_known for _, is_known in calls) == len({thread for thread, _ in calls})
