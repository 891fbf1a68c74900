import pytest

from qnd_api import install_packages, names
from qnd_api.kube.resources import JOBS, PODS


@pytest.fixture
def waiting(lab, monkeypatch):
    """A job whose pods stay in their init containers."""
    obey = lab._obey
    monkeypatch.setattr(
        lab, "_obey", lambda n: "deletionTimestamp" in lab.pods()[n]["metadata"] and obey(n)
    )
    lab.submit(pip=["one"], worker={"replicas": 1})
    lab.settle()
    return lab


def resolve(lab, text):
    lab.api.logs["job-master-0"] = f"Collecting one\n{install_packages.RESOLVED}{text}\n"
    done = {"name": names.RESOLVE_CONTAINER, "state": {"terminated": {"exitCode": 0}}}
    lab.change("job-master-0", initContainerStatuses=[done])
    lab.settle()


def told(lab):
    pods = lab.pods().values()
    return [pod["metadata"]["annotations"][names.REQUIREMENTS_ANNOTATION] for pod in pods]


def resolving(lab):
    steps = {
        name: [c["name"] for c in p["spec"]["initContainers"]] for name, p in lab.pods().items()
    }
    return [name for name, own in steps.items() if names.RESOLVE_CONTAINER in own]


def test_only_the_first_leader_resolves_and_the_status_has_its_list_before_any_pod(waiting):
    assert (resolving(waiting), told(waiting)) == (["job-master-0"], ["", ""])
    waiting.api.writes.clear()

    resolve(waiting, '["one==1"]')

    assert [verb for verb, _ in waiting.api.writes] == ["replace", "patch", "patch"]
    assert (waiting.status()["requirements"], told(waiting)) == (["one==1"], ['["one==1"]'] * 2)

    waiting.restart_operator()
    waiting.api.remove(PODS.path("lab", "job-master-0"))
    waiting.settle(60)

    assert waiting.status()["attempt"] == 2
    assert (resolving(waiting), told(waiting)) == ([], ['["one==1"]'] * 2)


@pytest.mark.parametrize(
    ("edit", "resolves_again"), [({"pip": ["two"]}, True), ({"args": ["--more"]}, False)]
)
def test_only_an_edit_of_what_they_depend_on_resolves_them_again(waiting, edit, resolves_again):
    resolve(waiting, '["one==1"]')
    job = waiting.api.objects[path := JOBS.path("lab", "job")]
    job["metadata"]["generation"] += 1
    waiting.api.put(path, job | {"spec": job["spec"] | edit})
    waiting.settle(60)

    assert waiting.status()["attempt"] == 2
    assert bool(resolving(waiting)) == (told(waiting) == ["", ""]) == resolves_again


def test_a_log_that_cannot_be_read_yet_is_asked_for_again(waiting):
    resolve(waiting, '["one==')
    assert told(waiting) == ["", ""]

    waiting.api.logs["job-master-0"] = f"{install_packages.RESOLVED}[]\n"
    waiting.settle(5)

    assert told(waiting) == ["[]", "[]"]
