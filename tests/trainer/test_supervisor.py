"""A forked program against the same one in a fresh process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from qnd.process.network import wait_for
from qnd.supervisor import environment
from training import ENVIRONMENT, EXIT_SECONDS, fork_server

# Only the kernel still tells.
IS_FORKED = "print('forked:', b'/boot.py' + bytes(1) in open('/proc/self/cmdline', 'rb').read())\n"
SELF_PORTRAIT = """
import argparse, atexit, os, signal, sys, tempfile, threading, zlib

print(sys.argv, sys.orig_argv, sys.path, os.getcwd(), input())
print(zlib.crc32(repr(sorted(os.environ.items())).encode()), os.environ["TF_CONFIG"])
print(sorted(globals()), __name__, __package__, globals().get("__file__"), tempfile.gettempdir())
print([name for name in ("qnd", "numpy", "keras", "tensorflow") if name in sys.modules])
print(os.getpid() == os.getpgrp() == os.getsid(0), sys.excepthook, sys.stdout.line_buffering)
print([signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)])
print(argparse.ArgumentParser.parse_args.__code__.co_filename, sys.stdout.encoding)
left_open = open("left-open", "w")
left_open.write("flushed at exit")
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
"""


@pytest.fixture
def start(tmp_path):
    children = []

    def started(*words, env=None, how=None, program=sys.executable):
        (tmp_path / "in").write_text("typed\n")
        with (
            (tmp_path / "in").open() as stdin,
            (tmp_path / "out").open("w") as stdout,
            (tmp_path / "err").open("w") as stderr,
        ):
            stdio = stdin.fileno(), stdout.fileno(), stderr.fileno()
            options = {"env": ENVIRONMENT | (env or {}), "cwd": tmp_path, "stdio": stdio}
            children.append((how or fork_server().run)([program, *words], **options))
        return children[-1]

    yield started
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def run(start, tmp_path):
    def ran(*words, **options):
        code = start(*words, **options).wait(150)
        return code, (tmp_path / "out").read_text(), (tmp_path / "err").read_text()

    return ran


def afresh(argv, *, stdio, **options):
    return subprocess.Popen(
        argv,
        **dict(zip(["stdin", "stdout", "stderr"], stdio, strict=True)),
        **options,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        *((["package/main.py"], e) for e in ("", "1 / 0", "raise KeyboardInterrupt", "1 +")),
        *((["-m", "package.main"], e) for e in ("sys.exit(75)", "1 / 0")),
        (["-c"], "sys.exit('why')"),
    ],
)
def test_a_forked_program_cannot_be_told_from_a_fresh_one(run, tmp_path, words, ending):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/main.py").write_text(SELF_PORTRAIT + ending)
    words = [*words, *[SELF_PORTRAIT + ending] * (words == ["-c"]), "--flag", "caf\udce9"]
    env = {"TF_CONFIG": "{}", "TMPDIR": str(tmp_path)}

    forked = run(*words, env=env)

    assert ending == "1 +" or (tmp_path / "left-open").read_text() == "flushed at exit"
    assert forked == run(*words, env=env, how=afresh)


def test_a_file_is_flushed_though_a_library_refers_to_the_script(run, tmp_path):
    program = "import keras; keras.hook = lambda: 0; file = open('left', 'w'); file.write('all')"
    assert (run("-c", program), (tmp_path / "left").read_text()) == ((0, "", ""), "all")


def test_fit_is_forked(run, tmp_path):
    (tmp_path / "train.py").write_text(IS_FORKED)
    assert "forked: True" in run("-m", "qnd.fit", "train.py")[1]


def test_each_child_has_the_libraries_at_once_and_its_own_chance(run):
    program = IS_FORKED + (
        "import random, qnd, numpy as np, tensorflow as tf, keras\n"
        "print(random.random(), np.random.rand(), float(tf.random.uniform([], dtype='float64')))\n"
        "print(float(keras.initializers.RandomNormal()([])), float(keras.random.normal([])))"
    )

    (code, first, errors), (_, second, _) = run("-c", program), run("-c", program)

    assert (code, errors) == (0, "")
    assert set(first.split()) & set(second.split()) == {"forked:", "True"}


@pytest.mark.parametrize(
    ("script", "env", "is_forked"),
    [
        ("", {}, True),
        ("", {"TF_CONFIG": "{}", "QND_GPUS": "1"}, True),
        ("", {"TF_ENABLE_ONEDNN_OPTS": "0"}, False),
        ("", {"MALLOC_TOP_PAD_": "1"}, False),
        ("", {"PYTHONPATH": "/elsewhere"}, False),
        ("os.environ['KERAS_BACKEND'] = 'tensorflow'; import keras", {}, True),
        ("os.environ['OMP_NUM_THREADS'] = '1'", {}, False),
        ("os.environ.update(OMP_NUM_THREADS='1'); import numpy", {}, False),
        ("import keras; os.environ.update(OMP_NUM_THREADS='1'); import tensorflow", {}, True),
    ],
)
def test_what_is_forked(run, script, env, is_forked):
    program = f"import os\n{script}\n{IS_FORKED}"
    assert run("-c", program, env=env) == (0, f"forked: {is_forked}\n", "")


def test_a_variable_that_a_module_sets_before_tensorflow_loads_has_its_effect(run, tmp_path):
    (tmp_path / "settings.py").write_text("import os\nos.environ['TF_ENABLE_ONEDNN_OPTS'] = '1'")
    program = (
        "import qnd, numpy, settings, tensorflow\n"
        "from tensorflow.python.util import _pywrap_util_port as port\n"
        "print('oneDNN:', port.IsMklEnabled())\n" + IS_FORKED
    )

    assert run("-c", program) == (0, "oneDNN: True\nforked: False\n", "")


def test_a_users_module_goes_before_a_library_of_its_name(run, tmp_path):
    (tmp_path / "h5py.py").write_text("print('mine')")
    assert run("-c", "import h5py") == (0, "mine\n", "")


@pytest.mark.parametrize(
    ("source", "may"),
    [
        ("os.environ['TF_CPP_MIN_LOG_LEVEL'] = '3'", False),
        ('os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")', True),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", True),
        ("os.environ['KERAS_BACKEND'] = backend", True),
        ("os.environ['TF_CONFIG'], os.environ['HOME']", False),
    ],
)
def test_what_a_scripts_text_tells(source, may):
    assert environment.may_be_changed_by(source, {"TF_CPP_MIN_LOG_LEVEL": "3"}) is may


def test_any_other_command_is_just_run(run):
    assert run("-c", "echo $A; exit 3", program="sh", env={"A": "a"}) == (3, "a\n", "")
    code, _, errors = run(program="no-such-program")
    assert (code, errors.startswith("cannot run no-such-program")) == (127, True)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_signal_ends_a_program_and_its_children_go_with_it(start, tmp_path):
    program = (
        "import subprocess as s; c = s.Popen(['sleep', '600']); print(c.pid, flush=True); c.wait()"
    )
    child = start("-c", program)
    assert wait_for("its child", (tmp_path / "out").read_text, timeout=EXIT_SECONDS)
    assert child.poll() is None

    child.terminate()

    assert child.wait(EXIT_SECONDS) == -signal.SIGTERM
    left = int((tmp_path / "out").read_text())
    assert wait_for("its child to end", lambda: has_ended(left), timeout=EXIT_SECONDS)


@pytest.mark.parametrize("victim", ["caller", "server"])
def test_nothing_outlives_a_killed_caller_or_server(start, tmp_path, victim):
    # With no TensorFlow to load, this server is ready at once.
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    program = (
        "import os\n"
        "from qnd_api.fork_server import ForkServer\n"
        "server = ForkServer.start({**os.environ, 'PYTHONPATH': os.getcwd()})\n"
        "child = server.run(['sleep', '600'], env=os.environ, cwd='.', stdio=(0, 1, 2))\n"
        "print(child.pid, flush=True)\n"
        "raise SystemExit(-child.wait())"
    )
    caller = start("-c", program, how=afresh)
    assert wait_for("its child", (tmp_path / "out").read_text, timeout=EXIT_SECONDS)
    child = int((tmp_path / "out").read_text())
    server = psutil.Process(child).ppid()

    os.kill(caller.pid if victim == "caller" else server, signal.SIGKILL)

    assert abs(caller.wait(EXIT_SECONDS)) == signal.SIGKILL
    assert wait_for("the end", lambda: has_ended(child) and has_ended(server), timeout=EXIT_SECONDS)


def test_a_supervisor_gives_up_on_an_import_that_never_ends(start, tmp_path):
    # It ends with the supervisor, which holds its input.
    (tmp_path / "tensorflow.py").write_text("import os; os.read(0, 1); os._exit(0)")
    program = (
        "import os\n"
        "from qnd.supervisor import main_loop, trainer\n"
        "os.environ['PYTHONPATH'], trainer.IMPORT_SECONDS = os.getcwd(), 1\n"
        "main_loop.main(['true'])"
    )

    supervisor = start("-Pc", program, how=afresh)

    assert supervisor.wait(EXIT_SECONDS) == 75
    assert "TensorFlow was not imported in 1 s" in (tmp_path / "err").read_text()
