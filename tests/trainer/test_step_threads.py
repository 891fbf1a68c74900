"""On two cores, a graph model's small step runs each operation on one thread."""

import pytest
import tensorflow as tf

import qnd
from qnd.engines.graph.step_loop import is_small
from qnd.runtime import startup

v1 = tf.compat.v1


@pytest.mark.parametrize(
    ("batch", "width", "cores", "threads"),
    [
        ([64, 784], 64, 2, 1),
        ([None, 784], 64, 2, 1),
        ([64, 784], 64, 8, 8),
        ([64, 784], 400, 2, 2),
        ([4096, 784], 64, 2, 2),
        ([None, None, 784], 64, 2, 2),
    ],
)
def test_only_a_small_step_on_few_cores_gives_up_threads(batch, width, cores, threads):
    with tf.Graph().as_default():
        loss = tf.reduce_sum(v1.placeholder(tf.float32, batch) @ v1.get_variable("w", [784, width]))
        is_step_small = is_small(loss, v1.global_variables())

    config = startup.session_config(qnd.RunConfig(num_cores=cores), is_step_small=is_step_small)

    assert config.intra_op_parallelism_threads == threads
