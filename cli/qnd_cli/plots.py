"""A sweep's trials as plots in the terminal: the goal against each value that was varied."""

import math
import shutil
from collections.abc import Sequence

import click
import plotext

from qnd_api.metrics import Goal, as_number
from qnd_client.jobs.comparison import Row

_HEIGHT, _MAX_WIDTH, _TICKS = 14, 90, 5
# Values that lie this many times apart get a logarithmic axis.
_LOG_SPAN = 50
_MARKS = {"Succeeded": "o", "Pruned": "x"}
_BEST = "*"


def print_trials(rows: Sequence[Row], goal: Goal) -> None:
    """The best is the first of the rows."""
    shown = [row for row in rows if row.phase in _MARKS and math.isfinite(row.value(goal))]
    if len(shown) < 2:
        return
    for name in shown[0].flags:
        if len({row.flags[name] for row in shown}) > 1:
            click.echo(f"\n{_plot(shown, name, goal)}")
    click.echo(f"{_BEST} the best   o completed   x pruned")


def _plot(rows: Sequence[Row], name: str, goal: Goal) -> str:
    places, ticks = _axis([row.flags[name] or "-" for row in rows])
    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(min(shutil.get_terminal_size().columns, _MAX_WIDTH), _HEIGHT)
    plotext.title(f"{goal.metric} by {name}")
    # The best last, so that no other hides it.
    for place, row in reversed(list(zip(places, rows, strict=True))):
        mark = _BEST if row is rows[0] and row.phase == "Succeeded" else _MARKS[row.phase]
        plotext.scatter([place], [row.value(goal)], marker=mark)
    plotext.xticks(list(ticks), list(ticks.values()))
    return "\n".join(line.rstrip() for line in plotext.uncolorize(plotext.build()).splitlines())


def _axis(texts: Sequence[str]) -> tuple[list[float], dict[float, str]]:
    """Where each value lies, and the labels."""
    numbers = [x for x in map(as_number, texts) if x is not None and math.isfinite(x)]
    if len(numbers) < len(texts):
        known = sorted(set(texts))
        return list(map(known.index, texts)), dict(enumerate(known))
    is_log = min(numbers) > 0 and max(numbers) / min(numbers) >= _LOG_SPAN
    places = list(map(math.log10, numbers)) if is_log else numbers
    if len(set(places)) <= _TICKS:
        return places, dict(zip(places, texts, strict=True))
    low, high = min(places), max(places)
    ticks = [low + (high - low) * number / (_TICKS - 1) for number in range(_TICKS)]
    return places, {tick: f"{10**tick if is_log else tick:.3g}" for tick in ticks}
