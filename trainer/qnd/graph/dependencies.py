"""Questions about what an operation depends on."""

from typing import Any

ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})


def ancestors(op: Any) -> set[Any]:
    """The operation, and all that run when it does."""
    found, pending = {op}, [op]
    while pending:
        current = pending.pop()
        for parent in (*(tensor.op for tensor in current.inputs), *current.control_inputs):
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found
