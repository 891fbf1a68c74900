"""What qnd relies on in the private parts of TensorFlow and Keras. Run these before an upgrade."""

import ast
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers.data_adapters import generator_data_adapter, py_dataset_adapter

import qnd
from qnd.adapter import (
    handle_variable,
    keras_data,
    keras_embeddings,
    keras_models,
    keras_names,
    keras_optimizers,
    keras_seeds,
    keras_variables,
    patching,
    tf1_adam,
    tf1_variables,
    tf_coordinator,
    tf_datasets,
    tf_functions,
    tf_graphs,
    tf_profiler,
    tf_readers,
    tf_strategies,
    tf_tapes,
    tf_variables,
)
from qnd.process.errors import UserError
from qnd_api import variables

v1 = tf.compat.v1


SOURCE = Path(qnd.__file__).parent
CAPABILITIES = sorted({path.stem for path in SOURCE.glob("adapter/[!_]*.py")} - {"handle_variable"})


def test_a_missing_member_breaks_only_its_capability_and_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras.src.optimizers.base_optimizer", None)
    monkeypatch.delattr(keras.Layer, "_flatten_layers")

    with pytest.raises(UserError, match=r"cannot reach a Keras optimizer's .* Keras 3.*base_optim"):
        keras_optimizers.updating(print)
    with pytest.raises(
        UserError, match=r"cannot run a Keras model .*_flatten_layers.*Keras 3.10 to"
    ):
        keras_models.layers_of(keras.layers.Identity())
    assert keras_names.open_layer_names() == []


def test_a_users_own_mistake_is_not_taken_for_a_missing_member():
    with pytest.raises(AttributeError, match="typo"), keras_names.fresh_names():
        keras.typo  # noqa: B018


@pytest.mark.parametrize("name", CAPABILITIES)
def test_private_modules_are_imported_only_when_they_are_used(name):
    body = ast.parse((SOURCE / f"adapter/{name}.py").read_text()).body
    imports = [ast.unparse(each) for each in body if isinstance(each, ast.Import | ast.ImportFrom)]

    assert [each for each in imports if re.search(r"keras\.src|tensorflow\.|mlflow", each)] == []


def test_only_the_adapter_sets_a_member_of_a_library():
    """ruff holds the rest of that rule, but cannot see an assignment."""
    library = r"(tf|v1|keras|np|h5py|argparse|Dataset)\b[\w.]*"
    patch = re.compile(rf"^ *{library}\.\w+ = |\b(set|del)attr\(\s*{library}", re.MULTILINE)
    outside = [path for path in SOURCE.rglob("*.py") if path.parent.name != "adapter"]

    assert patch.search("    keras.Model.fit = ours")
    assert [path.name for path in outside if patch.search(path.read_text())] == []


def test_a_patch_leaves_own_inherited_and_static_members_as_they_were():
    class Base:
        inherited = 1

    class Owner(Base):
        own = staticmethod(abs)

    before = dict(vars(Owner))
    with patching.together(patching.replaced(Owner, name, 2) for name in ("own", "inherited")):
        assert (Owner.own, Owner.inherited, Base.inherited) == (2, 2, 1)

    assert vars(Owner) == before


def test_two_hooks_that_are_made_before_either_holds_are_both_called():
    class Owner:
        def name(self):
            return "own"

    hooks = [patching.intercepted(Owner, "name", lambda f, own, x=x: f(own) + x) for x in "12"]
    with patching.together(hooks):
        assert Owner().name() == "own12"

    assert Owner().name() == "own"


def test_unseeded_shuffles_and_generators_take_the_given_seeds():
    def draws():
        with tf_datasets.seeding_shuffles(iter([5])), keras_seeds.seeding_generators(5):
            order = list(tf.data.Dataset.range(50).shuffle(50).as_numpy_iterator())
            return order, [np.random.default_rng().random() for _ in range(2)]

    tf.random.set_seed(None)
    (order, numbers), again = draws(), draws()

    assert (order, numbers) == again
    assert order != sorted(order)
    assert numbers[0] != numbers[1]


