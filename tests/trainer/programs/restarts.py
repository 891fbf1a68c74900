"""The named kinds of `fit` in turn. With STOP, each is stopped part way and the next one begins.

So one job leaves a save of each, and one more goes on from all of them.
"""

import argparse
import collections
import dataclasses
import datetime
import fractions
import itertools
import json
import os
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.src.backend.common import global_state
from numpy.random import randint

# An epoch has 4 batches, of which the last is smaller.
X = np.random.RandomState(0).normal(size=[28, 3]).astype("float32")
Y = np.tanh(X.sum(1, keepdims=True))
KINDS, SCALES = {}, {}
# What the log must say of the kinds that cannot go on from a save.
STARTS_AGAIN = {
    "stream_in_a_kernel": "its step draws from RandomGamma",
    "eager_noise_with_a_seed": "it calls tf.random eagerly with a seed",
    "eager_step_that_counts": "its eager step changes Python objects",
    "eager_step_with_a_variable_of_its_own": "its eager step changes fading",
    "own_function_with_noise": "it calls a tf.function of its own",
    "callback_that_makes_the_first_epochs_step": "a callback has made a new train_function",
    "callback_that_makes_a_new_step": "a callback has made a new train_function",
    "callback_that_reads_two_shuffles": "a callback reads a shuffled dataset",
    "callback_that_reads_an_endless_dataset": "a callback reads a shuffled dataset",
    "callback_that_reads_as_an_epoch_begins": "a callback reads a shuffled dataset",
    "callback_that_changes_an_own_functions_model": "a callback has changed the settings",
    "callback_that_changes_much_of_an_input_with_hidden_state": "callbacks have changed too much",
} | {
    f"callback_{name}": "no save can hold what a callback has done to"
    for name in (
        *("with_a_generator", "with_an_iterator", "with_an_endless_shuffles_iterator"),
        *("that_makes_an_activation", "that_gathers_objects_of_a_library"),
        *("that_changes_a_frame", "that_builds_a_layer"),
        *("that_replaces_a_librarys_transform", "that_adds_a_function_to_an_input"),
        *("that_changes_an_inputs_frame", "that_changes_a_generators_frame"),
        "that_replaces_an_inputs_huge_array",
    )
}
# Those whose input is read again from its start.
READ_AGAIN = {
    *("py_dataset_with_hidden_state", "generator", "dataset_with_a_random_layer"),
    *("dataset_from_a_generator", "dataset_that_repeats", "endless_validation"),
    *("callback_that_shares_an_object_with_a_generator", "callback_that_steers_a_generator"),
    *("callback_that_tunes_a_librarys_transform", "callback_that_tunes_a_helper_with_state"),
    *("callback_that_replaces_a_helper", "callback_that_tunes_an_image_data_generator"),
    "callback_that_reads_a_frame_which_its_input_shuffles",
    "callback_that_sets_how_often_an_input_draws",
    "callback_that_only_names_inputs_which_change_their_helpers",
    "callback_that_predicts_on_a_frame_and_so_shuffles_it",
}


def kind(function):
    KINDS[function.__name__] = function
    return function


def strike(is_time):
    if is_time and "STOP" in os.environ:
        os.kill(os.getpid(), signal.SIGTERM)


class Stop(keras.callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, batch, logs):
        print("stepped", flush=True)
        strike(self.model.optimizer.iterations == self.step)


