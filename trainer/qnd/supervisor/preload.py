"""TensorFlow, Keras and all that they need: loaded, but hidden until a program imports them.

So a script that first sets a variable which they read as they load can still be noticed.
"""

import atexit
import gc
import importlib
import importlib.machinery
import os
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from qnd.process import main_module, quiet
from qnd.supervisor import environment

_FRAMEWORKS = ("tensorflow", "keras")


class PreloadedLibraries:
    """Also the finder that hands them out."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.folder = os.getcwd()
        before = {_package_of(name) for name in sys.modules}
        atexit.register(self._abandon)  # Before the libraries' own handlers, so after them.
        gc.disable()
        self.are_loaded = _load()
        # The collector would touch every object, and so copy the server's memory into each child.
        gc.freeze()
        gc.enable()
        self._own_variables = dict(os.environ.items() - self.environment.items())
        self.packages = {_package_of(name) for name in sys.modules} - before
        installed = {name for name in self.packages - sys.stdlib_module_names if _find(name)}
        self._hidden = {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if _package_of(name) in installed
        }
        self._names = list(self._hidden)

    def _abandon(self) -> None:
        """Spare the libraries Python's last clean-up, which would copy most of their memory."""
        main_module.keep_for_clean_up()
        for name in self._names:
            sys.modules.pop(name, None)

    def offer(self, otherwise: Callable[[], None]) -> None:
        """In a child. `otherwise` is called at an import that would load something else."""
        self._otherwise = otherwise
        tempfile.tempdir = None
        sys.meta_path.insert(0, self)

    def show(self, *, frameworks: bool = True) -> None:
        """NumPy may be imported first, and a variable of TensorFlow's be set after that."""
        is_first = "numpy" in self._hidden
        for name in list(self._hidden):
            if frameworks or _package_of(name) not in _FRAMEWORKS:
                sys.modules[name] = self._hidden.pop(name)
        if is_first:
            # Python's own generator does this at a fork, and TensorFlow's has not been used.
            sys.modules["numpy"].random.seed()
        if frameworks and self in sys.meta_path:
            sys.meta_path.remove(self)
            os.environ.update(self._own_variables)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._hidden or not (spec := _find(name)):
            return None
        # One of its own, since `import qnd` wraps the method of TensorFlow's loader.
        spec.loader = SimpleNamespace(create_module=self._check, exec_module=self._hand_out)
        return spec

    def _check(self, spec: Any) -> None:
        is_same = spec.origin == getattr(self._hidden[spec.name].__spec__, "origin", None)
        if not (is_same and environment.libraries_agree(os.environ, self.environment)):
            self._otherwise()

    def _hand_out(self, module: ModuleType) -> None:
        self.show(frameworks=module.__name__ in _FRAMEWORKS)


def _load() -> bool:
    try:
        with quiet.filtering_stderr():
            for name in _FRAMEWORKS:
                importlib.import_module(name)
    except Exception:  # Each program then starts afresh, and meets the error itself.
        return False
    return True


def _find(name: str) -> Any:
    return None if "." in name else importlib.machinery.PathFinder.find_spec(name)


def _package_of(name: str) -> str:
    return name.partition(".")[0]
