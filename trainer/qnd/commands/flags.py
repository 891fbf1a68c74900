"""Command-line flags, declared anywhere and parsed when first read."""

import argparse
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from qnd.commands import argv
from qnd.commands.script_flags import ScriptFlags
from qnd.process import exits, notebook
from qnd.process.errors import UsageError
from qnd.script import unread


@dataclass(frozen=True)
class _Declaration:
    name: str
    aliases: tuple[str, ...]
    options: Mapping[str, Any]
    is_qnds: bool = field(default=True, compare=False)

    @property
    def spellings(self) -> set[str]:
        return {f"--{self.name}", *self.aliases}

    @property
    def attribute(self) -> str:
        return str(self.options.get("dest", self.name.replace("-", "_")))

    def clash_with(self, other: "_Declaration") -> str | None:
        """The spelling that both want. Only a script's own flags may share a `dest`."""
        if self.is_qnds != other.is_qnds and self.attribute == other.attribute:
            return f"--{self.attribute}"
        return min(self.spellings & other.spellings, default=None)


@dataclass(frozen=True)
class LateDefault:
    """A default that depends on the task's surroundings when the flags are read."""

    find: Callable[[], Any]


class Parser(argparse.ArgumentParser):
    def __init__(
        self, flags: Iterable[_Declaration], defaults: Mapping[str, Any], *, strict: bool = False
    ) -> None:
        super().__init__(
            add_help=strict,
            allow_abbrev=False,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        self.more_help = ""
        for flag in flags:
            options = dict(flag.options)
            if not strict or flag.name in defaults:
                options.pop("required", None)
            if flag.name in defaults:
                options["default"] = defaults[flag.name]
            elif isinstance(options.get("default"), LateDefault):
                options["default"] = options["default"].find()
            self.add_argument(f"--{flag.name}", *flag.aliases, **options)

    def claim(self, given: Sequence[str]) -> list[bool]:
        return argv.match_flags(given, self._option_string_actions.get)

    def format_flags(self) -> str:
        formatter = self._get_formatter()
        formatter.start_section("qnd's flags")
        formatter.add_arguments(self._actions)
        formatter.end_section()
        return formatter.format_help()

    def format_help(self) -> str:
        return "\n".join(filter(None, [super().format_help(), self.more_help]))

    def error(self, message: str) -> NoReturn:
        way_out = "see --help"
        if notebook.is_notebook():
            way_out = "set flags with qnd.FLAGS.set_defaults"
        elif (name := message.removeprefix("argument ").partition(":")[0]) in _script_flags().names:
            way_out = f"qnd and the script both read {name}: give your flag another name"
        exits.fail(UsageError(f"{message} ({way_out})"))


class Flags:
    """The flags' values, as attributes."""

    def __init__(self) -> None:
        self._declarations: dict[str, _Declaration] = {}
        self._defaults: dict[str, Any] = {}
        self._script_parsers: list[argparse.ArgumentParser] = []
        self._passed_over: list[str] = []
        self._values: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._values is None:
            self._values = self._parse_so_far()
        if name not in self._values:
            raise AttributeError(f"no flag --{name} is declared: add it with qnd.add_flag")
        unread.note_flag(name)
        declaration = self._declarations.get(name)
        if self._values[name] is None and declaration and declaration.options.get("required"):
            self._parse()
        return self._values[name]

    def set_defaults(self, **defaults: Any) -> None:
        """Give declared flags, qnd's own too, other defaults."""
        for name, default in defaults.items():
            if name not in self._declarations:
                raise AttributeError(
                    f"no flag --{name} is declared: check its spelling, and call qnd.def_run first"
                )
            self._defaults[name] = default
        self._values = None

    # These begin with an underscore so that they can never hide a user's flag.

    def _declare(self, flag: _Declaration) -> None:
        self._values = None
        for old in list(self._declarations.values()):
            if old == flag or not (name := old.clash_with(flag)):
                continue
            # A cell that is run again replaces what it declared. Nothing else would remove that.
            if notebook.is_notebook() and not old.is_qnds:
                del self._declarations[old.name]
                self._defaults.pop(old.name, None)
                if not flag.is_qnds:
                    continue
            exits.fail(UsageError(f"{name} is declared twice: give your flag another name"))
        self._declarations.setdefault(flag.name, flag)

    def _parse(self) -> None:
        parser = Parser(self._declarations.values(), self._defaults, strict=True)
        given = self._command_line()
        if theirs := _script_flags():
            parser.more_help = theirs.format_help()
            ours, others = argv.partition(given, parser.claim(given))
            given = [*theirs.unknown(others), *ours]
        self._values = vars(parser.parse_args(given))

    def _parse_so_far(self) -> dict[str, Any]:
        # More flags may be declared yet, so unknown and missing ones are no mistake so far.
        parser, given = Parser(self._declarations.values(), self._defaults), self._command_line()
        # argparse would take an unknown `--name="a b"` for a value of the flag before it.
        given = [
            word.split()[0] if argv.is_option(word) and not is_ours else word
            for word, is_ours in zip(given, parser.claim(given), strict=True)
        ]
        return vars(parser.parse_known_args(given)[0])

    def _command_line(self) -> list[str]:
        given = notebook.command_line()
        # A script may clear `sys.argv` after `parse_args`, to keep its own flags from qnd.
        return given if set(self._passed_over) <= set(given) else [*self._passed_over, *given]


FLAGS = Flags()


def add_flag(name: str, *aliases: str, **options: Any) -> None:
    """Declare `--name`. The other arguments are those of argparse's `add_argument`."""
    FLAGS._declare(_Declaration(name, aliases, options, is_qnds=_is_called_by_qnd()))


def add_required_flag(name: str, *aliases: str, **options: Any) -> None:
    """Declare a flag that the command line must give."""
    add_flag(name, *aliases, required=True, **options)


def parse_flags() -> None:
    """Check the whole command line, now that every flag is declared."""
    FLAGS._parse()


def is_given(name: str) -> bool:
    return any(word.partition("=")[0] == f"--{name}" for word in FLAGS._command_line())


def declared_by_qnd() -> set[str]:
    """The names of the flags that the `def_*` functions have declared so far."""
    return {flag.name for flag in FLAGS._declarations.values() if flag.is_qnds}


def parser_beside(
    theirs: argparse.ArgumentParser, commands: Iterable[Callable[[], object]]
) -> Parser:
    """Note a parser of the script's, and give one for the flags that it should pass over.

    Those include what the `commands` will declare, which a call of each on the side shows.
    """
    if theirs not in FLAGS._script_parsers:
        FLAGS._script_parsers.append(theirs)
    FLAGS._values = None
    state = dict(vars(FLAGS))
    try:
        vars(FLAGS).update(_declarations={}, _defaults={})
        for command in commands:
            command()
        to_come = FLAGS._declarations
    finally:
        vars(FLAGS).update(state)
    flags, taken = [], ScriptFlags([theirs]).names
    for flag in [*FLAGS._declarations.values(), *to_come.values()]:
        if not flag.spellings & taken:
            flags.append(flag)
            taken |= flag.spellings
    return Parser(flags, FLAGS._defaults)


def note_passed_over(given: list[str]) -> None:
    """A parser of the script's has accepted these words only because qnd will read them."""
    FLAGS._passed_over = given


def _script_flags() -> ScriptFlags:
    return ScriptFlags.of_script(FLAGS._script_parsers)


def _is_called_by_qnd() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__package__") == __package__


class FlagAdder:
    """Declares a group of flags, and gives their values as keyword arguments."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add_flag(self, name: str, *aliases: str, **options: Any) -> None:
        """Declare a flag as `qnd.add_flag` does, and add it to the group."""
        add_flag(name, *aliases, **options)
        self._names.append(options.get("dest", name.replace("-", "_")))

    def add_required_flag(self, name: str, *aliases: str, **options: Any) -> None:
        """The same for a flag that the command line must give."""
        self.add_flag(name, *aliases, required=True, **options)

    @property
    def flags(self) -> dict[str, Any]:
        """The values of the group's flags, by name."""
        return {name: getattr(FLAGS, name) for name in self._names}