def dense(*more, made_as=keras.Sequential, optimizer="sgd", **options):
    model = made_as([keras.Input([3]), *more, layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *data, stop=10, callbacks=(), **options):
    options = {"epochs": 4, "verbose": 0} | ({} if len(data) == 1 else {"batch_size": 8}) | options
    history = model.fit(*(data or (X, Y)), callbacks=[*callbacks, Stop(stop)], **options).history
    return [*map(np.ravel, model.get_weights()), *history.values(), [model.optimizer.iterations]]


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


class Batches(keras.utils.PyDataset):
    def __init__(self, change):
        super().__init__()
        self.change, self.order, self.count = change, np.arange(28), 0
        self.names = np.array(["a", "bb", "ccc"])
        self.old, self.new = np.random.RandomState(1), np.random.default_rng(2)

    def __len__(self):
        return 4

    def __getitem__(self, number):
        self.count += 1
        taken = self.order[8 * number :][:8]
        return np.float32(X[taken] + self.change(self)), Y[taken]

    def on_epoch_end(self):
        self.order = np.random.permutation(self.order)
        self.old.shuffle(self.names)


class Jitter(layers.Layer):
    def __init__(self, draw=tf.random.normal):
        super().__init__()
        self.draw = draw

    def call(self, x):
        return x + self.draw(tf.shape(x))

    def compute_output_shape(self, shape):
        return shape


class Cut(keras.Sequential):
    """Is stopped within its second validation."""

    def test_step(self, data):
        tf.numpy_function(strike, [self.optimizer.iterations == 8], [])
        return super().test_step(data)


@kind
def lambdas_and_paths():
    class Table(layers.Identity):
        def get_config(self):
            return super().get_config() | {"file": f"{__file__}:{Path.cwd()}/table", "of": str(fit)}

    source = "lambda x: x / 2 if 'a' in {'a', 'b', 'c'} else x"
    half = eval(compile(source, str(Path.cwd() / "layers.py"), "eval"))
    return fit(dense(layers.Lambda(half), Table(), layers.Dense(2, activation=half)))


@kind
def seeds_drawn_in_a_trace():
    """Each trace finds the generator where the input has left it, also that for validation."""
    noise = Jitter(tf.keras.backend.random_normal), Jitter(lambda _: randint(9) / 9)
    return fit(dense(*noise), Batches(lambda _: 0), validation_data=(X, Y))


def peeking_at(data):
    def peek(epoch, logs):
        logs["first"] = float(next(iter(data.take(1)))[1][0, 0])

    return keras.callbacks.LambdaCallback(on_epoch_end=peek)


@kind
def callback_that_reads_shuffled_datasets():
    data, other = (rows().shuffle(28).batch(7) for _ in range(2))
    return fit(dense(), data, callbacks=[peeking_at(data), peeking_at(other)])


@kind
def callback_that_reads_two_shuffles():
    data = rows().shuffle(28).shuffle(5).batch(7)
    return fit(dense(), data, callbacks=[peeking_at(data)])


def with_more_dropout(event, *, makes_a_step=True, **options):
    model = dense(layers.Dropout(0.1), **options)

    def change(epoch=0, logs=None):
        if not epoch:
            model.layers[0].rate = 0.5
            model.make_train_function(force=makes_a_step)

    return fit(model, callbacks=[keras.callbacks.LambdaCallback(**{event: change})])


@kind
def callback_that_makes_the_step():
    return with_more_dropout("on_train_begin")


@kind
def callback_that_makes_the_first_epochs_step():
    return with_more_dropout("on_epoch_begin")


@kind
def callback_that_makes_a_new_step():
    return with_more_dropout("on_epoch_end")


@kind
def callback_that_changes_an_eager_step():
    return with_more_dropout("on_epoch_end", makes_a_step=False, run_eagerly=True)


@kind
def callback_that_changes_the_first_trace():
    return with_more_dropout("on_epoch_begin", makes_a_step=False)


def at_each(event, change):
    return keras.callbacks.LambdaCallback(**{event: lambda number, logs: change(number)})


def nudged_by(draw, event="on_epoch_end", *data, model=None, **options):
    """What `draw` gives at each such event shows in the weights."""
    model = model or dense()
    nudge = at_each(event, lambda _: model.weights[-1].assign_add([float(draw()) / 10]))
    return fit(model, *data, callbacks=[nudge], **options)


@kind
def callback_that_reads_an_endless_dataset():
    other = rows().shuffle(28).repeat()
    return nudged_by(lambda: next(iter(other))[1][0])


@kind
def callback_that_reads_as_an_epoch_begins():
    other = rows().shuffle(28)
    return nudged_by(lambda: next(iter(other))[1][0], "on_epoch_begin")


def reading(numbers):
    next(numbers)
    return nudged_by(lambda: next(numbers))


@kind
def callback_with_a_generator():
    return reading(number for number in range(9))


@kind
def callback_with_an_iterator():
    return reading(itertools.cycle(range(9)))


@kind
def callback_with_an_endless_shuffles_iterator():
    return reading(tf.data.Dataset.range(3).shuffle(3).repeat().as_numpy_iterator())


@kind
def callback_with_iterators_that_can_be_read_on():
    shuffled = tf.data.Dataset.range(9).shuffle(9)
    held = [itertools.count(1, 0.5), iter([3, 1, 4, 1, 5]), iter(shuffled)]
    held += [tf.data.Dataset.range(3).repeat().as_numpy_iterator()]
    return nudged_by(lambda: sum(float(next(each)) for each in held), "on_epoch_begin")


@kind
def callback_with_iterators_at_rest():
    held = iter(rows()), (x for x in range(9)), itertools.count()
    for each in held:
        next(each)
    return nudged_by(lambda: len(held))


class Config:
    level = 0.0


Seen = collections.namedtuple("Seen", "epoch loss")


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0

    def add(self, value):
        self.total += value
        Config.level += self.total


def count_up():
    global CALLS
    CALLS += 1
    return CALLS


@kind
def callback_with_objects_of_the_script():
    global CALLS
    CALLS, Config.level, meters, options = 0, 0.0, [Meter(), Meter()], argparse.Namespace(rate=1)
    first = meters[0]

    class Gather(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.counts = collections.defaultdict(lambda: collections.defaultdict(int))
            self.sums = [tf.Variable(0.0)]

        def on_epoch_begin(self, epoch, logs):
            self.meter, self.model.is_early = Meter(), True

        def on_train_batch_end(self, batch, logs):
            self.counts[batch % 2][batch] += count_up() + self.model.is_early
            self.model.is_early = False
            for each in (self.meter, meters[0]):
                each.add(logs["loss"])

        def on_epoch_end(self, epoch, logs):
            meters.reverse()
            meters.append(Meter(self.meter.total))
            self.sums = [*self.sums, tf.Variable(self.sums[-1].assign_add(logs["loss"]))]
            seen.append(Seen(epoch, logs["loss"]))
            options.rate /= 2

    model, seen, gather = dense(), [], Gather()
    model.is_early = False
    found = fit(model, callbacks=[gather])
    counts = [x for each in gather.counts.values() for x in each.values()]
    totals = [each.total for each in (first, *meters)]
    others = [Config.level, options.rate, CALLS, meters.index(first)]
    return [*found, counts, totals, others, [x.loss for x in seen], [x + 0 for x in gather.sums]]


@kind
def callback_with_values_under_two_names():
    class Options(dict):
        __getattr__ = dict.__getitem__

    @dataclasses.dataclass(frozen=True)
    class Row:
        loss: float

    inner, scales, losses, log = Options(rate=1.0), np.ones(2), [], []
    outer = Options(inner=inner, scales=scales, losses=losses)

    def note(epoch, logs):
        outer.inner["rate"] *= 0.9
        outer.scales[epoch % 2] += 1
        outer.losses.append(np.float32(logs["loss"]))
        log.append({"at": datetime.datetime.now(), "row": Row(logs["loss"])})
        outer.setdefault("counts", collections.defaultdict(int))[epoch] += 1

    found = fit(dense(), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)])
    logged = [each["row"].loss for each in log if each["at"].year]
    return [*found, [inner.rate, len(outer.counts)], scales, losses, logged]