def test_a_models_method_gets_all_its_arguments_by_name():
    with keras_models.calling("predict", lambda _, model, arguments: (model, arguments)):
        called, arguments = (model := keras.Sequential()).predict("rows", 7)

    assert (called, arguments["x"], arguments["batch_size"]) == (model, "rows", 7)
    assert arguments["verbose"] == "auto"


def test_the_variable_that_a_slot_is_for_is_known_and_slots_can_be_left_out():
    def create(next_creator, **options):
        owners.append(slot_owner())
        return next_creator(**options)

    variable, optimizer, owners = keras.Variable([1.0]), keras.optimizers.Adam(), []
    with keras_optimizers.making_slots() as slot_owner, tf.variable_creator_scope(create):
        with keras_optimizers.without_slots(optimizer):
            optimizer.build([variable])
        assert not optimizer.built
        optimizer.build([variable])

    assert [each is variable for each in owners] == [True, True]


def test_adams_step_can_be_replaced():
    variable = keras.Variable(0.0)

    with keras_optimizers.stepping_adam(lambda _, adam, gradient, v, rate: v.assign(gradient)):
        keras.optimizers.Adam().apply([tf.constant(3.0)], [variable])

    assert variable.numpy() == 3


def test_strategies_can_be_replaced_and_a_scope_feigned():
    with (
        tf_strategies.replacing_strategies(lambda name: int if name[0] == "M" else None),
        tf_strategies.seeming_in_scope(),
    ):
        assert (tf.distribute.MirroredStrategy, tf.distribute.has_strategy()) == (int, True)
        assert tf.distribute.OneDeviceStrategy is not int


def test_operations_are_numbered_as_they_are_made_and_can_be_ordered_later():
    with tf.Graph().as_default():
        first, second = tf.no_op("z"), tf.no_op("a")

    tf_graphs.add_control_inputs(second, [first])

    assert tf_graphs.creation_number(first) < tf_graphs.creation_number(second)
    assert second.control_inputs == [first]


def test_adams_sparse_step_can_be_replaced_and_its_settings_read():
    def step(original, adam, rows, table, ids):
        seen.extend([ids, rows, *tf1_adam.settings_of_adam(adam)])
        return original(adam, rows, table, ids)

    seen = []
    with tf.Graph().as_default(), tf1_adam.stepping_sparse_adam(step), v1.Session() as session:
        table = v1.get_variable("table", [5])
        v1.train.AdamOptimizer(2.0, 0.5, 0.25, 3.0).minimize(tf.gather(table, [4, 4]))
        session.run(v1.global_variables_initializer())

        assert [each.tolist() for each in session.run(seen)] == [
            [4],
            [2],
            2,
            0.5,
            0.25,
            3,
            0.5,
            0.25,
        ]


def test_the_parts_of_a_partitioned_variable_are_slices():
    with tf.Graph().as_default():
        v1.get_variable("parts", [4], partitioner=v1.fixed_size_partitioner(2))
        v1.get_variable("whole", [4])

        assert [tf1_variables.is_slice(v) for v in v1.global_variables()] == [True, True, False]
        assert [tf1_variables.whole_of(v) for v in v1.global_variables()[1:]] == [
            ("parts", [4], (slice(2, 4),)),
            ("whole", [4], ()),
        ]


def test_a_datasets_options_are_known_inside_a_graph():
    options = tf.data.Options()
    options.autotune.enabled = True
    with tf.Graph().as_default():
        dataset = tf.data.Dataset.range(3).with_options(options).batch(2)

        assert tf_datasets.options_of(dataset).autotune.enabled


@pytest.mark.parametrize(
    "read",
    [
        tf.data.TFRecordDataset,
        tf.data.TextLineDataset,
        lambda name: tf.data.FixedLengthRecordDataset(name, 1),
        lambda name: tf.data.experimental.CsvDataset(name, ["float32"]),
        lambda name: tf.data.Dataset.list_files(name).interleave(tf.data.TFRecordDataset),
    ],
)
def test_the_files_and_numbers_behind_a_dataset_are_found(tmp_path, read):
    (path := tmp_path / "rows").touch()
    captured = tf.constant(7.0)
    dataset = read(str(path)).map(lambda *_: captured + np.float32(9))

    held = [np.ravel(each).tolist() for each in tf_datasets.tensors_in(dataset)]

    assert ([bytes(path)] in held, [7] in held) == (True, True)
    assert 9 in tf_datasets.constants_in(dataset)


