"""qnd's own flags, each declared once. A command picks the groups that it needs."""

import argparse
import os
import re
from collections.abc import Mapping
from typing import Any

from qnd.commands.flags import LateDefault, add_flag
from qnd.contracts.config import (
    DEFAULT_CHECKPOINT_SECS,
    DEFAULT_KEPT_CHECKPOINTS,
    DEFAULT_STALL_SECS,
    DEFAULT_SUMMARY_STEPS,
)
from qnd_api import variables

Group = dict[str, Mapping[str, Any]]


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def positive_number(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def port(text: str) -> int:
    if count(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def step_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]*)(?:[-,:]([0-9]+))?", text)
    if match is None or int(match[2] or match[1]) < int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a step or a range such as 100-110")
    return int(match[1]), int(match[2] or match[1])


def checkpoint(text: str) -> str | int:
    if text not in ("best", "latest") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not best, latest or a step")
    return int(text) if text.isdecimal() else text


class _Globs(argparse.Action):
    """Gathers several words, and a repeated flag, in one text with commas."""

    def __call__(self, _: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, ",".join([earlier, *values] if earlier else values))


def _files(description: str) -> dict[str, Any]:
    return _flag(description, action=_Globs, nargs="+", metavar="GLOB")


def _flag(description: str, **options: Any) -> dict[str, Any]:
    return {"help": description, **options}


def declare(*groups: Group) -> None:
    for group in groups:
        for name, options in group.items():
            add_flag(name, **options)


RUNTIME: Group = {
    "output_dir": _flag(
        "folder for checkpoints and event files; in a job, the job's output",
        default=LateDefault(lambda: os.environ.get(variables.OUTPUT_DIR) or "output"),
    ),
    "num_cores": _flag("CPU cores to use; 0 lets TensorFlow choose", type=count, default=0),
    "log_device_placement": _flag("print the device of every operation", action="store_true"),
    "seed": _flag("seed for initial values, random operations and shuffling", type=count),
}

EVALUATION: Group = {
    "eval_steps": _flag("most batches in an evaluation; without it, all", type=positive_count),
}

TRAINING: Group = {
    "train_steps": _flag("global step to stop at; without it, never stop", type=positive_count),
    "num_epochs": _flag("passes over the data in this run; without it, any", type=positive_count),
    "min_eval_frequency": _flag(
        "evaluate every this many checkpoints; 0 for only the last, which is always evaluated",
        type=count,
        default=1,
    ),
    "save_summary_steps": _flag(
        "steps between summaries; 0 for none", type=count, default=DEFAULT_SUMMARY_STEPS
    ),
    "save_checkpoints_steps": _flag("steps between checkpoints", type=positive_count),
    "save_checkpoints_secs": _flag(
        f"seconds between checkpoints; {DEFAULT_CHECKPOINT_SECS} if neither flag is given",
        type=positive_number,
    ),
    "keep_checkpoint_max": _flag(
        "recent checkpoints to keep; 0 for all", type=count, default=DEFAULT_KEPT_CHECKPOINTS
    ),
    "keep_checkpoint_every_n_hours": _flag(
        "also keep one checkpoint for each such span", type=positive_number
    ),
    "early_stopping_patience": _flag(
        "stop after this many evaluations that are no better than the best", type=positive_count
    ),
    "early_stopping_metric": _flag("the metric that early stopping watches", default="loss"),
    "early_stopping_mode": _flag(
        "which way it improves; by default min for a loss or an error", choices=("min", "max")
    ),
    "init_from": _flag(
        "a new job's first weights: an output folder, a checkpoint, a .keras or a weights file",
        metavar="PATH",
    ),
    "eval_every_epoch": _flag("also save and evaluate as each epoch ends", action="store_true"),
    "lazy_updates": _flag(
        "update only a batch's rows of a large table, also where that changes the result",
        action="store_true",
    ),
    "early_stopping_patience_from": _flag(
        "count patience only after this step, so that a job that stopped early goes on",
        type=count,
        default=0,
        metavar="STEP",
    ),
    "export": _flag("write a SavedModel to OUTPUT_DIR/export at the end", action="store_true"),
    "profile_steps": _flag(
        "write a timeline of these steps to the output folder, in Chrome's trace format",
        type=step_range,
        metavar="FIRST-LAST",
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
    "batch_size": _flag(
        "examples in a batch, per task and device", type=positive_count, default=64
    ),
    "batch_queue_capacity": _flag(
        "examples held to shuffle batches from", type=positive_count, default=1024
    ),
    "num_batch_threads": _flag("threads that parse examples", type=positive_count, default=1),
}

TRAIN_FILES: Group = {"train_file": _files("paths or globs of the training files")}
EVAL_FILES: Group = {"eval_file": _files("paths or globs of the evaluation files")}
INFER_FILES: Group = {"infer_file": _files("paths or globs of the files to infer on")}

FILE_QUEUE: Group = {
    "filename_queue_capacity": _flag(
        "file names held to shuffle from, on real queues", type=positive_count, default=32
    ),
}

SERVING: Group = {
    "ip_address": _flag("address to listen on; 0.0.0.0 for all", default="127.0.0.1"),
    "port": _flag("port to listen on; 0 for any that is free", type=port, default=8000),
    "max_body_bytes": _flag(
        "largest request; a larger one gets status 413",
        type=positive_count,
        default=8 * 1024 * 1024,
    ),
}

MODEL: Group = {
    "checkpoint": _flag(
        "the checkpoint to use; without it, the job's result",
        type=checkpoint,
        metavar="best|latest|STEP",
    ),
    "model_dir": _flag("the output of the job that trained the model; without it, --output_dir"),
}

PREDICTIONS: Group = {
    "predictions_dir": _flag("write predictions there as JSON Lines, a part for each input file"),
    "prediction_key": _flag(
        "the input's name or position to pass through; without it, the row's number", metavar="KEY"
    ),
}