@kind
def callback_that_changes_a_little_of_large_values():
    averages, bank = [np.zeros(1 << 18), np.zeros(1)], np.zeros(1 << 18)
    unchanged = [Meter(each) for each in range(2000)]

    def note(epoch, logs):
        averages[1] = averages[1] / 2 + logs["loss"]
        bank[epoch * 1001] = unchanged[epoch].total + logs["loss"]

    found = fit(dense(), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)])
    return [*found, averages[1], bank[:4004:1001]]


@kind
def callback_that_makes_a_regularizer():
    model = dense(run_eagerly=True)

    def change(epoch):
        if not epoch:
            model.layers[0].kernel.regularizer = keras.regularizers.L2(0.5)

    return fit(model, callbacks=[at_each("on_epoch_end", change)])


@kind
def callback_with_a_checkpoint_manager():
    model = dense()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(0)), "managed", 2)

    def save(_):
        manager.checkpoint.step.assign_add(2)
        manager.save()

    found = fit(model, callbacks=[at_each("on_epoch_end", save)])
    kept = sorted(int(each.stem[-1]) for each in Path("managed").glob("*.index"))
    return [*found, kept, [manager.checkpoint.step.numpy()]]


@kind
def callback_that_gathers_objects_of_a_library():
    halves = []
    gather = at_each("on_epoch_end", lambda epoch: halves.append(fractions.Fraction(epoch, 2)))
    return [*fit(dense(), callbacks=[gather]), list(map(float, halves))]


