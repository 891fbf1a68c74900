"""A value that a script never reads fails it, however the script takes its values."""

import json
import os
import subprocess
import sys

import pytest

from qnd_api.assignments import Assignment

PARSER = "import argparse; p = argparse.ArgumentParser(); "
RATE = PARSER + "p.add_argument('--rate'); "
FLAG, VARIABLE = "--rate=1", "env:RATE=1"


def run(folder, source, text, *words):
    (folder / "train.py").write_text(source)
    given = Assignment.parse(text)
    env = os.environ | {"QND_SET": json.dumps([text]), "QND_RESULT_FILE": str(folder / "result")}
    env |= {} if given.word else {given.name: given.value}
    command = [sys.executable, "-m", "qnd.script", *(words or ["train.py"])]
    command += filter(None, [given.word])
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        ("import sys; print(sys.argv, sys.argv[0])", FLAG, "never reads --rate=1"),
        (PARSER + "a, _ = p.parse_known_args()", FLAG, "never reads --rate=1"),
        (RATE + "import sys; print(p.parse_args(sys.argv[1:]))", FLAG, "parses --rate and never"),
        ("import qnd; qnd.add_flag('rate'); qnd.add_flag('b'); qnd.FLAGS.b", FLAG, "never uses"),
        ("pass", "arg:rate=1", "never reads rate=1"),
        ("import os; os.getenv('OTHER'); os.get_exec_path()", VARIABLE, "never reads the variable"),
        ("import os; os.environ['RATE'] = '2'; os.getenv('RATE')", VARIABLE, "never reads the"),
        ("RATE = 2", "RATE=1", "assigns RATE and never reads it"),
    ],
)
def test_one_that_is_ignored_fails_the_script(tmp_path, source, given, message):
    result = run(tmp_path, source, given)

    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    assert message in json.loads((tmp_path / "result").read_text())["error"]


@pytest.mark.parametrize(
    ("source", "given"),
    [
        (RATE + "print(p.parse_args().rate)", FLAG),
        (RATE + "print(*vars(p.parse_args()).values()); raise SystemExit(0)", FLAG),
        (PARSER + "print(p.parse_known_args()[1][-1][-1])", FLAG),
        ("import qnd; qnd.add_flag('rate'); print(qnd.FLAGS.rate)", FLAG),
        ("import click; click.command()(click.option('--rate')(lambda rate: print(rate)))()", FLAG),
        ("import sys; print(dict(a.split('=') for a in sys.argv[1:])['rate'])", "arg:rate=1"),
        ("import os; print(os.getenv('RATE'))", VARIABLE),
        ("import os; print(dict(os.environ)['RATE'])", VARIABLE),
        ("print(1)", "env:OMP_NUM_THREADS=1"),
        ("RATE = 2; print(RATE)", "RATE=1"),
    ],
)
def test_one_that_is_read_reaches_it(tmp_path, source, given):
    result = run(tmp_path, source, given)

    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr


def test_a_module_gets_its_constant_and_its_traceback_is_its_own(tmp_path):
    source = "RATE = 2\nraise ValueError(RATE, __name__, __spec__.name)"

    result = run(tmp_path, source, "RATE=1", "-m", "train")

    assert result.stderr.splitlines()[1].endswith('train.py", line 2, in <module>')
    assert result.stderr.endswith("ValueError: (1, '__main__', 'train')\n")


def test_any_script_can_report_and_under_plain_python_that_does_nothing(tmp_path):
    source = "import qnd; A = 2; qnd.report(f1=0.5, b=[1]); qnd.report(f1=A, loss=float('nan'))"

    run(tmp_path, source, "A=1")
    plain = subprocess.run([sys.executable, "-c", source], capture_output=True)

    assert json.loads((tmp_path / "result").read_text())["metrics"] == {"f1": 1, "loss": "NaN"}
    assert (plain.returncode, plain.stdout, plain.stderr) == (0, b"", b"")


def test_a_package_with_a_set_constant_runs_as_python_runs_it(tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack/__main__.py").write_text("RATE = 0\nprint(RATE, __spec__.name, __package__)")
    assert run(tmp_path, "", "RATE=1", "-m", "pack").stdout == "1 pack.__main__ pack\n"
