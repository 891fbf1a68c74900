"""A script's own argparse beside qnd's flags. The scripts stop short of importing TensorFlow."""

import subprocess
import sys
from pathlib import Path

import pytest

from qnd_api import exit_codes

PARTS = {
    "import": """
import qnd
from qnd.commands import flags
""",
    "parser": """
def make_parser():
    import argparse
    parser = argparse.ArgumentParser(description="Learns a line.")
    parser.add_argument("data")
    parser.add_argument("-r", "--rate", type=float, help="how fast to learn")
    parser.add_argument("--seed_words")
    parser.add_argument("--level")
    parser.add_argument("--batch_size", type=int)
    return parser
""",
    "module": "from options import make_parser",
    "held": "from held import parser; make_parser = lambda: parser",
    "parse": "args = make_parser().parse_args()",
    "parse_argv": "args = make_parser().parse_args(sys.argv[1:])",
    "parse_mixed": "args = make_parser().parse_intermixed_args()",
    "parse_known": "args, _ = make_parser().parse_known_args()",
    "hand_on": "args, sys.argv[1:] = make_parser().parse_known_args()",
    "clear": "del sys.argv[1:]",
    "def_run": "qnd.def_run()",
    "renamed": "from qnd import def_run as declare; declare()",
    # What `run` does first.
    "run": "flags.parse_flags()",
}
REPORT = """
print(args.data, args.rate, args.seed_words, args.level, args.batch_size)
print(qnd.FLAGS.train_steps, qnd.FLAGS.seed, qnd.FLAGS.train_file)
"""
GIVEN = [
    *("--train_steps", "5", "here", "--seed", "3", "--train_file", "a", "b", "--level=very high"),
    *("-r", "-0.5", "--batch_size=8", "--master_host=m:1", "--output_dir", "out"),
]
ORDERS = [
    "import parser parse def_run run",
    "import module parse def_run run",
    "import module def_run parse_argv run",
    "import module parse_mixed def_run run",
    "import module parse_known def_run run",
    "import module def_run hand_on run",
    "import module parse clear def_run run",
    "import parser def_run run parse",
    "import held def_run run parse_known",
]


def run(folder: Path, order: str, *args: str, end: str = "") -> subprocess.CompletedProcess[str]:
    (folder / "options.py").write_text(PARTS["parser"])
    (folder / "held.py").write_text(PARTS["parser"] + "parser = make_parser()")
    lines = ["import sys", *(PARTS[name] for name in order.split()), end]
    (folder / "train.py").write_text("\n".join(lines))
    return subprocess.run(
        [sys.executable, "train.py", *args], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.parametrize("order", ORDERS)
def test_each_gets_its_own_flags_and_a_misspelt_one_is_refused(tmp_path: Path, order: str) -> None:
    done = run(tmp_path, order, *GIVEN, end=REPORT)
    assert done.stdout.splitlines() == ["here -0.5 None very high 8", "5 3 a,b"], done.stderr

    done = run(tmp_path, order, *GIVEN, "--trainsteps=1")
    assert done.returncode == exit_codes.USAGE
    assert "unrecognized arguments: --trainsteps=1" in done.stderr


@pytest.mark.parametrize("source", ["parser", "held"])
def test_a_parser_may_have_run_before_qnd_was_imported(tmp_path: Path, source: str) -> None:
    given = ["here", "--rate=2", "--level=high", "--train_steps=5"]
    done = run(tmp_path, f"{source} parse_known import def_run run", *given, end=REPORT)
    assert done.stdout.splitlines() == ["here 2.0 None high None", "5 None None"], done.stderr


@pytest.mark.parametrize(
    "order", ["import module parse def_run", "import parser def_run run parse"]
)
def test_help_lists_both_sets(tmp_path: Path, order: str) -> None:
    done = run(tmp_path, order, "--help")

    assert done.returncode == 0
    assert "how fast to learn" in done.stdout
    assert "global step to stop at" in done.stdout
    assert "--max_body_bytes" not in done.stdout


def test_a_value_that_only_the_script_takes_for_a_shared_flag_is_explained(tmp_path: Path) -> None:
    done = run(tmp_path, "import parser parse def_run run", "here", "--batch_size=0")

    assert done.returncode == exit_codes.USAGE
    assert "both read --batch_size: give your flag another name" in done.stderr


def test_a_script_with_no_command_parses_as_it_would_without_qnd(tmp_path: Path) -> None:
    done = run(tmp_path, "import parser parse", "here", "--seed=x", end="print(args.seed_words)")
    assert done.stdout == "x\n"

    done = run(tmp_path, "import parser parse", "here", "--train_steps=5")
    assert "unrecognized arguments: --train_steps=5" in done.stderr


def test_a_command_that_has_been_declared_counts_under_any_name(tmp_path: Path) -> None:
    end = "print(args.data, qnd.FLAGS.train_steps)"
    done = run(tmp_path, "import parser renamed parse run", "--train_steps", "5", "here", end=end)
    assert done.stdout == "here 5\n", done.stderr


def test_a_remainder_can_be_handed_to_qnd(tmp_path: Path) -> None:
    script = (
        "import argparse; parser = argparse.ArgumentParser(); parser.add_argument('verb')\n"
        "parser.add_argument('rest', nargs=argparse.REMAINDER); print(parser.parse_args().rest)"
    )
    done = run(tmp_path, "import def_run", "train", "--train_steps=5", end=script)
    assert done.stdout == "['--train_steps=5']\n"


def test_subcommands_train_with_qnds_flags(tasks, tmp_path: Path) -> None:
    script = tmp_path / "train.py"
    script.write_text("""
import argparse, qnd, numpy as np, tensorflow as tf

def model(x):
    return x, tf.constant(args.loss), tf.compat.v1.train.get_global_step().assign_add(1)

parser = argparse.ArgumentParser()
commands = parser.add_subparsers(required=True)
commands.add_parser("train").add_argument("--loss", type=float)
commands.add_parser("other").add_argument("--needed", required=True)
args = parser.parse_args()
qnd.def_run(prepare_filename_queues=False)(model, lambda: np.zeros(9, np.float32))
""")
    task = tasks.start("task", "--train_steps", "3", "train", "--loss", "2.5", script=script)

    assert task.wait() == 0, task.log
    assert "step=3 steps=3 loss=2.5" in task.log
