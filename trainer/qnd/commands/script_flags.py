"""The flags that the script declares with argparse, which qnd must neither refuse nor read."""

import argparse
import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from qnd.commands import argv
from qnd.process import user_modules


class ScriptFlags:
    def __init__(self, parsers: Iterable[argparse.ArgumentParser]) -> None:
        self._options: dict[str, argparse.Action] = {}
        self._abbreviated: dict[str, argparse.Action] = {}
        self._positionals: dict[str, argparse.Action] = {}
        self._reads_files = False
        for parser in _with_subparsers(parsers):
            self._reads_files |= bool(parser.fromfile_prefix_chars)
            for action in parser._actions:
                if isinstance(action, argparse._HelpAction):
                    continue
                if not action.option_strings:
                    self._positionals.setdefault(action.dest, action)
                for name in action.option_strings:
                    if self._options.setdefault(name, action) is action and parser.allow_abbrev:
                        self._abbreviated[name] = action

    @classmethod
    def of_script(cls, heard: Iterable[argparse.ArgumentParser]) -> Self:
        """`heard` have parsed the command line. Others did so before qnd loaded, or will later."""
        held = [
            value
            for module in user_modules.own_modules()
            for value in list(vars(module).values())
            if issubclass(type(value), argparse.ArgumentParser)
        ]
        return cls([*heard, *held, _written_in_main()])

    def __bool__(self) -> bool:
        return bool(self._options or self._positionals)

    @property
    def names(self) -> set[str]:
        return set(self._options)

    @property
    def takes_remainder(self) -> bool:
        return any(action.nargs == argparse.REMAINDER for action in self._positionals.values())

    def unknown(self, given: Sequence[str]) -> list[str]:
        rest = argv.partition(given, argv.match_flags(given, self._find))[1]
        if self._positionals or self._reads_files:
            options_end = [*rest, "--"].index("--")
            return list(filter(argv.is_option, rest[:options_end]))
        return rest

    def format_help(self) -> str:
        formatter = argparse.HelpFormatter("")
        formatter.start_section("the script's own arguments")
        actions = {id(each): each for each in (self._positionals | self._options).values()}
        formatter.add_arguments(actions.values())
        formatter.end_section()
        return formatter.format_help()

    def _find(self, name: str) -> argparse.Action | None:
        longer = (action for full, action in self._abbreviated.items() if full.startswith(name))
        # The last is for -vv and -n3.
        return self._options.get(name) or next(longer, None) or self._options.get(name[:2])


def _with_subparsers(
    parsers: Iterable[argparse.ArgumentParser],
) -> Iterator[argparse.ArgumentParser]:
    for parser in parsers:
        yield parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                yield from _with_subparsers(action.choices.values())


def _written_in_main() -> argparse.ArgumentParser:
    """Stands in for a parser that a function of the script has dropped, or has yet to make."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, conflict_handler="resolve")
    for _, call in user_modules.calls(sys.modules["__main__"], "add_argument"):
        names = [name for name in map(_text, call.args) if name]
        about = {keyword.arg: _text(keyword.value) for keyword in call.keywords}.get("help")
        if len(names) == 1 or (names and all(map(argv.is_option, names))):
            parser.add_argument(*names, nargs="*", help=about and about.replace("%", "%%"))
    return parser


def _text(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
