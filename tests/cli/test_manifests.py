import json

import pytest

from qnd_api.errors import Error
from qnd_client.manifests.documents import MAX_BYTES, read_documents
from qnd_client.manifests.jobs import find_jobs, parse_job

JOB = """\
apiVersion: tfqnd.dev/v1
kind: TFQndJob
metadata:
  name: demo
spec:
  command: [python, "tr\u00e4in/\U0001f600.py"]
  worker:
    replicas: 2
"""
AS_JSON = {
    "apiVersion": "tfqnd.dev/v1",
    "kind": "TFQndJob",
    "metadata": {"name": "demo"},
    "spec": {"command": ["python", "tr\u00e4in/\U0001f600.py"], "worker": {"replicas": 2}},
}
CLAIM = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}


def read_one_job(path):
    (document,) = find_jobs(path, read_documents(path))
    return parse_job(document)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        JOB,
        JOB.replace("\n", "\r\n"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        b"\xfe\xff" + JOB.encode("utf-16-be"),
        f"# a comment\n---\n---\nkind: ConfigMap\n---\n{JOB}---\n",
        JOB + "  ps:\n  args: null\nstatus: {phase: Succeeded}\n",
        JOB.replace("replicas: 2", "<<: {replicas: 1}\n    replicas: 2.0"),
        json.dumps(AS_JSON, indent="\t").replace("/", "\\/"),
        json.dumps(CLAIM) + "\n" + json.dumps(AS_JSON),
        json.dumps({"kind": "List", "items": [CLAIM, AS_JSON]}),
    ],
)
def test_a_job_reads_the_same_however_it_was_saved(saved, content):
    job = read_one_job(saved(content))
    assert (job.spec.to_short_json(), job.status.phase) == (AS_JSON["spec"], "Pending")


@pytest.mark.parametrize(
    ("word", "value"),
    [
        *[("007", 7), ("010", 8), ("08", 8), ("0x1f", 31), ("1_000", 1000), ("1.10", 1.1)],
        *[("1e-3", 0.001), ("no", False), ("n", False), ("Y", True), ("'no'", "no")],
        *[("1:30", "1:30"), ("2026-01-01", "2026-01-01"), ("!!str 7", "7"), ("=", "=")],
    ],
)
def test_words_mean_what_they_do_to_kubectl(saved, word, value):
    (document,) = read_documents(saved(f"word: {word}"))
    assert (document.value["word"], type(document.value["word"])) == (value, type(value))


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            JOB.replace("worker", "workers"),
            r":7: spec.workers: unknown field; did you mean worker\?",
        ),
        (JOB.replace("replicas", "replica"), ":8: spec.worker.replica: .* did you mean replicas"),
        (JOB + "  run_policy: {}\n", ":9: spec.run_policy: .* did you mean runPolicy"),
        (JOB.replace("demo", "demo\n  namespce: a"), ":5: metadata.namespce: .* mean namespace"),
        (JOB + "  args:\n    - --steps\n    - 1e3\n", r":11: spec.args\[1\]: .* 1000: put it in"),
        (JOB.replace("demo", "My_Job"), ":4: metadata.name: 'My_Job' must start with"),
        (JOB.replace(": 2", ": -1"), ":8: spec.worker.replicas: must be greater .* not -1"),
        (JOB.replace("/v1", "/v2"), ":1: apiVersion: must be 'tfqnd.dev/v1'"),
        (JOB + "  worker: {}\n", ":9: duplicate key worker, first on line 7"),
        (JOB.replace("    replicas", "\treplicas"), ":8: not valid YAML: .* not tabs"),
        (JOB.replace(": tfqnd", ":\xa0tfqnd"), "no-break space"),
        (JOB + "  args: [*.txt]\n", ":9: "),
        (JOB.replace("\U0001f600", "").encode("latin-1"), ":6: not UTF-8"),
        ("kind: TFJob", "with `qnd convert`"),
        (json.dumps(CLAIM), "holds no TFQndJob, only PersistentVolumeClaim"),
        ("", "holds no TFQndJob"),
        ("import qnd", ":1: expected an object"),
        pytest.param("a: " + "[" * 100 + "]" * 100, "nested more than 64", id="deep"),
        pytest.param('{"a": ' * 5000, "nested more than 64", id="deep-json"),
        pytest.param(ALIAS_BOMB, "more than 100000 values", id="aliases"),
        pytest.param("#" * (MAX_BYTES + 1), r"larger than a manifest may be \(2 MiB\)", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_line(saved, content, message):
    with pytest.raises(Error, match=message):
        read_one_job(saved(content))