def test_a_datasets_graph_has_its_operations():
    graph = tf_datasets.graph_of(tf.data.Dataset.range(3))

    assert "RangeDataset" in {node.op for node in graph.node}


def test_a_remote_value_arrives_when_it_is_set():
    from tensorflow.python.distribute.coordinator.values import RemoteValueImpl

    value = RemoteValueImpl(None, tf.TensorSpec([]))
    value._set_values(tf.constant(1.0))
    assert not tf_coordinator.has_arrived(value)

    value._copy_to_local = lambda: "the copy"  # The real one needs a cluster.
    value.get()

    assert tf_coordinator.has_arrived(value)


def test_a_profile_is_parsed():
    one_plane_named_cpu = b"\n\x05\x12\x03cpu"

    assert [plane.name for plane in tf_profiler.parse_profile(one_plane_named_cpu).planes] == [
        "cpu"
    ]


def test_a_symbolic_build_makes_all_variables():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])

    keras_models.build_symbolically(model, (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])))

    assert [tuple(v.shape) for v in model.weights] == [(3, 1), (1,)]
    assert len(model.optimizer.variables) == 6
    assert model.get_metrics_result().keys() == {"loss", "mae"}


def test_the_layer_that_is_being_built_is_known():
    class Spy(keras.layers.Layer):
        def build(self, shape):
            self.inside = keras_names.open_layer_names()

        def call(self, x):
            return x

    spy = Spy(name="spy")
    spy(tf.zeros([1]))

    assert (list(spy.inside), keras_names.open_layer_names()) == (["spy"], [])


def test_a_datasets_stages_are_known_eagerly_and_inside_a_graph():
    def stages():
        spec = tf.TensorSpec([])
        dataset = tf.data.Dataset.from_generator(lambda: iter([1.0]), output_signature=spec)
        return tf_datasets.stages_of(dataset.repeat().batch(2))

    with tf.Graph().as_default():
        inside = stages()

    assert inside == stages()
    assert inside[:2] == ["_BatchDataset", "_RepeatDataset"]
    assert "GeneratorDataset" in inside


def test_layers_are_found_at_any_depth_with_their_own_variables():
    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input([2]), keras.Sequential([norm])])

    assert {model, norm} <= set(keras_models.layers_of(model))
    assert keras_models.own_variables(model) == []
    assert [v.name for v in keras_models.own_variables(norm)] == [v.name for v in norm.weights]


def test_each_heads_loss_has_a_metric():
    x = keras.Input([1])
    model = keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in "ab"])
    model.compile("sgd", ["mse", "mse"])
    one = tf.ones([1, 1])

    model.test_step((one, [one, one]))

    assert [metric.name for metric in keras_models.head_losses(model)] == ["a_loss", "b_loss"]


def test_the_averages_are_those_that_keras_applies():
    variable = keras.Variable(1.0)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(use_ema=True))
    optimizer.build([variable])
    ((found, average),) = keras_optimizers.averages_of(optimizer)
    average.assign(7.0)

    optimizer.finalize_variable_values([variable])

    assert (found is variable, variable.numpy()) == (True, 7.0)
    assert keras_optimizers.averages_of(keras.optimizers.SGD()) == []


def test_a_local_value_starts_at_zero_in_each_call_and_leaves_the_variable_alone():
    variable = keras.Variable(5.0)

    @tf.function
    def add_one():
        with keras_variables.held_locally(variable, tf.zeros([])):
            variable.assign_add(1.0)
            return tf.identity(variable.value)

    assert [float(x) for x in (add_one(), add_one(), variable.numpy())] == [1, 1, 5]


