"""A script's top-level constants: finds them, and gives them other values."""

import ast
import keyword
import re
import symtable
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from qnd_api import notebooks
from qnd_api.errors import Error

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_NO_LITERAL = (SyntaxError, TypeError, ValueError, MemoryError, RecursionError)
_UNKNOWN = object()
_LISTED = 12

Statement = ast.Assign | ast.AnnAssign


class Constants:
    def __init__(self, name: str, source: str | bytes) -> None:
        self._name = name
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = _AsPlainPython().visit(ast.parse(source))
                self._table = symtable.symtable(ast.unparse(self._tree), name, "exec")
        except (SyntaxError, ValueError, RecursionError) as error:
            raise Error(f"{name} is not valid Python: {error}") from None
        self._values: dict[str, list[ast.expr | None]] = {}
        for statement in _statements(self._tree):
            for target, value in _bindings(statement):
                self._values.setdefault(target.id, []).append(value)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def describe(self) -> str:
        """For a user who has named none of them."""
        names = [
            name
            for name, values in self._values.items()
            if isinstance(_literal(values[0]), int | float | str | list | tuple)
        ]
        more = ", ..." * (len(names) > _LISTED)
        found = f"the top-level constants {', '.join(names[:_LISTED])}{more}"
        return f"{self._name} has {found if names else 'no top-level constant'}"

    def check(self, name: str, text: str) -> int:
        """Raises unless this value would take effect. Returns how many assignments it replaces."""
        if name not in self:
            raise Error(f"there is no constant {name} to set: {self.describe()}")
        targets = (n.target for n in _top_level(self._tree) if isinstance(n, ast.For))
        if any(name in _names(target) for target in targets):
            raise Error(f"{self._name} also loops over {name}: give the loop another name")
        if not (_is_read(self._table, name) or _is_read(self._table, "globals")):
            raise Error(
                f"{self._name} assigns {name} and never reads it, so another value would change"
                f" nothing: use {name} where the script needs it"
            )
        for old in self._values[name]:
            value_of(name, text, old)
        return len(self._values[name])


class _AsPlainPython(ast.NodeTransformer):
    """Shows the code that a notebook's magics hide in strings."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        return ast.Pass()  # Any cell may import from __future__.

    def visit_Expr(self, node: ast.Expr) -> Any:
        match node.value:
            case ast.Call(
                ast.Attribute(attr="run_cell_magic"),
                [ast.Constant(magic), _, ast.Constant(str(body))],
            ) if magic in notebooks.PYTHON_MAGICS:
                return self.visit(notebooks.tree_of(body)).body or ast.Pass()
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        if ast.unparse(node.func).startswith("get_ipython()."):
            words = re.findall(r"[A-Za-z_]\w*", ast.unparse(node))
            return ast.List([ast.Name(w) for w in words if not keyword.iskeyword(w)])
        return self.generic_visit(node)


def replace(tree: ast.Module, given: Mapping[str, str]) -> ast.Module:
    """All lines keep their numbers."""

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, _SCOPES):
                return node
            if not isinstance(node, Statement):
                return self.generic_visit(node)
            bindings = _bindings(node)
            added = [
                ast.copy_location(_assign(target.id, value_of(target.id, text, old)), node)
                for target, old in bindings
                if (text := given.get(target.id)) is not None
            ]
            # The others of `a, b = 1, 2` or of `a = b = 1` keep their values.
            is_alone = len(added) == 1 and _targets(node) == [bindings[0][0]]
            return added if is_alone else [node, *added]

    Replacer().visit(tree)
    return ast.fix_missing_locations(tree)


def value_of(name: str, text: str, old: ast.expr | None) -> Any:
    """As Python would read the text, and of the kind that the script's own value is."""
    before, value = _literal(old), _literal(text.strip())
    if value is None:
        return None
    if isinstance(before, str):
        return value if isinstance(value, str) else text
    if value is _UNKNOWN:
        value = {"true": True, "false": False}.get(text.strip().lower(), _UNKNOWN)
    if value is _UNKNOWN:
        with suppress(ValueError):  # Such as 08.
            value = int(text)
    if isinstance(before, float) and type(value) is int:
        return float(value)
    if type(before) is int and isinstance(value, float) and "e" in text and value.is_integer():
        return int(value)
    if value is _UNKNOWN and before not in (None, _UNKNOWN):
        raise Error(f"{name} is {before!r:.40} in the script, and {text!r} is no Python value")
    return text if value is _UNKNOWN else value


def _assign(name: str, value: Any) -> ast.Assign:
    text = repr(value)
    return ast.Assign([ast.Name(name, ast.Store())], _unplaced(ast.parse(text, mode="eval").body))


def _unplaced(expression: ast.expr) -> ast.expr:
    for node in ast.walk(expression):
        for place in ("lineno", "col_offset", "end_lineno", "end_col_offset"):
            vars(node).pop(place, None)
    return expression


def _literal(source: ast.expr | str | None) -> Any:
    with suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
        return _UNKNOWN if source is None else ast.literal_eval(source)
    return _UNKNOWN


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    """Also within `if`, `with` and `try`."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*_SCOPES, ast.expr)):
            yield child
            yield from _top_level(child)


def _statements(tree: ast.AST) -> Iterator[Statement]:
    return (node for node in _top_level(tree) if isinstance(node, Statement))


def _targets(statement: Statement) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else [statement.target]


def _bindings(statement: Statement) -> list[tuple[ast.Name, ast.expr | None]]:
    """Each name with its value, if that is written out. `rate = rate / 10` is none."""
    if statement.value is None:
        return []
    found: list[tuple[ast.Name, ast.expr | None]] = []
    pending: list[tuple[ast.expr, ast.expr | None]]
    pending = [(target, statement.value) for target in _targets(statement)]
    for target, value in pending:
        if isinstance(target, ast.Name):
            found.append((target, value))
        elif isinstance(target, ast.Tuple | ast.List):
            parts = value.elts if isinstance(value, ast.Tuple | ast.List) else []
            is_paired = len(parts) == len(target.elts)
            pending += (
                (each, parts[at] if is_paired else None) for at, each in enumerate(target.elts)
            )
    return [(name, value) for name, value in found if name.id not in _names(statement.value)]


def _names(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _is_read(table: symtable.SymbolTable, name: str) -> bool:
    """A function's parameter of the same name is another variable."""
    if name in table.get_identifiers():
        symbol = table.lookup(name)
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "module"):
            return True
    return any(_is_read(child, name) for child in table.get_children())
