"""Runs an ordinary Keras script with `python -m qnd.fit`, in tasks that start quickly."""

from qnd_api import variables

RESUME = {variables.RESUME: "1"}


def fit_arguments(script):
    """What stands for `script` as the `script` and the first arguments of a task."""
    return ["-m", "qnd.fit", str(script)]


def start_fit(tasks, script, *args, output, workers=0, env=None, **options):
    env = {variables.OUTPUT_DIR: str(output), **(env or {})}
    return tasks.start_job(
        "qnd.fit", str(script), *args, script="-m", workers=workers, env=env, **options
    )


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def succeed(job):
    for task in job.values():
        assert task.wait() == 0, task.log
    return job["master-0"]
