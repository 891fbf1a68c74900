"""In a child: runs a command as `python` would, or else has a fresh process take its place."""

import functools
import io
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from qnd.process import main_module
from qnd.supervisor import environment
from qnd.supervisor.fork_server import Request
from qnd.supervisor.preload import PreloadedLibraries
from qnd_api import assignments

# As in a shell.
_CANNOT_RUN = 127


def run(request: Request, libraries: PreloadedLibraries) -> None:
    if not _can_run_here(request, libraries):
        # Python ignores them, and would pass that on.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        _start_afresh(request)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.env)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.write_through:
        sys.stdout.reconfigure(line_buffering=os.isatty(1))
    sys.orig_argv = request.argv
    if not sys.flags.safe_path:
        sys.path.insert(0, "" if request.argv[1] == "-c" else _folder_of(request))
    # Copies, since the script may have redirected its streams by the time that it starts over.
    libraries.offer(functools.partial(_start_afresh, request, [os.dup(n) for n in range(3)]))
    try:
        _run_as_main(request.argv[1:])
    except BaseException:
        main_module.hide_own_frames()
        raise
    finally:
        # Their exit handlers are about to run.
        libraries.show()


def _can_run_here(request: Request, libraries: PreloadedLibraries) -> bool:
    argv, env = request.argv, request.env
    if not (libraries.are_loaded and os.path.isdir(request.cwd) and _is_this_python(request)):
        return False
    if not environment.processes_agree(env, libraries.environment):
        return False
    paths = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    if request.cwd != libraries.folder and not all(map(os.path.isabs, paths)):
        return False
    try:
        match argv[1:]:
            case ["-m", assignments.RUNNER, script, *_] if script.endswith(".py"):
                source = Path(request.cwd, script).read_text(errors="replace")
            case ["-m", _, *_]:
                source = ""
            case ["-c", source, *_]:
                pass
            case [script, *_] if script.endswith(".py") and not script.startswith("-"):
                source = Path(request.cwd, script).read_text(errors="replace")
            case _:
                return False
        folder = Path(_folder_of(request))
        # A file of the user's would have stood in for a module that is loaded already.
        is_shadowed = any(
            name.endswith(".py") or (folder / name / "__init__.py").exists()
            for name in os.listdir(folder)
            if name.removesuffix(".py") in libraries.packages
        )
    except OSError:
        return False
    return not (is_shadowed or environment.may_be_changed_by(source, env))


def _is_this_python(request: Request) -> bool:
    name = request.argv[0]
    path = request.env.get("PATH", os.defpath)
    found = shutil.which(os.path.join(request.cwd, name) if os.sep in name else name, path=path)
    # The same file in another folder is another virtual environment.
    return found is not None and all(
        os.path.samefile(part(found), part(sys.executable)) for part in (str, os.path.dirname)
    )


def _folder_of(request: Request) -> str:
    """Where Python looks first for a module."""
    if request.argv[1] in ("-m", "-c"):
        return os.path.realpath(request.cwd)
    return os.path.dirname(os.path.realpath(os.path.join(request.cwd, request.argv[1])))


def _run_as_main(words: Sequence[str]) -> None:
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        main_module.run_module(words[1])
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        main_module.run_text(words[1])
    else:
        sys.argv = list(words)
        main_module.run_path(os.path.join(os.getcwd(), words[0]))


def _start_afresh(request: Request, stdio: Sequence[int] = ()) -> NoReturn:
    try:
        for number, stream in enumerate(stdio):
            os.dup2(stream, number)
        os.chdir(request.cwd)
        os.execvpe(request.argv[0], request.argv, request.env)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        os.write(2, os.fsencode(f"cannot run {request.argv[0]} in {request.cwd}: {why}\n"))
        os._exit(_CANNOT_RUN)
