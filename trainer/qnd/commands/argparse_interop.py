"""Has the script's own argparse pass over qnd's flags, which it would refuse or misread.

argparse has no hook for that, and a script often parses before it calls `def_run`, so importing
qnd wraps the methods that parse. They differ only for the command line of a script with a command.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from qnd.adapter import argparse_hooks
from qnd.commands import argv, definitions, flags
from qnd.commands.script_flags import ScriptFlags
from qnd.process import notebook, user_modules

# Its methods call each other, and those of subparsers.
_is_parsing = ContextVar("is_parsing", default=False)


def share_command_line() -> None:
    argparse_hooks.parse_with(_parse)


def _parse(
    method: Callable[..., Any],
    parser: argparse.ArgumentParser,
    args: Any = None,
    namespace: Any = None,
) -> Any:
    if _is_parsing.get() or isinstance(parser, flags.Parser):
        return method(parser, args, namespace)
    command_line = notebook.command_line()
    given = command_line if args is None else list(args)
    is_command_line = args is None or (given and all(word in command_line for word in given))
    commands = _commands() if is_command_line else []
    token = _is_parsing.set(True)
    try:
        if not (commands or (is_command_line and flags.declared_by_qnd())):
            return method(parser, args if args is None else given, namespace)
        ours = flags.parser_beside(parser, commands)
        # A script that asks for the remainder may mean to hand it to qnd.
        wants_all = ScriptFlags([parser]).takes_remainder
        claimed = [False] * len(given) if wants_all else ours.claim(given)
        with _adding_help(ours, given):
            return _parse_unclaimed(given, claimed, lambda own: method(parser, own, namespace))
    finally:
        _is_parsing.reset(token)


def _commands() -> list[Callable[[], object]]:
    """The `def_*` functions that the script's source calls, perhaps only later."""
    names = [name for name in vars(definitions) if name.startswith("def_")]
    called = {
        name
        for module in user_modules.own_modules()
        for name, _ in user_modules.calls(module, *names)
    }
    return [getattr(definitions, name) for name in names if name in called]


@contextmanager
def _adding_help(ours: flags.Parser, given: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except SystemExit as exit_:
        if not exit_.code and {"-h", "--help"} & set(given):
            print(f"\n{ours.format_flags()}", end="")
        raise


def _parse_unclaimed(
    given: Sequence[str], claimed: Sequence[bool], parse: Callable[[list[str]], Any]
) -> Any:
    ours, theirs = argv.partition(given, claimed)
    result = parse(theirs)
    if isinstance(result, tuple):
        return result[0], _put_back(given, claimed, left=result[1])
    flags.note_passed_over(ours)
    return result


def _put_back(given: Sequence[str], claimed: Sequence[bool], *, left: Sequence[str]) -> list[str]:
    """A script may pass on what its parser left, so qnd's flags must be in it, in their places."""
    merged, pending = [], list(left)
    for word, is_ours in zip(given, claimed, strict=True):
        if is_ours:
            merged.append(word)
        elif pending and word == pending[0]:
            merged.append(pending.pop(0))
    return merged + pending
