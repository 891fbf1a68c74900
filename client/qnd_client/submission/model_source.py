"""`--model JOB`: the part of a spec that lets a job read another's output."""

from pathlib import Path

from qnd_api import names, variables
from qnd_api.errors import Error
from qnd_api.kube.resources import JOBS
from qnd_api.launch import escape
from qnd_api.model import Json
from qnd_client import console
from qnd_client.cluster.api import Api
from qnd_client.local import records


def _told(folder: str) -> Json:
    return {"env": [{"name": variables.MODEL_DIR, "value": escape(folder)}]}


def here(model: str) -> Json:
    if "://" in model:
        return _told(model)
    named = [r for r in records.everywhere() if r.name == model and records.is_from_here(r)]
    if len(named) > 1:
        places = ", ".join(each.output for each in named)
        raise Error(f"--model {model}: several runs here have that name: give one of {places}")
    for record in named:
        if (phase := record.job.status.phase) != "Succeeded":
            console.warn(f"{model} is {phase}, so its model may not be its last")
        return _told(record.output)
    for folder in (Path("output", model), Path(model).expanduser()):
        if folder.is_dir():
            return _told(str(folder.absolute()))
    raise Error(f"--model {model}: there is no output/{model} here; give the job's output folder")


def on_cluster(api: Api | None, model: str) -> Json:
    """With no `api`, the job is taken to have the usual claim."""
    if "://" in model:
        return _told(model)
    job = api.get(JOBS, model) if api else None
    if api and not job and not api.output_claim(model):
        api.job(model)  # Says that there is none.
    if job and (phase := job.get("status", {}).get("phase", "Pending")) != "Succeeded":
        console.warn(f"{model} is {phase}, so its model may not be its last")
    output = job["spec"]["output"] if job else {}
    if output.get("ephemeral"):
        raise Error(f"--model {model}: its output is ephemeral, so no other job can read it")
    if job and "url" in output:
        return _told(output["url"]) | {"envFrom": job["spec"].get("envFrom", [])}
    mount = {
        "claimName": output.get("claimName", names.output_claim(model)),
        "mountPath": names.MODEL_PATH,
    }
    mount |= {"subPath": output["subPath"]} if "subPath" in output else {}
    return _told(names.MODEL_PATH) | {"data": [mount]}
