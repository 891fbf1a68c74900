"""A stop is a stop, whatever the code that it interrupts makes of it."""

import signal
from contextlib import suppress

import pytest

from qnd.process import exits, signals


def swallow_a_stop():
    with suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)


def fail():
    raise TypeError("the shape is missing")


def train():
    with signals.deferred():
        pytest.fail("a step was taken")


@pytest.mark.parametrize("then", [fail, train, lambda: None])
def test_a_stop_that_a_library_swallows_still_ends_the_command(then):
    def command():
        with exits.reported():
            swallow_a_stop()
            then()

    with pytest.raises(signals.Stopped) as stop:
        command()

    assert stop.value.exit_code == 143
    with exits.reported(), signals.deferred() as later:  # As in a notebook's next cell.
        assert not later


def test_a_deferred_stop_outlasts_an_inner_block():
    done = []

    def steps():
        with signals.deferred():
            signal.raise_signal(signal.SIGTERM)
            with signals.deferred():
                done.append("call")
            done.append("save")

    with pytest.raises(signals.Stopped):
        steps()

    assert done == ["call", "save"]