@kind
def callback_that_changes_a_frame():
    import pandas as pd

    frame = pd.DataFrame({"seen": np.zeros(4)})

    def note(epoch):
        frame.loc[epoch, "seen"] = 1

    return [*fit(dense(), callbacks=[at_each("on_epoch_end", note)]), frame["seen"]]


@kind
def callback_that_builds_a_layer():
    probe = layers.Dense(1)
    return nudged_by(lambda: probe(X)[0, 0])


def fading(epoch):
    Config.level += 0.1
    SCALES["x"] *= 0.9


@kind
def callback_that_steers_a_py_dataset():
    Config.level, SCALES["x"] = 0.0, 1.0
    data = Batches(lambda _: Config.level)
    return fit(dense(), data, callbacks=[at_each("on_epoch_end", fading)])


@kind
def callback_that_puts_back_what_it_has_steered():
    Config.level, SCALES["x"] = 0.0, 1.0
    model, data = dense(), Batches(lambda _: Config.level)
    reset = keras.callbacks.LambdaCallback(on_train_end=lambda _: setattr(Config, "level", 0.0))
    fit(model, data, callbacks=[at_each("on_epoch_end", fading), reset], epochs=2, stop=0)
    return fit(model, data, stop=14)


@kind
def callback_that_steers_a_generator():
    def batches():
        while True:
            scale = SCALES["x"]
            for taken in np.arange(28).reshape(4, 7):
                yield X[taken] * scale, Y[taken]

    SCALES["x"] = 1.0
    spec = tf.TensorSpec([7, 3]), tf.TensorSpec([7, 1])
    data = tf.data.Dataset.from_generator(batches, output_signature=spec).take(4)
    return fit(dense(), data, callbacks=[at_each("on_epoch_end", fading)], stop=11)


def with_helper(helper, change, use=lambda helper: helper(0.5)):
    """The callback comes to it only through the input."""
    data = Batches(lambda own: use(own.helper))
    data.helper = helper
    found = fit(dense(), data, callbacks=[at_each("on_epoch_end", lambda _: change(data))])
    return [*found, [use(data.helper)]]


@kind
def callback_that_tunes_a_librarys_transform():
    def change(data):
        data.helper[0].coef = data.helper[0].coef / 2

    return with_helper([np.polynomial.Polynomial([1, 1])], change, lambda helper: helper[0](0.5))


@kind
def callback_that_tunes_a_helper_with_state():
    class Shake:
        level, own = 1.0, random.Random(1)

        def __call__(self, x):
            return x * self.level * self.own.random()

    return with_helper(Shake(), lambda data: setattr(data.helper, "level", data.helper.level / 2))


@kind
def callback_that_tunes_an_inputs_layer():
    def change(data):
        data.helper.stddev /= 2

    def use(layer):
        return layer(np.zeros(1), training=True).numpy()[0]

    return with_helper(layers.GaussianNoise(1.0), change, use)


@kind
def callback_that_replaces_a_helper():
    def change(data):
        data.helper = Meter(data.helper.total + 0.1)

    return with_helper(Meter(), change, lambda helper: helper.total)


@kind
def callback_that_replaces_a_librarys_transform():
    def change(data):
        data.helper /= 2

    return with_helper(np.polynomial.Polynomial([1, 1]), change)


@kind
def callback_that_adds_a_function_to_an_input():
    def change(data):
        data.helper.append(lambda: 0.1)

    return with_helper([lambda: 0.2], change, lambda helper: sum(each() for each in helper))


def weights_table():
    import pandas as pd

    return pd.DataFrame({"weight": [1.0, 2.0]})


@kind
def callback_that_changes_an_inputs_frame():
    def change(data):
        data.helper["weight"] /= 2

    return with_helper(weights_table(), change, lambda table: table["weight"][0])


@kind
def callback_that_changes_a_generators_frame():
    table = weights_table()

    def batches():
        weight = table["weight"][0]
        yield from ((X[taken] * weight, Y[taken]) for taken in np.arange(28).reshape(4, 7))

    def change(_):
        table["weight"] /= 2

    spec = tf.TensorSpec([7, 3]), tf.TensorSpec([7, 1])
    data = tf.data.Dataset.from_generator(batches, output_signature=spec)
    data = data.apply(tf.data.experimental.assert_cardinality(4))
    return fit(dense(), data, callbacks=[at_each("on_epoch_end", change)])


@kind
def callback_that_replaces_an_inputs_huge_array():
    def change(data):
        data.helper = data.helper / 2

    return with_helper(np.ones(2_200_000), change, lambda array: array[0])