def test_an_optimizers_slots_are_known_for_each_variable():
    variables = [keras.Variable([1.0], name=name) for name in "ab"]
    optimizer = keras.optimizers.Adam()
    optimizer.build(variables)

    slots = keras_optimizers.slots_of(optimizer, variables[1])

    assert [slot.name for slot in slots] == ["b_momentum", "b_velocity"]


def test_adams_moments_are_known_among_its_other_slots():
    variable, optimizer = keras.Variable([1.0], name="a"), keras.optimizers.Adam(use_ema=True)
    optimizer.build([variable])

    moments = keras_optimizers.moments_of(optimizer, variable.value)

    assert [each.name for each in moments] == ["a_momentum", "a_velocity"]


def test_an_optimizer_steps_on_anothers_value_with_gradients_that_it_has_clipped_before():
    variable, other = keras.Variable([1.0]), tf.Variable([5.0])
    optimizer = keras.optimizers.SGD(1.0, clipvalue=1)
    optimizer.build([variable])

    with (
        keras_optimizers.clipped_first(optimizer, [tf.constant([9.0])]) as (clipped,),
        keras_variables.held_at(variable, other.handle, other.shape),
    ):
        optimizer.apply([3 * clipped], [variable])

    assert (variable.numpy(), other.numpy()) == (1, 2)


def test_a_variable_without_a_value_serves_keras_and_gets_gradients():
    class Sevens(handle_variable.HandleVariable):
        def whole(self):
            return tf.fill([2], 7.0)

    assert isinstance(
        handle_variable.HandleVariable(tf.TensorSpec([]), "a", trainable=True), tf.Variable
    )
    with keras_variables.making_values(
        lambda v, _: Sevens(tf.TensorSpec([2]), v.name, trainable=True)
    ):
        variable = keras.Variable("zeros", [2], "float32")

    with tf.GradientTape() as tape:
        read = variable.value.passing_back(lambda: tf.ones([2]), lambda above: [3 * above])

    assert (variable.numpy().tolist(), tape.gradient(read, variable)[0]) == ([7, 7], 3)


def test_variables_can_be_made_past_a_creator():
    with tf.variable_creator_scope(lambda *_, **__: tf.constant(0)):
        with keras_variables.plain_variables():
            plain = tf.Variable(1)
        made = tf.Variable(1)

    assert (isinstance(plain, tf.Variable), isinstance(made, tf.Variable)) == (True, False)


def test_a_finished_graph_can_be_rewired():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        old, new = tf.constant(1), tf.constant(2)
        with tf.control_dependencies([tf.debugging.Assert(False, [old])]):
            total = old + old

        tf_graphs.replace_input(total.op, old, new)
        tf_graphs.set_control_inputs(total.op, [new.op])

        assert (session.run(total), total.op.control_inputs) == (4, [new.op])


def test_an_embedding_takes_its_rows_through_the_stand_in():
    layer = keras.layers.Embedding(2, 1, embeddings_initializer="ones")

    with keras_embeddings.taking_rows(
        lambda take, x, indices, axis: 3 * take(x, indices, axis=axis)
    ):
        assert layer(tf.constant([0])).numpy().tolist() == [[3]]


def test_an_optimizer_clips_and_steps_through_the_stand_in():
    variable = keras.Variable(0.0)

    with keras_optimizers.updating(lambda update, own, grads, of: update(own, [-9 * grads[0]], of)):
        keras.optimizers.SGD(1.0, clipvalue=2).apply([tf.constant(1.0)], [variable])

    assert variable.numpy() == 2


def test_unseeded_draws_advance_the_global_generator():
    with keras_names.fresh_names():
        generator = keras_seeds.global_seed_generator()
        keras.random.normal([1])

    assert generator.state.numpy()[1] != 0


def test_the_global_generator_exists_only_once_it_is_needed():
    with keras_names.fresh_names():
        assert keras_seeds.existing_seed_generator() is None
        assert keras_seeds.global_seed_generator() is keras_seeds.existing_seed_generator()


def test_the_datasets_behind_one_are_found():
    first = tf.data.Dataset.range(3)

    assert tf_datasets.datasets_behind(first.map(tf.abs).batch(2))[-1] is first


