"""`Estimator`: a model function and its folder, with `tf.estimator`'s methods.

TensorFlow is imported inside the methods, so that `import qnd` and flag errors stay quick.
"""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from qnd import logs, paths
from qnd.config import RunConfig
from qnd.engine import Engine, InputFn
from qnd.errors import UserError


class Estimator:
    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: str | os.PathLike[str] | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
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
        self.config = config.replace(model_dir=self.model_dir)
        self.params = dict(params or {})

    @cached_property
    def engine(self) -> Engine:
        from qnd.graph.engine import GraphEngine

        return GraphEngine(self.model_fn, self.config, self.params)

    def latest_checkpoint(self) -> str | None:
        from qnd.checkpoints import Checkpoints

        return Checkpoints(self.model_dir).latest()

    def train(
        self, input_fn: InputFn, *, steps: int | None = None, max_steps: int | None = None
    ) -> "Estimator":
        """Train for `steps` more steps, to the global step `max_steps`, or to the input's end."""
        from qnd import loop
        from qnd.checkpoints import Checkpoints

        if steps is not None:
            if max_steps is not None:
                raise UserError("give steps or max_steps, not both")
            if len(self.config.cluster.trainers) > 1:
                raise UserError("several tasks share one global step: give max_steps, not steps")
            max_steps = max(Checkpoints(self.model_dir).steps(), default=0) + steps
        loop.train(self.engine, input_fn, self.config, until=max_steps)
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        *,
        checkpoint_path: str | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """The metrics, `loss` and `global_step` of a checkpoint, by default the newest."""
        from qnd.evaluation import Evaluation

        checkpoint = checkpoint_path or self.latest_checkpoint()
        if checkpoint is None:
            raise UserError(f"{self.model_dir} holds no checkpoint to evaluate: train first")
        with closing(
            Evaluation(self.engine, input_fn, model_dir=self.model_dir, steps=steps, name=name)
        ) as evaluation:
            return evaluation.run(checkpoint)
