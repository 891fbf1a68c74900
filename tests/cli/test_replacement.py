"""What a job keeps of the one that it replaces, and how jobs compare."""

import json

import pytest

from command import write_job
from qnd_client import Error
from qnd_client.jobs.comparison import compare
from qnd_client.submission import arguments, job_builder, provenance
from qnd_client.submission.request import ClusterRequest


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Gives the spec without its defaults. Each call replaces the jobs of the calls before."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("import argparse")
    (tmp_path / "needs.txt").touch()
    stored = {}

    def draft(target="train.py", **options):
        request = ClusterRequest(target, **options)
        drafted = job_builder.build(
            request,
            model=dict,
            earlier=lambda metadata: stored.get(metadata["name"]),
            keeps_flags=request.replace,
        )
        provenance.stamp(drafted)
        stored.update({job.metadata.name: job.to_json() for job in drafted.jobs})
        return drafted.jobs[-1].spec.to_short_json()

    draft.stored = stored
    return draft


ALL = {
    "fit": True,
    "workers": 2,
    "gpus": 1,
    "memory": "1Gi",
    "env": {"A": 1, "B": 2},
    "data": ["a:/a", "b:/b"],
    "env_from_secret": "s",
    "requirements": "needs.txt",
    "output": "s3://a/b",
    "args": ["--rate", 0.1, "--epochs=3"],
}


@pytest.mark.parametrize("way", [{"replace": True}, {"resume": True}])
@pytest.mark.parametrize("again", [{}, ALL])
def test_what_is_not_given_again_stays_and_what_is_does_not_double(submit, way, again):
    first = submit(**ALL)

    assert submit(**way, **again) == first


def test_what_is_given_again_takes_its_place(submit):
    first = submit(**ALL)

    second = submit(replace=True, workers=3, env="B=3", data="c:/b", args=["--rate=0.2"])

    assert {field: value for field, value in second.items() if value != first[field]} == {
        "worker": first["worker"] | {"replicas": 3},
        "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "3"}],
        "data": [{"claimName": "a", "mountPath": "/a"}, {"claimName": "c", "mountPath": "/b"}],
        "args": ["--epochs=3", "--rate=0.2"],
    }
    assert submit(resume=True, args=["--rate=0.3"])["args"] == ["--rate=0.3"]


def test_a_job_of_an_earlier_release_or_one_that_was_scaled_keeps_its_shape(submit):
    first = submit(**ALL)
    del submit.stored["train"]["metadata"]["annotations"]
    submit.stored["train"]["spec"]["worker"]["replicas"] = 5
    submit.stored["train"]["spec"]["suspend"] = True

    assert submit(replace=True) == first | {"worker": first["worker"] | {"replicas": 5}}


def test_edits_of_a_manifest_count_beside_the_options_that_were_given_with_it(submit, tmp_path):
    command, env = ["python", "train.py"], [{"name": "OLD", "value": "1"}]
    submit(write_job(tmp_path, command=command, ps={"replicas": 1}, env=env), workers=2, env="A=1")

    spec = submit(write_job(tmp_path, command=command, args=["-v"]), replace=True)

    assert (spec["worker"], spec["args"], "ps" in spec) == ({"replicas": 2}, ["-v"], False)
    assert spec["env"] == [{"name": "A", "value": "1"}]


def test_a_sweep_that_grows_gives_its_new_job_the_options_of_the_old(submit):
    submit(sweep="rate=1,2", workers=2, output="s3://a/b", args=["-v"], max_parallel=1)

    spec = submit(sweep="rate=1,2,3", replace=True)

    assert (spec["args"], spec["set"], spec["output"]) == (
        ["-v"],
        ["--rate=3"],
        {"url": "s3://a/b/3"},
    )
    assert (spec["worker"]["replicas"], spec["sweep"]["maxParallel"]) == (2, 1)


@pytest.mark.parametrize(
    ("how", "kept"), [({"resume": True}, ["--rate=0.5"]), ({"fresh": True}, None)]
)
def test_a_trial_that_goes_on_from_its_output_keeps_its_values(submit, how, kept):
    search = {"sweep": "rate=0.0..1.0", "trials": 2, "goal": "min:loss"}
    submit(**search)
    submit.stored["train-00"]["status"]["trial"] = {"values": ["--rate=0.1"]}
    submit.stored["train-01"]["status"]["trial"] = {"values": ["--rate=0.5"]}

    assert submit(**search, **how).get("set") == kept
    assert "set" not in submit(**search | {"trials": 3}, **how)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("--a 1 --b=2", "--a=3", "--b=2 --a=3"),
        ("--a -1 -2 --b", "--b", "--a -1 -2 --b"),
        ("data --a 1", "other", "other --a 1"),
        ("data --a 1 --a 2", "--a 3", "data --a 3"),
    ],
)
def test_new_flags_replace_those_of_their_names(old, new, words):
    assert arguments.updated(old.split(), new.split()) == words.split()


def job(name, args, phase="Succeeded", code="same", **metrics):
    notes = {"tfqnd.dev/origin": json.dumps({"code": code})}
    status = {"phase": phase, "metrics": metrics}
    return {
        "metadata": {"name": name, "annotations": notes},
        "spec": {"args": args.split()},
        "status": status,
    }


JOBS = [
    job("none", "--steps 9", "Failed"),
    job("early", "--steps 9 --rate 3", "Running", loss=0.1, accuracy=0.99),
    job("a", "--steps=9 --rate=1 --deep", loss=0.5, accuracy=0.9),
    job("b", "--steps 9 --rate 2", code="edited", loss=0.4, accuracy=0.8),
]


@pytest.mark.parametrize(
    ("by", "mode", "order"),
    [
        ("loss", None, "ba"),
        ("accuracy", None, "ab"),
        ("val_loss", None, "ba"),
        ("loss", "max", "ab"),
    ],
)
def test_the_best_of_those_that_succeeded_comes_first(by, mode, order):
    assert [row.name for row in compare(JOBS, by, mode)] == [*order, "early", "none"]


def test_only_what_differs_is_shown_and_an_unknown_metric_is_named():
    assert compare(JOBS)[2].flags == {"(code)": "same", "rate": "1", "deep": "true"}
    with pytest.raises(Error, match="no job has the metric acc: give one of loss, accuracy"):
        compare(JOBS, "acc")
