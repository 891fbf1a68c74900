"""qnd's own flags, each declared once. A command picks the groups that it needs."""

import argparse
from collections.abc import Mapping
from typing import Any

from qnd.config import DEFAULT_CHECKPOINT_SECS, DEFAULT_STALL_SECS, DEFAULT_SUMMARY_STEPS
from qnd.flags import add_flag

Group = Mapping[str, Mapping[str, Any]]


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def _flag(description: str, **options: Any) -> dict[str, Any]:
    return {"help": description, **options}


def declare(*groups: Group) -> None:
    for group in groups:
        for name, options in group.items():
            add_flag(name, **options)


RUNTIME: Group = {
    "output_dir": _flag("folder for checkpoints and event files", default="output"),
    "num_cores": _flag("CPU cores to use; 0 lets TensorFlow choose", type=count, default=0),
    "log_device_placement": _flag("print the device of every operation", action="store_true"),
}

TRAINING: Group = {
    "train_steps": _flag("global step to stop at; without it, never stop", type=positive_count),
    "eval_steps": _flag("most batches in an evaluation; without it, all", type=positive_count),
    "min_eval_frequency": _flag(
        "evaluate every this many checkpoints; the last is always evaluated", type=count, default=1
    ),
    "save_summary_steps": _flag(
        "steps between summaries; 0 for none", type=count, default=DEFAULT_SUMMARY_STEPS
    ),
    "save_checkpoints_steps": _flag("steps between checkpoints", type=positive_count),
    "save_checkpoints_secs": _flag(
        f"seconds between checkpoints; {DEFAULT_CHECKPOINT_SECS} if neither flag is given",
        type=seconds,
    ),
    "stall_timeout_secs": _flag(
        "print stacks and exit 75 if the step does not advance for this long; 0 for never",
        type=count,
        default=DEFAULT_STALL_SECS,
    ),
}

CLUSTER: Group = {
    "master_host": _flag("the master's HOST:PORT; without a master, worker 0 leads"),
    "ps_hosts": _flag("the ps tasks' HOST:PORT, separated by commas"),
    "worker_hosts": _flag("the workers' HOST:PORT, separated by commas"),
    "task_type": _flag("this task's role: master, ps, worker or evaluator"),
    "task_index": _flag("this task's place in its role's hosts; 0 if not given", type=int),
}

BATCHING: Group = {
    "batch_size": _flag("examples in a batch, per task", type=positive_count, default=64),
    "batch_queue_capacity": _flag(
        "examples held to shuffle batches from", type=positive_count, default=1024
    ),
}

FILES: Group = {
    "train_file": _flag("path or glob of the training files", required=True),
    "eval_file": _flag("path or glob of the evaluation files; without it, no evaluation"),
    "filename_queue_capacity": _flag(
        "file names held to shuffle from", type=positive_count, default=32
    ),
}
