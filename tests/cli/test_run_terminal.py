"""What a person at the terminal of `qnd run` sees: the debugger, and a stop by Ctrl-C."""

import os
import pty
import re
import signal
import subprocess

import pytest

from cluster import ROOT
from command import QND, Running, qnd
from training import SAMPLE

FIT = """
import keras, numpy as np

def look(epoch, logs):
    if epoch == 1:
        breakpoint()

model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=look)]
model.fit(np.ones([64, 4]), np.ones([64, 1]), epochs=EPOCHS, verbose=0, callbacks=callbacks)
"""


def at_a_terminal(folder, words, keys, **variables):
    """Types each of the keys at a prompt of the debugger. Returns all that the screen has shown."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([QND, *words], cwd=folder, env=os.environ | variables, **streams) as run:
        os.close(theirs)
        screen, typed = "", 0
        try:
            while True:
                screen += os.read(ours, 4096).decode()
                if screen.count("(Pdb) ") > typed:
                    os.write(ours, f"{keys[typed]}\n".encode())
                    typed += 1
        except OSError:  # The other end has closed.
            assert run.wait() == 0, screen
        finally:
            run.kill()
            os.close(ours)
    return screen


def test_the_leader_alone_stops_at_a_breakpoint(tmp_path):
    (tmp_path / "a.py").write_text("answer = 1\nbreakpoint()\nprint('answer', answer)\n")

    screen = at_a_terminal(
        tmp_path, ["run", "a.py", "--workers=1"], ["answer = 42", "c"], NO_COLOR="1"
    )

    assert set(re.findall(r"(\w+-0) \| answer (\d+)", screen)) == {
        ("master-0", "42"),
        ("worker-0", "1"),
    }


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "expected"),
    [({"input": "p 6 * 7\nc\n"}, "(Pdb) 42"), ({"stdin": subprocess.DEVNULL}, "is skipped")],
)
def test_without_a_terminal_the_debugger_reads_a_pipe_or_is_skipped(tmp_path, options, expected):
    (tmp_path / "a.py").write_text("breakpoint()\nprint('on')\n")
    done = qnd("run", "a.py", cwd=tmp_path, **options)
    assert (done.returncode, expected in done.stdout) == (0, True), done.stdout


@pytest.mark.thorough
def test_a_pause_in_the_debugger_is_no_stall(tmp_path):
    (tmp_path / "train.py").write_text(FIT.replace("EPOCHS", "3"))
    keys = ["import time; time.sleep(25); print('epoch', epoch)", "c"]

    screen = at_a_terminal(
        tmp_path, ["run", "train.py", "--fit", "--workers=1"], keys, QND_STALL_SECS="20"
    )

    assert ("epoch 1\r\n" in screen, "finished at step 6" in screen) == (True, True), screen
    assert not re.search("stalled|restarting", screen), screen


FILES = [f"--{kind}_file={SAMPLE}/{kind}-*" for kind in ("train", "eval")]


@pytest.mark.thorough
@pytest.mark.parametrize("restarts", ["--no-restart-in-place", "--restart-in-place"])
@pytest.mark.parametrize(
    "words",
    [
        ["train.py", "--fit"],
        [ROOT / "examples/fashion_keras.py", "--", *FILES, "--train_steps=1000000"],
        [ROOT / "examples/mnist_simple.py", "--ps=1", "--", *FILES, "--train_steps=1000000"],
    ],
    ids=["fit", "keras", "graph"],
)
def test_a_clean_ctrl_c_prints_no_error(tmp_path, words, restarts):
    (tmp_path / "train.py").write_text(
        FIT.replace("EPOCHS", "10**6").replace("breakpoint()", "pass")
    )
    with Running("run", "--workers=1", restarts, *words, cwd=tmp_path) as run:
        run.expect(r"master-0 .*qnd: step=[1-9]")
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130

    ending = run.output.partition("saving and stopping")[2]
    assert not re.search("(?i)error|traceback|abort|warning|lost", ending)
    assert "run it again to resume from step" in ending.splitlines()[-1]