def test_fits_own_call_of_evaluate_is_known():
    class Spy(keras.Sequential):
        def evaluate(self, *positional, **named):
            calls.append(keras_models.is_validation(named))
            return super().evaluate(*positional, **named)

    model, x, calls = Spy([keras.layers.Dense(1)]), tf.ones([2, 1]), []
    model.compile("sgd", "mse")

    model.fit(x, x, validation_data=(x, x), verbose=0)
    model.evaluate(x, x, verbose=0)

    assert calls == [True, False]


def test_functions_are_called_just_before_the_context_starts(tasks, tmp_path):
    (tmp_path / "late.py").write_text(
        "import tensorflow as tf\n"
        "from qnd.adapter import tf_context\n"
        "threads = tf.config.threading\n"
        "tf_context.before_context_starts(lambda: threads.set_inter_op_parallelism_threads(2))\n"
        "tf_context.before_context_starts(lambda: threads.set_intra_op_parallelism_threads(3))\n"
        "print(threads.get_inter_op_parallelism_threads(), tf.ones([]).numpy(), end=' ')\n"
        "print(threads.get_inter_op_parallelism_threads(), end=' ')\n"
        "print(threads.get_intra_op_parallelism_threads(), flush=True)\n"
    )

    task = tasks.start("late", script=tmp_path / "late.py")

    assert (task.wait(), task.log) == (0, "0 1.0 2 3\n")


def test_names_start_afresh_and_then_go_on():
    *_, before = (keras.layers.Dense(1).name for _ in range(2))
    with keras_names.fresh_names():
        assert keras.layers.Dense(1).name == "dense"

    assert keras.layers.Dense(1).name == f"dense_{int(before.partition('_')[2]) + 1}"


def test_what_a_py_datasets_workers_have_read_ahead_can_be_dropped():
    class Epochs(keras.utils.PyDataset):
        num_batches, epoch = 3, 0

        def __getitem__(self, number):
            read.release()
            return (tf.constant([self.epoch]),)

    read = threading.Semaphore(0)
    adapter = py_dataset_adapter.PyDatasetAdapter(data := Epochs(workers=2))
    with keras_data.dropping_unread_batches(lambda: True):
        adapter.on_epoch_begin()
        assert all(read.acquire(timeout=60) for _ in range(3))
        adapter.on_epoch_end()
    data.epoch = 1

    assert [batch[0][0] for batch in adapter.get_numpy_iterator()] == [1, 1, 1]


def test_a_generator_can_be_read_only_on_demand():
    batches = ((tf.constant([number]),) for number in range(9))
    adapter = generator_data_adapter.GeneratorDataAdapter(batches)

    with keras_data.reading_generators_ahead(False):
        dataset = adapter.get_tf_dataset()

    assert "_PrefetchDataset" in tf_datasets.stages_of(adapter.get_tf_dataset())
    assert "_PrefetchDataset" not in tf_datasets.stages_of(dataset)
    assert dataset.options().experimental_optimization.inject_prefetch is False
    assert [int(x[0]) for (x,) in dataset] == list(range(9))


def test_the_dataset_that_keras_makes_of_arrays_can_be_wrapped():
    model = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
    model.compile(loss="mae")
    x, y = tf.zeros([2, 1]), tf.constant([[1.0], [3.0]])

    with keras_data.wrapping_datasets(
        lambda data, is_ours, _: data.map(lambda x, y: (x, 2 * y)) if is_ours else data
    ):
        of_arrays = model.evaluate(x, y, verbose=0)
        of_a_dataset = model.evaluate(tf.data.Dataset.from_tensors((x, y)), verbose=0)

    assert (of_arrays, of_a_dataset) == (4, 2)


