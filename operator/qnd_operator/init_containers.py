"""Init containers that bring a task qnd, its code, its packages and its data before it starts."""

from importlib import resources

from qnd_api import injection, install_packages, names, stores, variables
from qnd_api.launch import escape, pip_bounds, trainer_container
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.spec import JobSpec
from qnd_operator.volumes import data_volume

_PACKED_PATH = "/qnd/code"
_DATA_PATH = "/qnd/data"
_PACKAGES_PATH = "/qnd/packages"
_LIST_PATH = "/qnd/requirements"
_ARCHIVE = f"{_PACKED_PATH}/{names.CODE_ARCHIVE}"
_UNPACK = f"if [ -f {_ARCHIVE} ]; then tar -xzof {_ARCHIVE}; else cp -L {_PACKED_PATH}/* .; fi"
_INSTALL = escape(resources.files("qnd_api").joinpath("install_packages.py").read_text())
_OF_THE_IMAGE = ("PATH", "PYTHONPATH", "PYTHONHOME")
_INHERITED = (
    *("image", "imagePullPolicy", "securityContext", "resources"),
    *("env", "envFrom", "volumeMounts", "workingDir", "terminationMessagePolicy"),
)


def prepare(pod: Json, spec: JobSpec, ours: Json, *, injects: bool, resolves: bool) -> Json:
    """`ours` names an image that holds qnd. One pod `resolves` the requirements for all."""
    steps: list[Json] = []

    def in_our_image(own: Json, *words: str) -> None:
        command = ["python", "-P", "-m", *map(escape, words)]
        step = merge(_like_trainer(pod, own | {"command": command}), ours)
        step["env"] = [each for each in step["env"] if each["name"] not in _OF_THE_IMAGE]
        steps.append(step)

    def fetch(name: str, volume: str, path: str, *words: str) -> None:
        mounts = [{"name": volume, "mountPath": path}]
        in_our_image({"name": name, "volumeMounts": mounts}, stores.MODULE, *words)

    if injects:
        pod = _with_scratch(pod, "qnd-runtime", injection.PATH)
        in_our_image({"name": "qnd-runtime"}, injection.MODULE, injection.PATH)
    if spec.code:
        packed: Json = {"name": "qnd-code", "configMap": {"name": spec.code.config_map_name}}
        if spec.code.url and spec.code.sha256:
            packed = {"name": "qnd-code", "emptyDir": {}}
            words = ("code", spec.code.url, spec.code.sha256, _ARCHIVE)
            fetch("qnd-fetch-code", "qnd-code", _PACKED_PATH, *words)
        pod = _with_scratch(
            merge(pod, {"spec": {"volumes": [packed]}}), "qnd-work", names.CODE_PATH
        )
        unpack = {
            "name": "qnd-code",
            "command": ["sh", "-c", _UNPACK],
            "workingDir": names.CODE_PATH,
            "volumeMounts": [{"name": "qnd-code", "mountPath": _PACKED_PATH}],
        }
        steps.append(_like_trainer(pod, unpack))
    if spec.pip:
        pod = _with_scratch(pod, "qnd-packages", _PACKAGES_PATH)
        python = injection.python_of(spec.command) if injects and spec.command else "python"
        steps += (_like_trainer(pod, each) for each in _pip_steps(spec, python, resolves=resolves))
        pod = _with_packages(pod, is_on_path=injects)
    for number, data in enumerate(spec.data):
        if data.url:
            volume = data_volume(number)
            fetch(volume, volume, _DATA_PATH, "data", data.url, _DATA_PATH)
    if not steps:
        return pod
    return merge({"spec": {"initContainers": steps}}, pod)


def _pip_steps(spec: JobSpec, python: str, *, resolves: bool) -> list[Json]:
    def step(name: str, verb: str, given: str) -> Json:
        words = [verb, _PACKAGES_PATH, given, *map(escape, spec.pip)]
        return {"name": name, "command": [python, "-c", _INSTALL, *words]}

    mounts = {"volumeMounts": [{"name": "qnd-requirements", "mountPath": _LIST_PATH}]}
    # The leader waits too, so that no task ever has a list that the job's status lacks.
    repeat = step("qnd-pip", "repeat", f"{_LIST_PATH}/list") | mounts
    return [step(names.RESOLVE_CONTAINER, "resolve", pip_bounds(spec))] * resolves + [repeat]


def _like_trainer(pod: Json, container: Json) -> Json:
    trainer = trainer_container(pod)
    return merge({field: trainer[field] for field in _INHERITED if field in trainer}, container)


def _with_scratch(pod: Json, name: str, path: str) -> Json:
    container = {"name": names.CONTAINER, "volumeMounts": [{"name": name, "mountPath": path}]}
    volume = {"name": name, "emptyDir": {}}
    return merge(pod, {"spec": {"volumes": [volume], "containers": [container]}})


def _with_packages(pod: Json, *, is_on_path: bool) -> Json:
    """An injected runtime puts them on the path itself, and so keeps the image's PYTHONPATH."""
    env = trainer_container(pod).get("env", [])
    own = [v["value"] for v in env if v.get("name") == "PYTHONPATH" and v.get("value")]
    paths = [*own[-1:], f"{_PACKAGES_PATH}/{install_packages.SITE}"]
    env = [{"name": variables.REQUIREMENTS, "value": f"{_PACKAGES_PATH}/{install_packages.LIST}"}]
    env += [] if is_on_path else [{"name": "PYTHONPATH", "value": ":".join(paths)}]
    # The kubelet rewrites such a file as soon as the annotation changes.
    field = {"fieldPath": f"metadata.annotations['{names.REQUIREMENTS_ANNOTATION}']"}
    volume = {
        "name": "qnd-requirements",
        "downwardAPI": {"items": [{"path": "list", "fieldRef": field}]},
    }
    container = {"name": names.CONTAINER, "env": env}
    return merge(pod, {"spec": {"volumes": [volume], "containers": [container]}})