@kind
def callback_that_reads_a_frame_which_its_input_shuffles():
    class Shuffled(Batches):
        def on_epoch_end(self):
            self.table = self.table[::-1].reset_index(drop=True)

    data = Shuffled(lambda own: own.table["weight"][0])
    data.table = weights_table()
    return nudged_by(lambda: data.table["weight"][0], "on_epoch_end", data)


@kind
def callback_that_only_names_inputs_which_change_their_helpers():
    class Moving(Batches):
        def on_epoch_end(self):
            self.meter.total += 0.1
            self.transform = self.transform / 2

    def made():
        data = Moving(lambda own: own.meter.total + own.transform(1))
        data.meter, data.transform = Meter(), np.polynomial.Polynomial([1, 1])
        return data

    data, held_out = made(), made()
    count = at_each("on_epoch_end", lambda _: len(data) + len(held_out))
    return fit(dense(), data, validation_data=held_out, callbacks=[count], stop=4)


@kind
def callback_that_predicts_on_a_frame_and_so_shuffles_it():
    class Shuffled(Batches):
        def on_epoch_end(self):
            self.table = self.table[::-1]

    model, held_out = dense(), Shuffled(lambda own: own.table["weight"].sum())
    held_out.table = weights_table()
    predict = at_each("on_epoch_end", lambda _: model.predict(held_out, verbose=0))
    return fit(model, validation_data=held_out, callbacks=[predict])


@kind
def callback_that_sets_how_often_an_input_draws():
    numbers = itertools.count()
    data = Batches(
        lambda own: sum(next(numbers) % 7 for _ in range(own.extra + own.mask.sum())) / 20
    )
    data.extra, data.mask = 0, np.zeros(100, int)

    def note_batch(batch):
        data.extra += batch == 3 and data.extra < 2

    callbacks = [
        at_each("on_epoch_end", lambda epoch: data.mask.put(epoch, 1)),
        at_each("on_train_batch_end", note_batch),
    ]
    return fit(dense(), data, callbacks=callbacks, epochs=8, stop=26)


@kind
def callback_that_changes_much_of_an_input_with_hidden_state():
    numbers = itertools.count()
    data = Batches(lambda own: next(numbers) % 7 * own.scales[0] / 50)
    data.scales = np.ones(1_500_000)
    grow = at_each("on_epoch_end", lambda _: setattr(data, "scales", data.scales + 1))
    return fit(dense(), data, callbacks=[grow], epochs=7, stop=26)


