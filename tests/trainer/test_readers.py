"""Who reads for an absent task, and that a change of the group makes nobody read anything twice."""

import itertools

import pytest
import tensorflow as tf

from qnd.contracts.config import RunConfig
from qnd.engines.keras.readers import Readers, covered_by
from qnd.inputs.source_fn import SourceFn
from qnd.inputs.training_input import TrainingInput

TASKS = "abcdef"


def test_all_tasks_are_covered_in_order_and_an_arrival_gives_no_other_task_more():
    def covered(present):
        return {task: covered_by(task, present, TASKS) for task in present}

    groups = (each for size in range(1, 7) for each in itertools.combinations(TASKS, size))
    for present in groups:
        before = covered(present)
        assert [number for own in before.values() for number in own] == list(range(6))
        assert all(TASKS.index(task) in own for task, own in before.items())
        for newcomer in set(TASKS) - set(present):
            after = covered([*present, newcomer])
            assert all(set(after[task]) <= set(before[task]) for task in present)
            assert after[newcomer] == covered_by(newcomer, present, TASKS)


@pytest.fixture
def opened():
    return []


@pytest.fixture
def feed(opened):
    def rows():
        opened.append(True)
        return tf.data.Dataset.range(40)

    source = SourceFn(function=rows, batch_size=2)
    return TrainingInput(source, RunConfig(tf_random_seed=1), {}, None)


def next_rows(readers):
    return [each and each.batch.numpy().tolist() for each in readers.peek()]


def test_a_stream_stays_open_while_its_task_covers_for_another(feed, opened):
    start = feed.position(2)
    readers = Readers(feed, start, [0])
    assert readers.peek() == []

    readers.go_to(start.at([4, 4]), [0, 1])
    assert (next_rows(readers), len(opened)) == ([[8, 10], [9, 11]], 1)
    readers.go_to(start.at([4, 4]), [0, 1])
    assert next_rows(readers) == [[8, 10], [9, 11]]
    readers.note_step()
    readers.go_to(start.at([6, 6]), [0])
    assert next_rows(readers) == [[12, 14]]
    readers.go_to(start.at([20, 20]), [0])
    assert (list(readers.iterator), len(opened)) == ([], 1)


def test_a_stream_is_opened_anew_for_an_earlier_place_or_other_shares(feed):
    start = feed.position(2)
    readers = Readers(feed, start, [0])
    readers.go_to(start.at([6, 6]), [0])

    readers.go_to(start.at([2, 2]), [0])
    assert next_rows(readers) == [[4, 6]]
    readers.go_to(start.at([2, 2]).among(3), [0])
    assert next_rows(readers) == [[4, 7]]