def test_a_trainer_that_is_killed_as_it_saves_a_model_leaves_files_only_to_its_supervisor(
    tasks, tmp_path
):
    program = """
import colorsys, os, keras, tensorflow as tf
from qnd.adapter import temporary_files
from qnd.keras_model import exporting
temporary_files.keep_in(os.environ["%s"])
tf.autograph.to_graph(colorsys.rgb_to_yiq)
class Dying(keras.layers.Layer):
    def save_assets(self, folder):
        os._exit(9)
exporting.save(keras.Sequential([keras.Input([1]), Dying()]), ".")
"""
    (common := tmp_path / "common").mkdir()
    (own := tmp_path / "supervisors").mkdir()
    env = {"TMPDIR": str(common), variables.HOST_FOLDER: str(own)}
    task = tasks.start("task", program % variables.HOST_FOLDER, script="-c", env=env)

    assert task.wait() == 9, task.log
    assert list(common.iterdir()) == []
    assert {"assets", "model.keras"} <= {each.name for each in own.rglob("*")}


def test_a_sum_that_waits_for_ever_can_be_aborted(tasks):
    program = """
import threading, tensorflow as tf
from qnd.distributed.all_reduce import Communicator, new_group
from qnd.adapter import tf_context
member = Communicator(new_group(), 0, 2, "/device:CPU:0")
threading.Timer(0.1, lambda: tf_context.abort_collectives()).start()
try:
    member.sum([1.0])
except tf.errors.UnavailableError:
    print("still computes", int(tf.add(1, 1)))
"""
    task = tasks.start("task", program, script="-c")

    assert (task.wait(), task.log) == (0, "still computes 2\n")


def test_readers_open_the_path_that_a_registered_function_gives(tmp_path):
    (tmp_path / "text").write_text("a\n")
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        writer.write(b"b")

    def answer(name):
        return bytes(tmp_path / name.decode())

    def path_of(name):
        return tf.raw_ops.PyFunc(input=[name], token="test", Tout=[tf.string])[0]

    tf_readers.register_function("test", answer)
    with (
        tf_readers.redirecting_readers(path_of),
        tf_readers.matching(lambda _: tf.constant(["text"])),
    ):
        datasets = [
            tf.data.TextLineDataset("text"),
            tf.data.TFRecordDataset("records"),
            tf.data.FixedLengthRecordDataset("text", 2),
            tf.data.Dataset.list_files("*.none").map(tf.io.read_file),
        ]

    assert [next(iter(each)).numpy() for each in datasets] == [b"a", b"b", b"a\n", b"a\n"]


def test_threads_stop_spinning_and_the_scripts_settings_stay(tasks, tmp_path):
    (tmp_path / "calm.py").write_text(
        "import tensorflow as tf\n"
        "from qnd.adapter import tf_context\n"
        "tf.config.threading.set_inter_op_parallelism_threads(3)\n"
        "tf_context.stop_threads_spinning()\n"
        "from tensorflow.python.eager import context\n"
        "settings = context.context().config\n"
        "print(settings.experimental.disable_thread_spinning, end=' ')\n"
        "print(settings.inter_op_parallelism_threads, tf.ones([]).numpy(), flush=True)\n"
    )

    task = tasks.start("calm", script=tmp_path / "calm.py")

    assert (task.wait(), task.log) == (0, "True 3 1.0\n")


def scaling(variable):
    """A concrete function of one argument and one capture."""
    return tf.function(lambda x: {"y": x * variable}).get_concrete_function(tf.TensorSpec([]))


def test_what_a_function_calls_is_known_at_any_depth():
    inner = tf.function(lambda x: tf.sinh(x), jit_compile=True)
    middle = tf.function(lambda x: inner(x))
    function = tf.function(lambda x: middle(x)).get_concrete_function(tf.TensorSpec([2]))

    called = tf_functions.functions_in(function).values()
    graphs = [tf_functions.graph_of(each, [[2]]) for each in called]

    assert sorted("Sinh" in {op.type for op in x.get_operations()} for x in graphs) == [False, True]
    assert "Sinh" in {node.op for node in tf_functions.operations_in(function)}
    assert tf_functions.is_compiled(inner.get_concrete_function(tf.ones([2])))
    assert not tf_functions.is_compiled(function)


