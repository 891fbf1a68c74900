"""A notebook as a program: its code cells, and the packages that they install."""

import ast
import re
import shlex
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qnd_api.errors import Error

SUFFIX = ".ipynb"
# Cell magics whose body is for a shell, and those whose body is Python.
SHELL_MAGICS = ("bash", "sh", "shell", "sx", "system", "!")
PYTHON_MAGICS = ("capture", "time", "timeit", "prun")

_PIP = re.compile(
    r"(?:^|(?<=[;&|(]))[ \t]*(?:sudo +)?(?:(?:\S*/)?pip[\d.]*|\S+ +-m +pip|uv +pip) +(?:-\S+ +)*"
    r"(?P<verb>install|uninstall)\b"
    # Up to a comment, a redirection or the next command.
    r"""(?P<words>(?:\\\n|"[^"]*"|'[^']*'|(?! #| \d>)[^;&|<>()\n])*)""",
    re.MULTILINE,
)
# All lines become one `pip install`, in a folder of its own, beside the image's packages.
_NEEDLESS = re.compile(
    r"-[qUv]+|--(quiet|upgrade|user|system|force-reinstall|break-system-packages|no-cache-dir)"
)
# Modules that talk to a host's own page, with the way out.
_HOSTED = {
    "google.colab": "Colab: give the job its data with --data, its secrets with --env-from-secret,"
    " and fetch its files with `qnd pull`",
    "kaggle_secrets": "Kaggle: give the job its secrets with --env-from-secret",
    "kaggle_datasets": "Kaggle: give the job its data with --data",
}


@dataclass(frozen=True)
class Cell:
    notebook: str
    # As Jupyter numbers it after "Restart and run all".
    number: int
    text: str
    may_raise: bool

    def __str__(self) -> str:
        return f"{self.notebook}, cell {self.number}"

    @property
    def python(self) -> str:
        return _as_python(self.text)

    @property
    def tree(self) -> ast.Module:
        """With the cell's own line numbers. Empty if it is no Python."""
        return ast.increment_lineno(tree_of(self.text), self.lines_before(self.text))

    def lines_before(self, part: str) -> int:
        """IPython drops the lines before a cell's code, or before a cell magic's body."""
        return self.text[: max(0, self.text.find(part.strip()))].count("\n")


def is_notebook(path: str | Path) -> bool:
    return Path(path).suffix == SUFFIX


def _parse(path: Path) -> Any:
    import nbformat

    try:
        # Hosts save cells without the ids that nbformat warns of.
        with warnings.catch_warnings(action="ignore"):
            read = nbformat.reader.reads(path.read_bytes())
            notebook = nbformat.convert(read, 4)
        for each in notebook.cells:
            if each.cell_type not in ("code", "markdown", "raw"):
                raise ValueError(f"a cell has the type {each.cell_type!r}")
        return notebook
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # nbformat has no one error for what is no notebook.
        cause = error.__cause__ or error
        raise Error(
            f"{path} is not a notebook ({str(cause).splitlines()[0][:100]}): "
            "open it in Jupyter, and save it again"
        ) from None


def read_cells(path: Path) -> list[Cell]:
    notebook = _parse(path)
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if not language.lower().startswith("python"):
        raise Error(f"{path} is a notebook in {language}, and qnd runs only Python")
    cells: list[Cell] = []
    for each in notebook.cells:
        tags, text = each.metadata.get("tags", ()), each.get("source", "").replace("\r\n", "\n")
        if each.cell_type == "code" and text.strip() and "skip-execution" not in tags:
            cells.append(Cell(path.name, len(cells) + 1, text, "raises-exception" in tags))
    if not cells:
        raise Error(f"{path} has no code cell: save it, or give another notebook")
    for cell in cells:
        _refuse_hosted_imports(cell)
    return cells


def source_of(cells: Iterable[Cell]) -> bytes:
    """As one script, in which a notebook's outputs and text have no part."""
    return "".join(cell.python for cell in cells).encode(errors="backslashreplace")


def without_outputs(path: Path) -> bytes:
    """They may be large, or private, and a job makes its own."""
    import nbformat

    notebook = _parse(path)
    notebook.metadata.pop("widgets", None)
    for each in notebook.cells:
        each.pop("attachments", None)
        # nbformat makes one up where it is missing, and the same notebook must give the same bytes.
        each.pop("id", None)
        if each.cell_type == "code":
            each.update(outputs=[], execution_count=None)
    notebook.nbformat_minor = min(notebook.get("nbformat_minor", 0), 4)
    return str(nbformat.v4.writes(notebook)).encode(errors="backslashreplace")


def _refuse_hosted_imports(cell: Cell) -> None:
    """Now, and not after the training. An import in a `try` or an `if` may never fail."""
    for node in cell.tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if advice := hosted_advice(package + alias.name):
                    raise Error(f"{cell}, line {node.lineno}: {advice}")


def hosted_advice(module: str) -> str | None:
    for name, advice in _HOSTED.items():
        if f"{module}.".startswith(f"{name}."):
            return f"{name} works only in {advice}"
    return None


def requirements(cells: list[Cell]) -> tuple[list[str], list[str]]:
    """The arguments of all their `pip install` lines, and warnings."""
    found: list[str] = []
    notes = []
    for cell in cells:
        for match in (m for text in _commands(cell.text) for m in _PIP.finditer(text)):
            words = match["words"].replace("\\\n", " ")
            if match["verb"] == "uninstall" or re.search(r"[{$`]", words):
                way_out = "name the packages that it needs with --requirements"
                notes.append(f"{cell}: `{match[0].strip()}` is left out: {way_out}")
                continue
            try:
                found += (word for word in shlex.split(words) if not _NEEDLESS.fullmatch(word))
            except ValueError as error:
                raise Error(f"{cell}: cannot read `{match[0].strip()}`: {error}") from None
    return found, notes


def without_installs(command: str) -> str:
    """A job has its packages before it starts, and must not change the Python that runs it."""
    return _PIP.sub(" true", command)


def _commands(text: str) -> Iterator[str]:
    """What a cell gives to a shell."""
    if text.strip().startswith("pip ") and "\n" not in text.strip():  # IPython reads it as `%pip`.
        yield text
    calls = (node for node in ast.walk(tree_of(text)) if isinstance(node, ast.Call))
    for call in sorted(calls, key=lambda node: node.lineno):
        owner, _, method = ast.unparse(call.func).rpartition(".")
        words = [str(each.value) for each in call.args if isinstance(each, ast.Constant)]
        match [method, *words] if owner == "get_ipython()" else []:
            case ["system" | "getoutput", command]:
                yield command
            case ["run_line_magic", "pip" | "uv" as name, line]:
                yield f"{name} {line}"
            case ["run_cell_magic", name, _, body] if name in SHELL_MAGICS:
                yield body
            case ["run_cell_magic", name, _, body] if name in PYTHON_MAGICS:
                yield from _commands(body)


def _as_python(text: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        return str(TransformerManager().transform_cell(text))
    except SyntaxError:  # Running it will say where.
        return ""


def tree_of(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_as_python(text))
    except (SyntaxError, ValueError):
        return ast.Module([], [])
