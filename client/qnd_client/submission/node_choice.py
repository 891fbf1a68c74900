"""`--gpu-type` and `--node-selector`: the nodes that a job's pods may run on."""

import re
from collections.abc import Iterator, Sequence

from qnd_api.errors import Error
from qnd_api.launch import user_template
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.spec import JobSpec

# Each kind of cluster has its own label for a node's GPU, and its own way to spell a type. These
# spellings let a pool grow from zero. Any other is learnt from the nodes that are there.
_SPELLINGS = {
    "nvidia.com/gpu.product": ("NVIDIA-{upper}", "Tesla-{upper}"),
    "cloud.google.com/gke-accelerator": ("nvidia-{lower}", "nvidia-tesla-{lower}"),
    "karpenter.k8s.aws/instance-gpu-name": ("{lower}",),
    "eks.amazonaws.com/instance-gpu-name": ("{lower}",),
}
_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"(?P<key>([a-z0-9.-]{{1,253}}/)?{_NAME})=(?P<value>({_NAME})?)", re.ASCII)
# It leaves room in a label's value for the longest spelling.
_MAX_TYPE_LENGTH = 50
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def with_selectors(spec: Json, texts: Sequence[str]) -> Json:
    """Each text is one LABEL=VALUE, or several with commas, as for kubectl."""
    labels: dict[str, str] = {}
    for pair in (each.strip() for text in texts for each in text.split(",")):
        if not (match := _LABEL.fullmatch(pair)):
            raise Error(
                f"--node-selector {pair}: expected LABEL=VALUE, such as pool=spot; "
                "`kubectl get nodes --show-labels` lists them"
            )
        if labels.setdefault(match["key"], match["value"]) != match["value"]:
            raise Error(f"--node-selector gives {match['key']} two values, and a node has one")
    return merge(spec, {"template": {"spec": {"nodeSelector": labels}}}) if labels else spec


def with_gpu_type(spec: Json, typed: str, nodes: Sequence[Json] = ()) -> Json:
    """For the master and the workers, in place of any earlier type."""
    name = "-".join(typed.split())
    if len(name) > _MAX_TYPE_LENGTH or not re.fullmatch(_NAME, name, re.ASCII):
        raise Error(f"--gpu-type {typed}: expected one type, such as t4, a100 or a100-80gb")
    bare = re.sub("^(nvidia-)?(tesla-)?", "", name.lower())
    choices = []
    for label, spellings in _SPELLINGS.items():
        usual = {each.format(lower=bare, upper=bare.upper()) for each in spellings}
        found = {value for value in _values(nodes, label) if _is_of_type(value, bare)}
        choices.append({"key": label, "operator": "In", "values": sorted(usual | found)})
    for role in ("master", "worker"):
        # A role's terms replace the job's, and a node need meet only one term.
        pod = merge(spec.get("template") or {}, spec.get(role, {}).get("template") or {})
        terms: list[Json] = []
        for term in _terms(pod) or [{}]:
            own = [each for each in term.get("matchExpressions", ()) if not _is_a_type(each)]
            joined = (term | {"matchExpressions": [*own, choice]} for choice in choices)
            terms += [each for each in joined if each not in terms]
        affinity = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}
        spec = merge(spec, {role: {"template": {"spec": {"affinity": affinity}}}})
    return spec


def lacking_nodes(spec: JobSpec, gpu_type: str | None, nodes: Sequence[Json]) -> Iterator[str]:
    """Only warnings, since a pool that scales from zero has no node until a pod asks for one."""
    waits = "the job will wait until the cluster adds one"
    for role in dict.fromkeys(task.role for task in spec.tasks):
        wanted = user_template(spec, role)["spec"].get("nodeSelector")
        if isinstance(wanted, dict) and not any(
            all(_labels(node).get(key) == value for key, value in wanted.items()) for node in nodes
        ):
            pairs = ", ".join(f"{key}={value}" for key, value in wanted.items())
            there = sorted(f"{key}={value}" for key in wanted for value in _values(nodes, key))
            yield f"no node has {pairs}{_there_are(there)}: {waits}"
    if gpu_type:
        terms = _terms(user_template(spec, spec.leader.role))
        choices = [each for term in terms for each in term["matchExpressions"] if _is_a_type(each)]
        if not any(_values(nodes, each["key"]) & set(each["values"]) for each in choices):
            there = sorted({value for label in _SPELLINGS for value in _values(nodes, label)})
            hint = "" if there else ". No node names its GPU at all, so try --node-selector"
            yield f"no node has a GPU of type {gpu_type}{_there_are(there)}: {waits}{hint}"


def _there_are(names: Sequence[str]) -> str:
    return f" (there are: {', '.join(names[:8])})" if names else ""


def _is_of_type(value: str, name: str) -> bool:
    """By whole words, since an A10 is no A100. Nor is a slice of a card the card."""
    has, wanted = (set(re.split(r"[-_]", text.lower())) for text in (value, name))
    return wanted <= has and ("mig" in has) == ("mig" in wanted)


def _is_a_type(expression: Json) -> bool:
    return expression.get("key") in _SPELLINGS and expression.get("operator") == "In"


def _terms(pod: Json) -> list[Json]:
    try:
        affinity = pod.get("spec", {}).get("affinity", {}).get("nodeAffinity", {})
        terms = affinity.get(_REQUIRED, {}).get("nodeSelectorTerms", [])
        return [
            term | {"matchExpressions": list(map(dict, term.get("matchExpressions", ())))}
            for term in terms
        ]
    except (AttributeError, TypeError, ValueError):
        raise Error(
            "--gpu-type cannot add to the template's nodeAffinity: it is malformed"
        ) from None


def _labels(node: Json) -> Json:
    return dict(node["metadata"].get("labels", {}))


def _values(nodes: Sequence[Json], label: str) -> set[str]:
    return {labels[label] for labels in map(_labels, nodes) if label in labels}