@kind
def callback_that_tunes_an_image_data_generator():
    images = tf.keras.preprocessing.image.ImageDataGenerator(rescale=1.0)
    model = keras.Sequential([keras.Input([1, 3, 1]), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    fade = at_each("on_epoch_end", lambda _: setattr(images, "rescale", images.rescale / 2))
    return fit(model, images.flow(X.reshape(-1, 1, 3, 1), Y, 8, seed=1), callbacks=[fade])


@kind
def callback_that_deletes_and_leaves_the_rest():
    class Warm(keras.callbacks.Callback):
        is_warm = False

        def on_train_begin(self, logs):
            self.is_warm = True

        def on_epoch_end(self, epoch, logs):
            self.model.weights[-1].assign_add([0.1 * self.is_warm])
            vars(self).pop("is_warm", None)
            notes.pop("first", None)
            notes[epoch] = logs["loss"]

    notes = {"first": 1.0, "process": os.getpid()}
    found = fit(dense(), callbacks=[Warm()])
    return [*found, [notes.pop("process") == os.getpid(), *notes.values()]]


@kind
def callback_whose_generator_outlasts_a_fit():
    class Shake(keras.callbacks.Callback):
        own = None

        def on_train_begin(self, logs):
            self.own = self.own or np.random.default_rng(1)

        def on_epoch_end(self, epoch, logs):
            self.model.weights[-1].assign_add([self.own.random()])

    model, shake = dense(), Shake()
    fit(model, callbacks=[shake], epochs=2, stop=0)
    return fit(model, callbacks=[shake], stop=14)


@kind
def callback_that_shares_an_object_with_a_generator():
    class Data:
        def __init__(self):
            self.own, self.starts, self.epochs = random.Random(1), itertools.cycle(range(20)), 0

        def batches(self):
            while True:
                start = next(self.starts)
                yield X[start:][:8] + self.own.random(), Y[start:][:8]

    def count():
        data.epochs += 1
        return data.epochs

    data = Data()
    return nudged_by(count, "on_epoch_end", data.batches(), steps_per_epoch=4)


class Annealed(keras.Sequential):
    """Each trace keeps the numbers that it has found."""

    beta = 1.0

    def compute_loss(self, *arguments, **named):
        return super().compute_loss(*arguments, **named) * self.beta + Config.level


@kind
def callback_that_changes_what_each_trace_finds():
    model, Config.level = dense(made_as=Annealed), 0.0

    def anneal(_):
        model.beta *= 0.9
        Config.level += 1

    callbacks = [at_each("on_train_batch_begin", anneal)]
    first = fit(model, validation_data=(X, Y), callbacks=callbacks, epochs=2, stop=0)
    return [*first, *fit(model, X[:27], Y[:27], callbacks=callbacks, stop=14), [model.beta]]


@kind
def callback_that_freezes_a_layer_for_the_next_fit():
    model = dense(layers.Dense(2, kernel_regularizer="l2"), layers.Dense(2))

    def change(epoch):
        if not epoch:
            model.layers[1].trainable, model.layers[0].kernel_regularizer.l2 = False, 1.0

    found = fit(model, callbacks=[at_each("on_epoch_end", change)], stop=0)
    model.compile("sgd", "mse")
    return [*found, *fit(model)]


@kind
def callback_that_makes_an_activation():
    model = dense(layers.Dense(2), run_eagerly=True)

    def change(epoch):
        if not epoch:
            model.layers[0].activation = keras.activations.tanh

    return fit(model, callbacks=[at_each("on_epoch_end", change)])


@kind
def callback_that_changes_an_own_functions_model():
    return with_more_dropout("on_epoch_begin", makes_a_step=False, made_as=OwnFunction)


@kind
def callback_of_a_model_that_is_built_late():
    class Late(keras.Model):
        def build(self, shape):
            self.attend, self.squash = layers.MultiHeadAttention(1, 2), lambda x: x / 2
            self.out, self.scale = layers.Dense(1), shape[-1] ** -0.5

        def call(self, x):
            return self.out(self.squash(self.attend(x[:, None], x[:, None])[:, 0]) * self.scale)

    def shrink(_):
        model.scale *= 0.9

    model = Late()
    # Adam would magnify the rounding errors that are the only gradient of a lone token's query.
    model.compile(keras.optimizers.SGD(momentum=0.5), "mse")
    return [*fit(model, callbacks=[at_each("on_train_batch_end", shrink)]), [model.scale]]


@kind
def image_data_generator():
    images = tf.keras.preprocessing.image.ImageDataGenerator(horizontal_flip=True)
    model = keras.Sequential([keras.Input([1, 3, 1]), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    return fit(model, images.flow(X.reshape(-1, 1, 3, 1), Y, batch_size=8, seed=1))


@kind
def py_dataset_with_state():
    def change(own):
        drawn = own.old.rand() + own.new.random() + np.random.rand() + random.random()
        return (drawn + own.count / 20 + own.names.tolist().index("bb") + own.level) / 5

    class Curriculum(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            data.level += np.random.rand()

    data, held_out = Batches(change), Batches(lambda own: own.new.random())
    data.level = 0
    first = fit(dense(), data, validation_data=held_out, epochs=2, stop=0)
    return first + fit(dense(), data, validation_data=held_out, callbacks=[Curriculum()])


@kind
def py_dataset_with_hidden_state():
    numbers = itertools.cycle(range(7))
    return fit(dense(), Batches(lambda _: next(numbers) / 7 + np.random.rand()))


@kind
def py_dataset_with_global_noise():
    return fit(dense(), Batches(lambda _: tf.random.normal([3]) + keras.random.normal([3])))


@kind
def generator():
    def batches():
        own = np.random.default_rng(1)
        while True:
            taken = own.permutation(28)[:8]
            yield X[taken] + tf.random.normal([3]).numpy() * np.random.rand(), Y[taken]

    return fit(dense(), batches(), steps_per_epoch=4)


@kind
def dataset_with_tf_random():
    return fit(
        dense(), rows().shuffle(28).batch(8).map(lambda x, y: (x + tf.random.normal([3]), y))
    )


@kind
def dataset_with_a_random_layer():
    noise = layers.GaussianNoise(1.0)
    return fit(dense(), rows().batch(8).map(lambda x, y: (noise(x, training=True), y)))


def with_python(draw):
    def add(x, y):
        return x + tf.reshape(tf.numpy_function(lambda: np.float32(draw()), [], "float32"), []), y

    return rows().batch(8).map(add)


@kind
def dataset_with_numpy():
    return fit(dense(), with_python(lambda: np.random.rand()))


@kind
def dataset_from_a_generator():
    own = np.random.default_rng(1)

    def batches():
        yield from ((X[taken], Y[taken]) for taken in own.permutation(28).reshape(4, 7))

    spec = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
    return fit(dense(), tf.data.Dataset.from_generator(batches, output_signature=spec), stop=11)


@kind
def dataset_with_a_cache():
    return fit(dense(), rows().shuffle(28).cache().batch(8))


@kind
def dataset_that_decodes():
    def decode(row, y):
        return tf.reshape(tf.io.decode_raw(row, tf.float32), [3]), y

    encoded = tf.data.Dataset.from_tensor_slices(([each.tobytes() for each in X], Y))
    return fit(dense(), encoded.map(decode).shuffle(28).batch(8), stop=6)


@kind
def dataset_that_repeats():
    return fit(dense(), rows().shuffle(28).shuffle(5).repeat(2).batch(14))


@kind
def endless_dataset_in_two_fits():
    """Left to the autotuner, it is chance how many shuffles the first reads ahead into."""
    data, model = rows().shuffle(28).shuffle(5).batch(8).repeat().prefetch(1), dense()
    fit(model, data, steps_per_epoch=4, epochs=2, stop=0)
    return fit(model, data, steps_per_epoch=4)


def endless():
    return rows().shuffle(28).repeat().batch(8).prefetch(1)


@kind
def endless_validation():
    """Each has an iterator of its own, and reads on into the next shuffle."""
    return fit(dense(), validation_data=endless(), validation_steps=3)


@kind
def endless_datasets_read_after_finished_fits():
    model, found = dense(), []
    for read in (
        lambda data: next(iter(data))[1],
        lambda data: model.evaluate(data, steps=1, verbose=0),
        lambda data: tf.function(lambda: next(iter(data))[1])(),
        lambda data: data.take(1).get_single_element()[1],
        lambda data: data.take(1).reduce(0.0, lambda _, batch: batch[1][0, 0]),
    ):
        model.fit(data := endless(), steps_per_epoch=4, verbose=0)
        found.append(read(data))
    return [*found, *fit(model, stop=26)]


@kind
def noise_before_a_last_smaller_batch():
    model = dense(layers.Dropout(0.3), Jitter(), Jitter(keras.random.normal))
    return fit(model, validation_data=(X, Y), stop=3)


@kind
def noise_in_two_fits():
    model = dense(layers.Dropout(0.3), Jitter())
    fit(model, validation_data=(X, Y), epochs=2, stop=0)
    return fit(model, validation_data=(X, Y), stop=14)


@kind
def noise_in_a_validation_that_is_cut():
    model = dense(Jitter(), Jitter(keras.random.normal), made_as=Cut)
    return fit(model, validation_data=(X, Y), stop=0)


@kind
def eager_noise():
    class Shake(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.own, self.other = np.random.default_rng(1), tf.random.Generator.from_seed(1)

        def on_epoch_end(self, epoch, logs):
            drawn = tf.random.normal([1]) + self.other.normal([1]) + keras.random.normal([1])
            self.model.weights[-1].assign_add(drawn * np.random.rand() * self.own.random())

    model = dense(Jitter(), run_eagerly=True)
    return fit(model, rows().batch(8), validation_data=(X, Y), callbacks=[Shake()])


@kind
def eager_noise_in_a_validation_that_is_cut():
    return fit(dense(Jitter(), made_as=Cut, run_eagerly=True), validation_data=(X, Y), stop=0)


@kind
def stateful_rnn():
    model = Cut([keras.Input(batch_shape=[7, 3, 1]), layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    data = X[..., None], Y
    return fit(model, *data, batch_size=7, shuffle=False, validation_data=data, stop=0)


class OwnFunction(keras.Sequential):
    def make_train_function(self, force=False):
        if not self.train_function:
            self.train_function = tf.function(lambda batches: self.train_step(next(batches)))


@kind
def own_function():
    return fit(dense(layers.Dropout(0.3), made_as=OwnFunction))


@kind
def own_function_with_noise():
    return fit(dense(Jitter(), made_as=OwnFunction))


@kind
def stream_in_a_kernel():
    return fit(dense(Jitter(lambda shape: tf.random.gamma(shape, 0.5))))


@kind
def eager_noise_with_a_seed():
    return fit(dense(Jitter(lambda shape: tf.random.normal(shape, seed=1)), run_eagerly=True))


@kind
def eager_step_that_counts():
    class Fading(layers.Layer):
        calls = 0

        def call(self, x, training=False):
            self.calls += bool(training)
            return x * 0.9**self.calls

    return fit(dense(Fading(), run_eagerly=True))


@kind
def eager_step_with_a_variable_of_its_own():
    fading = tf.Variable(1.0, trainable=False, name="fading")
    return fit(dense(Jitter(lambda _: fading.assign(fading * 0.9)), run_eagerly=True))


@kind
def dataset_made_from_that_of_a_finished_fit():
    model, endless = dense(), rows().shuffle(28).repeat().batch(8)
    model.fit(endless, steps_per_epoch=5, epochs=2, verbose=0)
    return fit(model, endless.map(lambda x, y: (x, 2 * y)), steps_per_epoch=4, stop=15)


@kind
def multi_optimizer():
    kernels, biases = keras.optimizers.Adam(0.05), keras.optimizers.SGD(0.1, momentum=0.9)
    both = keras.optimizers.MultiOptimizer(lambda each: biases if "bias" in each.path else kernels)
    return fit(dense(optimizer=both))


if not hasattr(keras.optimizers, "MultiOptimizer"):
    del KINDS["multi_optimizer"]


def retried(folder, stop):
    def fail(epoch, logs):
        if epoch == 2:
            raise RuntimeError

    model, backup = dense(optimizer="adam"), keras.callbacks.BackupAndRestore(folder)
    failing = keras.callbacks.LambdaCallback(on_epoch_begin=fail)
    with suppress(RuntimeError):
        # These steps are not counted: a call that failed unsaved is made again.
        model.fit(X, Y, 8, epochs=4, callbacks=[backup, failing], verbose=0)
    found = fit(model, callbacks=[backup], stop=stop)
    assert model.optimizer.iterations == 16
    return found


@kind
def retry_with_a_backup():
    return retried("backup", stop=14)


@kind
def retry_with_a_backup_elsewhere():
    return retried(os.environ["ELSEWHERE"], stop=0)


def built_in_callbacks():
    """One of each class that works offline, and with no other package."""
    known = keras.callbacks
    return [
        known.BackupAndRestore("every-backup"),
        known.Callback(),
        known.CSVLogger("log.csv"),
        known.EarlyStopping("loss", patience=2, min_delta=10, restore_best_weights=True),
        known.History(),
        known.LambdaCallback(),
        known.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
        known.ModelCheckpoint("best.weights.h5", "loss", 0, True, True, "max"),
        known.ProgbarLogger(),
        known.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
        known.SwapEMAWeights(swap_on_epoch=True),
        known.TerminateOnNaN(),
    ]


@kind
def every_callback():
    model = dense(optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
    found = fit(model, validation_data=(X, Y), callbacks=built_in_callbacks(), stop=6)
    model.load_weights("best.weights.h5")
    return [*found, *model.get_weights(), np.loadtxt("log.csv", delimiter=",", skiprows=1)]


if __name__ == "__main__":
    if "QND_IS_LEADER" in os.environ:
        from qnd.fit.fit_state import FitState

        # No kind descends from the one before it.
        FitState.lineage = lambda _: ""
    if "STOP" in os.environ:
        from qnd.fit import ending
        from qnd.training.save_schedule import SaveSchedule

        ending.end = lambda stop: sys.exit(stop.code)
        # Or a fit that is as short as these might end unsaved, and not be replayed.
        SaveSchedule.can_afford_another = lambda _: True
        # Or a slow run would also be saved before it first uses what no save can hold.
        SaveSchedule.is_due = lambda *_: False
    for name in sys.argv[1:]:
        print("trying", name, flush=True)
        keras.utils.set_random_seed(1)
        # As later Keras does there.
        global_state.set_global_attribute("global_seed_generator", None)
        with suppress(SystemExit):
            numbers = np.concatenate([np.ravel(each) for each in KINDS[name]()], dtype=float)
            Path(f"{name}.json").write_text(json.dumps(numbers.tolist()))
