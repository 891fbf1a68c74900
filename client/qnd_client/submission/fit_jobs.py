"""`--fit`: the job that runs an ordinary Keras script, and the jobs that cannot."""

import shlex

from qnd_api import fit
from qnd_api.errors import Error
from qnd_api.launch import trainer_container, user_template
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_api.supervision import run_by


def with_fit(spec: Json) -> Json:
    """The same program, run by `qnd.fit`."""
    command, args = spec.get("command") or [], spec.get("args", [])
    if fit.runs_fit({"command": command, "args": args}):
        return spec | {"injectFlags": False}
    if not (changed := run_by(fit.MODULE, command, args)):
        found = f"runs `{shlex.join(command)}`" if command else "has no command"
        raise Error(
            f"--fit needs `python SCRIPT.py` or `python -m MODULE`, and the job {found}: give the"
            f" Python script itself, or drop --fit and start it as `python -m {fit.MODULE}"
            " SCRIPT.py` in a job with injectFlags: false"
        )
    return spec | changed | {"injectFlags": False}


def module_files(words: list[str]) -> list[str]:
    """Where the program of `python -m qnd.fit -m MODULE` may be."""
    if fit.MODULE in words:
        match words[words.index(fit.MODULE) + 1 :]:
            case ["-m", module, *_]:
                path = module.replace(".", "/")
                return [f"{path}.py", f"{path}/__main__.py"]
    return []


def check_fit(spec: JobSpec, *, asked: bool = False) -> None:
    """Refuses what `qnd.fit` cannot split. `asked` is whether --fit was given."""
    roles = dict.fromkeys(task.role for task in spec.tasks)
    others = [r for r in roles if not fit.runs_fit(trainer_container(user_template(spec, r)))]
    if spec.leader.role in others and not asked:
        return
    name = "--fit" if asked else fit.MODULE
    if spec.ps.replicas:
        raise Error(
            f"{name} cannot use ps, since every task holds the whole model: give --ps 0 and"
            " --workers N, or train on ps with qnd.from_keras"
        )
    if spec.evaluator.replicas:
        raise Error(
            f"{name} cannot use an evaluator, since the tasks share the validation: remove"
            " spec.evaluator, and give `fit` its validation_data"
        )
    if others and asked:
        raise Error(
            f"--fit cannot change the command that a template gives the {others[0]}:"
            " move it to spec.command"
        )