def test_a_called_functions_graph_is_made_again_once_it_is_dismantled():
    inner = tf.function(lambda x: tf.sinh(x))
    function = tf.function(lambda x: inner(x)).get_concrete_function(tf.TensorSpec([2]))
    (called,) = tf_functions.functions_in(function).values()
    gone = SimpleNamespace(graph=None, cached_definition=called.cached_definition)

    graph = tf_functions.graph_of(gone, [tf.TensorShape([2])])

    assert [op.outputs[0].shape for op in graph.get_operations() if op.type == "Sinh"] == [[2]]


def test_a_function_is_called_on_flat_inputs_and_on_other_captures():
    two, three, five = tf.Variable(2.0), tf.Variable(3.0), tf.constant(5.0)
    function = scaling(two)

    inputs = tf_functions.flat_inputs(function, [], {"x": five})
    own = tf_functions.call_flat(function, [five])
    other = tf_functions.call_flat(function, [five], [three.handle])

    assert list(map(id, inputs)) == [id(five), id(two.handle)]
    assert (own, other) == ({"y": 10}, {"y": 15})
    assert tf_functions.pack_outputs(function, [five]) == {"y": 5}


def test_a_tape_follows_a_call_on_flat_inputs():
    variable = tf.Variable(2.0)
    function = scaling(variable)

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            (y,) = tf_functions.call_in_graph(function, [x, *function.captured_inputs])
        return tape.gradient(y, variable)

    assert gradient(tf.constant(5.0)) == 5


def test_a_traced_function_is_called_through_the_stand_in_or_past_it():
    def doubling(call, function, arguments, captured):
        return call(function, [2 * x for x in arguments], captured)

    variable, five = tf.Variable(2.0), tf.constant(5.0)
    function = tf.function(lambda x: x * variable)
    concrete = function.get_concrete_function(five)

    with tf_functions.calling_functions(doubling), tf.GradientTape() as tape:
        through, past = function(five), tf_functions.call_unshared(concrete, [five])

    assert (through, past, tape.gradient(past, variable)) == (20, 10, 5)


def test_a_tf_function_is_called_through_the_stand_in():
    function = tf.function(lambda x: -x)

    with tf_functions.choosing_traces(lambda _, called, x: (called, x)):
        assert function(1) == (function, 1)


def test_what_a_handle_holds_can_be_told_to_another():
    with tf.Graph().as_default():
        source, target = tf.Variable(tf.ones([3])).handle, v1.placeholder(tf.resource, [])

        tf_functions.copy_handle_data(source, target)

        assert tf.raw_ops.ReadVariableOp(resource=target, dtype=tf.float32).shape == [3]


def test_each_use_of_a_variable_is_heard_of():
    variable, used = tf.Variable([1.0]), []
    uses = variable.numpy, lambda: tf.math.sin(variable), lambda: variable.assign([2.0])

    for use in uses:
        with tf_variables.before_each_use(used.append):
            use()
        assert used.pop() is variable
        used.clear()

    assert (variable.numpy().tolist(), used) == ([2], [])


def test_a_new_trace_is_heard_of_and_operations_can_share_a_traceback():
    def trace(original, *given):
        traces.append(original(*given))
        return traces[-1]

    traces, function = [], tf.function(lambda x: tf.sin(tf.cos(x)))
    with tf_functions.tracing(trace), tf_functions.with_one_traceback():
        results = [float(function(tf.zeros([]))) for _ in range(2)]

    assert (len(traces), results) == (1, [pytest.approx(np.sin(1))] * 2)


def test_specs_come_back_from_bytes():
    spec = ({"a": tf.RaggedTensorSpec([None, None])}, tf.SparseTensorSpec([2, 3], tf.int64), None)

    assert tf_functions.decode_spec(tf_functions.encode_spec(spec)) == spec


def test_a_function_can_run_unoptimised():
    def result():
        # The optimiser folds the two constants first, and then nothing overflows.
        return float(tf.function(lambda x: x * 1e30 * 1e-30)(tf.constant(1e30)))

    with tf_functions.unoptimised():
        assert result() == np.inf

    assert result() == pytest.approx(1e30)


def test_a_new_seed_is_heard_of():
    heard = []

    with tf_functions.setting_the_seed(lambda: heard.append(v1.get_seed(1)[0])):
        keras.utils.set_random_seed(7)

    assert heard == [7]


