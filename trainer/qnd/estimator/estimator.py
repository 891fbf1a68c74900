"""`Estimator`: a model and its folder, with `tf.estimator`'s methods.

TensorFlow is imported inside the methods, so that `import qnd` and flag errors stay quick.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from qnd.contracts.config import RunConfig, WarmStartSettings
from qnd.contracts.engine import Engine, Hooks, InputFn
from qnd.contracts.model_function import KerasModel
from qnd.process import frameworks, logs
from qnd.process.arguments import refusing_unknown
from qnd.process.errors import UserError
from qnd.storage import paths
from qnd.training.exporters import export_version


class Estimator:
    """A model and its folder, as in `tf.estimator`. `model_fn` may come from `from_keras`."""

    @refusing_unknown
    def __init__(
        self,
        model_fn: Callable[..., Any] | KerasModel,
        model_dir: str | os.PathLike[str] | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
        warm_start_from: str | os.PathLike[str] | WarmStartSettings | None = None,
    ) -> None:
        frameworks.check()
        config = config or RunConfig()
        folders = {os.fspath(folder) for folder in (model_dir, config.model_dir) if folder}
        if len(folders) > 1:
            raise UserError(f"model_dir is {model_dir}, but config's is {config.model_dir}")
        if not folders:
            folders.add(tempfile.mkdtemp(prefix="qnd-"))
            logs.warn(f"no model_dir is given: using {min(folders)}")
        self.model_dir = folders.pop()
        paths.check_scheme(self.model_dir, "model_dir")
        self.model_fn = model_fn
        if warm_start_from is not None and not isinstance(warm_start_from, WarmStartSettings):
            warm_start_from = WarmStartSettings(warm_start_from)
        self.config = config.replace(
            model_dir=self.model_dir, warm_start=warm_start_from or config.warm_start
        )
        self.params = {} if params is None else params
        # What --checkpoint asks for, in place of the job's result.
        self.default_checkpoint: str | int | None = None

    @cached_property
    def engine(self) -> Engine:
        from qnd.runtime import startup

        startup.prepare(self.config)
        if isinstance(self.model_fn, KerasModel):
            from qnd.engines.keras.engine import KerasEngine

            return KerasEngine(self.model_fn, self.config, self.params)
        from qnd.engines.graph.engine import GraphEngine

        return GraphEngine(self.model_fn, self.config, self.params)

    def latest_checkpoint(self) -> str | None:
        """The path of the newest checkpoint, or `None`."""
        from qnd.storage.checkpoints import Checkpoints

        return Checkpoints(self.model_dir).latest()

    def eval_dir(self, name: str | None = None) -> str:
        """The folder for the events of the evaluation with this name."""
        return paths.eval_dir(self.model_dir, name)

    def get_variable_names(self) -> list[str]:
        """The names of the variables in the job's result."""
        from qnd.storage import checkpoints

        return list(checkpoints.shapes_in(self.checkpoint_to_use()))

    def get_variable_value(self, name: str) -> Any:
        """A variable's value in the job's result."""
        from qnd.storage import checkpoints

        return checkpoints.value_of(self.checkpoint_to_use(), name)

    @refusing_unknown
    def train(
        self,
        input_fn: InputFn,
        hooks: Hooks | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> "Estimator":
        """Train for `steps` more steps, to the global step `max_steps`, or to the input's end."""
        from qnd.storage.checkpoints import Checkpoints

        if steps is not None:
            if max_steps is not None:
                raise UserError("give steps or max_steps, not both")
            if len(self.config.cluster.trainers) > 1:
                raise UserError("several tasks share one global step: give max_steps, not steps")
            max_steps = (Checkpoints(self.model_dir).newest_whole_step() or 0) + steps
        if self.engine.only_serves:
            self.engine.serve()
        else:
            self.take_steps(input_fn, max_steps, hooks)
        return self

    @refusing_unknown
    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Hooks | None = None,
        checkpoint_path: str | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """The metrics, `loss` and `global_step` of a checkpoint, by default the job's result."""
        from qnd.training.evaluation import Evaluation

        checkpoint = self.checkpoint_to_use(checkpoint_path)
        # For a point at an earlier step, TensorBoard would drop the rest of training's curve.
        spoils_curve = not (checkpoint_path or name) and checkpoint != self.latest_checkpoint()
        folder = None if spoils_curve else self.eval_dir(name)
        evaluation = Evaluation(
            self.engine, input_fn, folder=folder, steps=steps, hooks=hooks or ()
        )
        with closing(evaluation):
            return evaluation.run(checkpoint)

    @refusing_unknown
    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | str | None = None,
        hooks: Hooks | None = None,
        checkpoint_path: str | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Predictions in the input's order, as NumPy values."""
        from qnd.inputs.bad_files import naming_bad_files
        from qnd.runtime.predictions import each_example, select

        checkpoint = self.checkpoint_to_use(checkpoint_path)
        with naming_bad_files(input_fn):
            for batch in self.engine.predict(input_fn, checkpoint, hooks or ()):
                wanted = select(batch, predict_keys)
                yield from each_example(wanted) if yield_single_examples else [wanted]

    @refusing_unknown
    def export_saved_model(
        self,
        export_dir_base: str | os.PathLike[str],
        serving_input_receiver_fn: InputFn | None = None,
        *,
        checkpoint_path: str | None = None,
    ) -> bytes:
        """Write a SavedModel to a new numbered folder. Returns its path as `tf.estimator` did."""
        base, checkpoint = os.fspath(export_dir_base), self.checkpoint_to_use(checkpoint_path)
        return os.fsencode(export_version(self.engine, base, checkpoint, serving_input_receiver_fn))

    def take_steps(
        self,
        input_fn: InputFn,
        until: int | None,
        hooks: Hooks | None,
        exports: Sequence[Callable[[str], None]] = (),
        **options: Any,
    ) -> None:
        from qnd.storage import files
        from qnd.training import leader_options, loop

        def save_model(checkpoint: str) -> None:
            with files.writing(os.path.join(self.model_dir, "model.keras")):
                self.engine.save_model(self.model_dir, checkpoint)

        leading = leader_options.LeaderOptions(exports=[save_model, *exports], **options)
        loop.train(self.engine, input_fn, self.config, leading, until=until, hooks=hooks or ())

    def checkpoint_to_use(self, given: str | None = None) -> str:
        from qnd.storage import eval_history

        return given or eval_history.choose_checkpoint(self.model_dir, self.default_checkpoint)
