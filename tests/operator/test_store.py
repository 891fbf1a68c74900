import itertools

import pytest

from qnd_api import names
from qnd_operator.store import JobKey, job_store

KEY = JobKey("lab", "demo")


def job(uid, version):
    metadata = {"namespace": "lab", "name": "demo", "uid": uid, "resourceVersion": str(version)}
    return {"metadata": metadata}


def versions(store):
    return [body["metadata"]["resourceVersion"] for body in store.of(KEY)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_news_may_arrive_in_any_order(order):
    store = job_store(lambda _: None)
    news = [
        lambda: store.learned(job("old", 8)),
        lambda: store.heard(job("old", 9), deleted=True),
        lambda: store.learned(job("new", 10)),
        lambda: store.heard(job("new", 11), deleted=False),
    ]
    for index in order:
        news[index]()
    assert versions(store) == ["11"]


@pytest.mark.parametrize(("listed_at", "left"), [(4, ["5"]), (6, [])])
def test_a_list_removes_only_what_is_older_than_it(listed_at, left):
    store = job_store(lambda _: None)
    store.heard(job("a", 5), deleted=False)
    store.keep_only(set(), among=[KEY], version=listed_at)
    assert versions(store) == left


def test_a_watch_owes_an_event_only_for_a_change_that_it_has_not_told():
    store = job_store(lambda _: None)
    store.heard(job("a", 5), deleted=False)
    store.learned(job("a", 5))
    assert store.silent_seconds() == 0

    store.learned(job("a", 6))
    assert store.silent_seconds() > 0
    store.heard(job("a", 6), deleted=False)
    assert store.silent_seconds() == 0


def test_a_job_keeps_only_the_annotations_that_its_tasks_are_told_of():
    store, body = job_store(lambda _: None), job("a", 5)
    told = {names.ORIGIN_ANNOTATION: "{}", names.RESUME_ANNOTATION: "true"}
    body["metadata"]["annotations"] = told | {"kubectl.kubernetes.io/last-applied": "{}"}

    store.heard(body, deleted=False)

    assert store.of(KEY)[0]["metadata"]["annotations"] == told
