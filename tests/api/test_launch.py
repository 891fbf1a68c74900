import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnd_api.launch import Launcher, escape, expand, trainer_container, user_template
from qnd_api.merging import merge
from qnd_api.tasks import Role, TaskId
from world import make_job

CLUSTER = {"ps": {"replicas": 1}, "worker": {"replicas": 2}, "evaluator": {"replicas": 1}}
FIT = ["python", "-m", "qnd.fit", "train.py"]


def launch(role, number=0, **spec):
    job = make_job(**spec)
    launcher = Launcher(job, address_of=lambda task: f"{task.name}:1", output_dir="/output")
    container = trainer_container(user_template(job.spec, role))
    container = launcher.complete(container, TaskId(role, number), result_file="/result")
    return container["args"], {v["name"]: v["value"] for v in container["env"]}


def test_a_task_gets_the_cluster_as_flags_and_as_tf_config():
    args, env = launch(Role.WORKER, 1, args=["-v"], **CLUSTER)

    assert args == [
        *("-v", "--master_host=master-0:1", "--ps_hosts=ps-0:1"),
        *("--worker_hosts=worker-0:1,worker-1:1", "--task_type=worker", "--task_index=1"),
        "--output_dir=/output",
    ]
    assert json.loads(env["TF_CONFIG"]) == {
        "cluster": {
            "chief": ["master-0:1"],
            "ps": ["ps-0:1"],
            "worker": ["worker-0:1", "worker-1:1"],
        },
        "task": {"type": "worker", "index": 1},
    }


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, ["--output_dir=/output"]),
        ({"injectFlags": False}, []),
        ({"args": ["--output_dir=x"]}, ["--output_dir=x"]),
        ({"args": ["--output_dir", "x"]}, ["--output_dir", "x"]),
        ({"command": ["train", "--output_dir=x"]}, []),
        ({"args": ["--output_dirs=x"]}, ["--output_dirs=x", "--output_dir=/output"]),
        (
            {"args": ["--note=see --output_dir"]},
            ["--note=see --output_dir", "--output_dir=/output"],
        ),
        (
            {"master": {"resources": {"limits": {"cpu": "1500m"}}}},
            ["--output_dir=/output", "--num_cores=2"],
        ),
    ],
)
def test_a_job_of_one_task_gets_no_cluster_and_no_flag_that_the_user_set(spec, expected):
    args, env = launch(Role.MASTER, **spec)
    assert args == expected
    assert "TF_CONFIG" not in env


@pytest.mark.parametrize(
    ("role", "number", "spec", "leads"),
    [
        (Role.MASTER, 0, {"injectFlags": False}, "1"),
        (Role.MASTER, 0, {"args": ["--output_dir=$(QND_OUTPUT_DIR)/a"]}, "1"),
        (Role.WORKER, 0, {}, "0"),
        (Role.WORKER, 0, {"master": {"replicas": 0}}, "1"),
        (Role.WORKER, 1, {"master": {"replicas": 0}}, "0"),
        (Role.PS, 0, {}, "0"),
        (Role.EVALUATOR, 0, {}, "0"),
    ],
)
def test_every_task_knows_the_output_and_whether_it_leads(role, number, spec, leads):
    _, env = launch(role, number, **CLUSTER | spec)
    assert (env["QND_OUTPUT_DIR"], env["QND_IS_LEADER"]) == ("/output", leads)


@pytest.mark.parametrize(
    ("spec", "threads"),
    [
        ({"command": FIT, "injectFlags": False}, "2"),
        ({"command": FIT}, "2"),
        ({"command": ["sh", "-c", "cd src && python -m qnd.fit train.py"]}, "2"),
        ({"command": FIT, "master": {}}, None),
        ({"command": ["python", "-m", "qnd.fitness"], "injectFlags": False}, None),
    ],
)
def test_an_ordinary_keras_script_gets_no_flags_and_threads_for_its_cpu_limit(spec, threads):
    args, env = launch(Role.MASTER, **{"master": {"resources": {"limits": {"cpu": 1.5}}}} | spec)
    assert args == []
    assert (env.get("TF_NUM_INTRAOP_THREADS"), env.get("TF_NUM_INTEROP_THREADS")) == (threads,) * 2


def test_the_largest_tf_config_fits_an_environment_variable():
    job = make_job("j" * 50, worker={"replicas": 499})
    host = f"{'j' * 50}-worker-499.{'j' * 50}.{'n' * 63}.svc:2222"
    launcher = Launcher(job, address_of=lambda _: host, output_dir="/output")
    container = launcher.complete({}, TaskId(Role.WORKER, 0), result_file="/result")
    assert 90_000 < max(len(variable["value"]) for variable in container["env"]) < 128 * 1024


@pytest.mark.parametrize(
    ("text", "expanded"),
    [("$(A)", "1"), ("$$(A)", "$(A)"), ("$$$(A)", "$1"), ("$(B)", "$(B)"), ("$A $(", "$A $(")],
)
def test_variables_expand_as_in_a_container(text, expanded):
    assert expand(text, {"A": "1"}) == expanded


@given(st.text("$()A "))
def test_escaped_text_survives_expansion(text):
    assert expand(escape(text), {"A": "1"}) == text


@pytest.mark.parametrize(
    ("base", "overlay", "merged"),
    [
        ({"a": {"x": 1}}, {"a": {"y": 2}}, {"a": {"x": 1, "y": 2}}),
        ({"a": 1, "b": 2}, {"a": None}, {"b": 2}),
        ({"args": ["a"]}, {"args": ["b"]}, {"args": ["b"]}),
        (
            {"containers": [{"name": "a", "x": 1}]},
            {"containers": [{"name": "b"}, {"name": "a", "y": 2}]},
            {"containers": [{"name": "a", "x": 1, "y": 2}, {"name": "b"}]},
        ),
        (
            {"env": [{"name": "A", "value": "1"}]},
            {"env": [{"name": "A", "valueFrom": {}}]},
            {"env": [{"name": "A", "valueFrom": {}}]},
        ),
        (
            {"volumeMounts": [{"name": "v", "mountPath": "/a"}]},
            {"volumeMounts": [{"name": "v", "mountPath": "/b"}]},
            {"volumeMounts": [{"name": "v", "mountPath": "/a"}, {"name": "v", "mountPath": "/b"}]},
        ),
    ],
)
def test_templates_merge_lists_by_name(base, overlay, merged):
    assert merge(base, overlay) == merged


@pytest.mark.parametrize(
    ("spec", "is_told"),
    [
        ({"worker": {"replicas": 1, "gpus": 1}}, False),
        ({"worker": {"replicas": 1, "gpus": 2}}, True),
        ({"worker": {"replicas": 1, "resources": {"limits": {"nvidia.com/gpu": 2}}}}, True),
        ({"worker": {"replicas": 1}, "env": [{"name": "QND_TRAINERS", "value": "2"}]}, True),
        ({"master": {"gpus": 2}, "env": [{"name": "QND_TRAINERS", "value": "1"}]}, False),
    ],
)
def test_every_fit_task_is_told_if_any_has_several_trainers(spec, is_told):
    _, env = launch(Role.MASTER, command=FIT, **spec)

    assert ("QND_SEVERAL_TRAINERS" in env) == is_told
