"""A variable that only has a handle. Import this where it is used: its base class is private."""

from collections.abc import Callable
from typing import Any

from qnd.adapter.capability import reporting_missing
from qnd.adapter.keras_variables import new_handle

with reporting_missing("split a table over the ps"):
    from tensorflow.python.eager import record
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, variable_accessed


class HandleVariable(BaseResourceVariable):  # type: ignore[misc]
    """A variable with no value of its own. A subclass says what reading it gives."""

    @classmethod
    def _variable_call(cls, *arguments: Any, **named: Any) -> None:
        """Or calling the class would make an ordinary variable."""

    def __init__(self, spec: Any, name: str, *, trainable: bool) -> None:
        names = {"unique_id": f"{name}_{id(self)}", "handle_name": name}
        super().__init__(trainable, spec.shape, spec.dtype, new_handle(spec), **names)

    def whole(self) -> Any:
        raise NotImplementedError

    def _read_variable_op(self, no_copy: bool = False) -> Any:
        return self.whole()

    def passing_back(self, read: Callable[[], Any], gradient: Callable[[Any], Any]) -> Any:
        """What `read` gives, which a tape takes for a read of this variable."""
        with record.stop_recording():
            value = read()
        variable_accessed(self)
        record.record_operation("Read", [value], [self.handle], gradient)
        return value