def test_what_a_tape_would_record_of_a_call_is_known():
    variable, x = tf.Variable(2.0), tf.constant(5.0)
    function, inputs = scaling(variable), [x, variable.handle]

    assert tf_tapes.recorded_inputs(function, inputs) == ()
    with tf.GradientTape() as tape:
        assert tf_tapes.recorded_inputs(function, inputs) == (1,)
        tape.watch(x)
        assert tf_tapes.recorded_inputs(function, inputs) == (0, 1)
        with tf_tapes.paused():
            assert not tf_tapes.is_recording([x])


@pytest.mark.parametrize(
    ("persistent", "is_first_order"),
    [([], True), ([False], True), ([True], False), ([False] * 2, False)],
)
def test_whether_a_gradient_of_a_gradient_may_come_is_known(persistent, is_first_order):
    variable = tf.Variable(2.0)
    function = scaling(variable)

    with patching.together(tf.GradientTape(each) for each in persistent):
        assert tf_tapes.is_first_order([variable.handle], function) == is_first_order


def test_a_tape_takes_a_gradient_that_is_given_and_tells_when_it_passes():
    x, y, notes = tf.constant(1.0), tf.constant(2.0), []
    with tf.GradientTape() as tape:
        tape.watch(x)
        tf_tapes.record([y], [x], lambda above: [7 * above])
        same = tf_tapes.noting_gradient(y, lambda: notes.append("passed"))

    assert (same, notes) == (2, [])
    assert (tape.gradient(same, x), notes) == (7, ["passed"])


def test_each_layer_is_called_through_the_stand_in():
    def call(original, layer, *given, **named):
        calls.append((layer.name, keras_models.is_in_a_scope()))
        return original(layer, *given, **named)

    model, calls = (
        keras.Sequential([keras.Input([1]), keras.layers.Dense(1, name="b")], name="a"),
        [],
    )

    with keras_models.calling_layers(call):
        model(tf.ones([1, 1]))

    assert calls == [("a", False), ("b", True)]
    with keras.StatelessScope():
        assert keras_models.is_in_a_scope()


def test_a_layers_settings_change_with_its_attributes_and_not_with_its_calls():
    layer = keras.layers.ActivityRegularization(l2=1.0)
    layer(tf.ones([1, 1]))
    before = repr(keras_models.settings_of(layer))

    layer(tf.zeros([1, 1]))
    assert repr(keras_models.settings_of(layer)) == before
    layer.l2 = 2.0
    assert repr(keras_models.settings_of(layer)) != before


def test_the_masks_and_losses_that_a_call_leaves_can_be_read_and_set():
    layer = keras.layers.Masking(activity_regularizer=keras.regularizers.L1(1.0))
    other, output = keras.layers.Identity(), tf.zeros([1, 2, 1])

    results = keras_models.call_results(layer, layer(tf.constant([[[3.0], [0.0]]])))
    keras_models.set_call_results(other, output, *results)

    assert keras_models.mask_of(output).numpy().tolist() == [[True, False]]
    assert other.losses == [3]


def test_a_metric_is_updated_through_the_stand_in():
    metric = keras.metrics.Mean()

    with keras_models.updating_metric(metric, lambda update, value: update(10 * value)):
        metric(2.0)

    assert metric.result() == 20


def test_any_optimizer_applies_through_the_stand_in():
    def apply(original, optimizer, *given, **named):
        seen.append(optimizer)
        return original(optimizer, *given, **named)

    variable, inner, seen = keras.Variable(0.0), keras.optimizers.SGD(), []
    outer = keras.optimizers.LossScaleOptimizer(inner)

    with keras_optimizers.applying(apply):
        outer.apply([tf.constant(1.0)], [variable])

    assert seen == [outer, inner]


def test_the_number_of_replicas_is_told_by_who_asks():
    with tf_strategies.counting_replicas(lambda module: 3 if module == __name__ else 1):
        assert tf.distribute.get_strategy().num_replicas_in_sync == 3
        assert tf.nn.compute_average_loss(tf.ones([4])) == 1
