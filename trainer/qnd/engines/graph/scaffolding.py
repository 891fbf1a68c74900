"""What a model function's `Scaffold` replaces, in the order of `tf.estimator`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.process import logs
from qnd.process.errors import UserError
from qnd.runtime import operations

v1 = tf.compat.v1

_MAX_NAMED = 5


class Scaffolding:
    def __init__(self, given: Any, *, has_ps: bool) -> None:
        """In the model's graph, once the model function has returned."""
        if not isinstance(given, v1.train.Scaffold | None):
            raise UserError(f"scaffold must be a qnd.Scaffold, not {type(given).__name__}")
        self._graph, self.is_given = v1.get_default_graph(), given is not None
        self._given = given or v1.train.Scaffold()
        self.saver, self.summary_op = self._given.saver, self._given.summary_op
        self.local_init_op = self._given.local_init_op
        if not isinstance(self.saver, v1.train.Saver | None):
            raise UserError(
                f"a scaffold's saver must be a tf.compat.v1.train.Saver: {self.saver!r}"
            )
        if self.saver and self.saver.saver_def.sharded and has_ps:
            raise UserError("no ps sees the output folder, so give the saver sharded=False")
        self._ready_op = self._given.ready_op
        if given and self._ready_op is None:
            self._ready_op = v1.report_uninitialized_variables()

    def initialize(self, session: Any, default: Any) -> None:
        own = self._given.init_op
        session.run(default if own is None else own, self._given.init_feed_dict)

    def call_init_fn(self, session: Any, saver: Any) -> None:
        """After `initialize`, and after any warm start."""
        if init_fn := v1.train.Scaffold(saver=saver, copy_from_scaffold=self._given).init_fn:
            with self._graph.as_default():
                init_fn(session)

    def initialize_locals(self, session: Any) -> None:
        """Only with a `local_init_op`."""
        _check(session, self._given.ready_for_local_init_op, "for its local_init_op")
        session.run(self.local_init_op, self._given.local_init_feed_dict)

    def check_ready(self, session: Any) -> None:
        _check(session, self._ready_op, "to run")

    def restored_shapes(self) -> Iterator[tuple[str, Any]]:
        """What its saver reads into whole variables, by the names in a checkpoint."""
        restore = self._graph.as_graph_element(self.saver.saver_def.restore_op_name)
        for op in (each for each in operations.ancestors(restore) if each.type == "RestoreV2"):
            names, slices = map(tf.get_static_value, op.inputs[1:])
            for name, part, value in zip(names, slices, op.outputs, strict=True):
                while (user := value.consumers()[0]).type == "Identity":
                    value = user.outputs[0]
                target = user.inputs[0].op
                if not part and target.type in ("VarHandleOp", "VariableV2"):
                    yield name.decode(), tf.TensorShape(target.get_attr("shape"))


def _check(session: Any, ready_op: Any, purpose: str) -> None:
    """It gives the names of what is not ready."""
    if ready_op is not None and (found := session.run(ready_op)) is not None and np.size(found):
        names = [x.decode() if isinstance(x, bytes) else str(x) for x in np.ravel(found)]
        raise UserError(
            f"the model is not ready {purpose}, for lack of {logs.listed(names, _MAX_NAMED)}: "
            "have the scaffold's saver, init_op, init_fn or local_init_op give each a value"
        )
