from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import tensorflow as tf

from qnd.inputs.source_fn import SourceFn as Source
from training import evaluation_lines, run_in_process, write_lines

v1 = tf.compat.v1


def read_line(filename_queue: Any) -> Any:
    return tf.strings.to_number(v1.TextLineReader().read(filename_queue)[1])


def read_dataset(filenames: list[str]) -> Any:
    return tf.data.TextLineDataset(filenames).map(tf.strings.to_number)


def read_with_key(filename_queue: Any) -> Any:
    key, line = v1.TextLineReader().read(filename_queue)
    return {"x": tf.strings.to_number(line) * tf.cast(tf.strings.length(key) > 0, tf.float32)}


def read_batches(filename_queue: Any, batch_size: int) -> Any:
    return v1.train.batch([read_line(filename_queue)], batch_size, allow_smaller_final_batch=True)


def take(source: Source, batches: int) -> list[Any]:
    with tf.Graph().as_default(), v1.Session() as session:
        dataset = source()
        assert isinstance(dataset, tf.data.Dataset)
        iterator = v1.data.make_initializable_iterator(dataset)
        batch = iterator.get_next()
        session.run(iterator.initializer)
        return [example for _ in range(batches) for example in session.run(batch)]


@pytest.mark.parametrize("function", [read_line, read_dataset])
@pytest.mark.parametrize("files", [1, 2, 6])
def test_tasks_see_each_example_once_an_epoch(
    function: Callable[..., Any], files: int, tmp_path: Path
) -> None:
    paths = [str(write_lines(tmp_path / str(i), range(i, 60, files))) for i in range(files)]

    seen = [
        take(
            Source(
                function=function,
                mode="train",
                shuffles=True,
                files=paths,
                batch_size=10,
                shard=i,
                shards=3,
            ),
            2,
        )
        for i in range(3)
    ]

    assert sorted(x for task in seen for x in task) == list(range(60))
    assert seen[0] != sorted(seen[0])


@pytest.mark.parametrize(
    ("reader", "records"),
    [
        (lambda: v1.TextLineReader(skip_header_lines=1), [b"cd"]),
        (lambda: v1.FixedLengthRecordReader(2, header_bytes=1, footer_bytes=1), [b"b\n", b"cd"]),
        (v1.WholeFileReader, [b"ab\ncd\n"]),
    ],
)
def test_readers_are_lifted_with_their_options(
    reader: Callable[[], Any], records: list[bytes], tmp_path: Path
) -> None:
    files = [str(write_lines(tmp_path / "data", ["ab", "cd"]))]
    source = Source(function=lambda queue: reader().read(queue)[1], mode="eval", files=files)
    assert take(source, 1) == records


def test_lifting_keeps_a_shape_that_the_function_set(tmp_path: Path) -> None:
    def read(filename_queue: Any) -> Any:
        pixels = tf.io.decode_raw(v1.WholeFileReader().read(filename_queue)[1], tf.uint8)
        pixels.set_shape([3])
        return pixels

    with tf.Graph().as_default():
        dataset = Source(function=read, mode="eval", files=[str(tmp_path / "data")])()
    assert dataset.element_spec.shape.as_list() == [None, 3]


@pytest.mark.parametrize(
    ("function", "on_queues"),
    [(read_line, False), (read_dataset, False), (read_with_key, True), (read_batches, True)],
)
def test_every_style_trains_and_evaluates_the_last_partial_batch(
    function: Callable[..., Any],
    on_queues: bool,
    tmp_path: Path,
    capsys: pytest.CaptureFixture[str],
) -> None:
    def model(x: Any) -> Any:
        count = v1.metrics.true_positives(x >= 0, x >= 0)
        metrics = {"count": count, "update_alone": v1.metrics.mean(x)[1], "plain": x}
        return x, tf.reduce_mean(x), v1.train.get_global_step().assign_add(1), metrics

    data = write_lines(tmp_path / "data", range(10))
    args = [f"--train_file={data}", f"--eval_file={data}", f"--output_dir={tmp_path}/out"]

    run_in_process(
        [*args, "--train_steps=5", "--batch_size=4", "--batch_queue_capacity=8"],
        model,
        function,
        batch_inputs=function is not read_batches,
    )

    log = capsys.readouterr().out
    (evaluation,) = evaluation_lines(log)
    assert evaluation.step == 5
    assert evaluation.metrics == {"count": 10, "update_alone": 4.5, "plain": 4.5, "loss": 4.5}
    assert ("runs on queues" in log) == on_queues
