"""How a task is told of its peers. Supervisors use it too, so it loads quickly."""

import json
from collections.abc import Mapping

_HOST_FLAGS = {"master_host": "master", "ps_hosts": "ps", "worker_hosts": "worker"}
FLAGS = (*_HOST_FLAGS, "task_type", "task_index")

# Each role's addresses.
Hosts = Mapping[str, list[str]]


def flags(hosts: Hosts, role: str, index: int) -> dict[str, object]:
    listed = {flag: ",".join(hosts[each]) for flag, each in _HOST_FLAGS.items() if each in hosts}
    return {**listed, "task_type": role, "task_index": index}


def tf_config(hosts: Hosts, role: str, index: int) -> str:
    config = {
        "cluster": {_tensorflow_name(each): addresses for each, addresses in hosts.items()},
        "task": {"type": _tensorflow_name(role), "index": index},
    }
    return json.dumps(config, separators=(",", ":"))


def _tensorflow_name(role: str) -> str:
    # TensorFlow 2 refuses a task type named "master".
    return "chief" if role == "master" else role
