"""A leader that dies, or is given up for lost, at each request of a save."""

import itertools
import json
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf

from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import Snapshot
from qnd.process.errors import StorageError
from qnd.storage import (
    background,
    bucket,
    checkpoint_cache,
    checkpoints,
    fence,
    files,
    output_folder,
    saving,
)
from qnd.storage.checkpoints import Checkpoints
from qnd_api.stores import client as clients
from qnd_api.stores.client import Client
from store import Proxy, every_cloud


class KilledError(Exception):
    pass


@pytest.fixture
def one_request_at_a_time(monkeypatch):
    def at_once(path, work, **_):
        work()
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr(clients, "THREADS", 1)
    monkeypatch.setattr(background, "later", at_once)


def save(folder, step, author):
    def write(prefix):
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=["a"], shape_and_slices=[""], tensors=[author]
        )

    kept = Checkpoints(folder, keep=1)
    saving.save(
        kept,
        step,
        Snapshot(
            write=write, position=DataPosition.beginning(seed=author, data="", epochs=1, readers=1)
        ),
    )
    background.wait()
    kept.tidy()


def author_of(checkpoint):
    return int(checkpoints.value_of(checkpoint, "a")), checkpoints.position_of(checkpoint).seed


@contextmanager
def leading(folder):
    """Gives the checkpoint that it resumes from."""
    with mock.patch.object(fence, "_names", {}), output_folder.claimed(folder):
        Checkpoints(folder).take_over()
        yield Checkpoints(folder).to_resume_from()


@contextmanager
def before_request(number, then, *, only_writes=False):
    """The request goes out once `then` has returned. Gives a list that tells if it came to that."""
    original, count, came = Client._call, itertools.count(), []

    def call(client, verb, *rest, **options):
        is_counted = not (only_writes and verb in ("read", "list"))
        if not came and is_counted and next(count) == number:
            came.append(True)
            then()
        return original(client, verb, *rest, **options)

    with mock.patch.object(Client, "_call", call):
        yield came


def litter(store, name):
    listed = json.loads(store.get(f"{name}/.qnd-commits.json"))["files"].values()
    ids = {entry["id"] for entry in listed}
    pieces = [key for key in store.keys(f"{name}/.qnd-pieces") if key.split("-")[0] not in ids]
    return pieces + store.keys(f"{name}/.qnd-stage")


@pytest.mark.usefixtures("one_request_at_a_time")
@pytest.mark.parametrize("step", [2, 1], ids=["the next step", "the same step again"])
@every_cloud
@pytest.mark.thorough(after=1)
def test_a_leader_killed_in_a_save_leaves_a_checkpoint_and_no_litter(store, step):
    def kill():
        raise KilledError

    authors = set()
    for number in itertools.count():
        folder = f"{store.url}/{number}"
        with suppress(KilledError), leading(folder):
            save(folder, 1, author=1)
            with before_request(number, kill, only_writes=True) as came:
                save(folder, step, author=2)

        with leading(folder) as checkpoint:
            author, of_position = author_of(checkpoint)
            assert author == of_position or step == 1
            authors.add(author)
            assert litter(store, number) == []
            save(folder, 3, author=3)
        own = [".qnd-lock", "checkpoint", "model.ckpt-3.data-00000-of-00001", "model.ckpt-3.index"]
        assert sorted(files.names(folder)) == [*own, "place-3.json"]
        if not came:
            break
    assert authors == {1, 2}


@pytest.mark.usefixtures("one_request_at_a_time")
@every_cloud
@pytest.mark.parametrize("only_writes", [True, False])
@pytest.mark.thorough(after=1)
def test_a_lost_leader_cannot_undo_its_successors_work(store, monkeypatch, only_writes):
    monkeypatch.setattr(bucket, "_MAX_AT_ONCE", 10)

    def work(folder, author):
        save(folder, 2, author)
        for name, size in (("small", 1), ("large", 11)):
            with files.replacing(f"{folder}/{name}") as path:
                Path(path).write_text(str(author) * size)

    for number in itertools.count():
        folder = f"{store.url}/{number}"

        def succeed(folder=folder):
            with leading(folder):
                work(folder, author=2)

        error = ""
        try:
            with leading(folder):
                save(folder, 1, author=1)
                with before_request(number, succeed, only_writes=only_writes) as came:
                    work(folder, author=1)
                files.remove(f"{folder}/small")
        except StorageError as caught:
            error = str(caught)
        if not came:
            break
        assert "another leader has taken" in error, number
        assert Checkpoints(folder).steps() == [2]
        assert author_of(Checkpoints(folder).to_use()) == (2, 2), number
        assert [store.get(f"{number}/{name}") for name in ("small", "large")] == [b"2", b"2" * 11]
    assert number > 10


@pytest.mark.parametrize(
    ("turns", "is_refused"),
    [
        (["a-1 0", "a-1 0"], False),
        (["a-1 0", "a-1 1", "a-2 1"], False),
        (["a-1 1", "a-1 0"], True),
        (["a-10 0", "a-9 5"], True),
        (["a-3 0", "b-1 0", "a-3 0"], True),
        (["a-3 0", "b-1 0", "a-4 0"], False),
        (["a-3 0", " ", " "], False),
    ],
)
def test_an_earlier_pod_cannot_take_the_output_back(store, monkeypatch, turns, is_refused):
    def claims(turn):
        attempt, generation = turn.split(" ")
        monkeypatch.setenv("QND_ATTEMPT_ID", attempt)
        monkeypatch.setenv("QND_GENERATION", generation)
        with suppress(StorageError), fence.leading(store.url):
            return True
        return False

    assert list(map(claims, turns)) == [True] * (len(turns) - 1) + [not is_refused]


@every_cloud
def test_a_write_that_was_held_up_does_not_land_after_a_successors(store):
    url = f"{store.url}/a"

    def succeed():
        with leading(store.url):
            files.replace_text(url, "successor")

    for _ in ("a new file", "one that exists"):
        with (
            leading(store.url),
            before_request(0, succeed, only_writes=True),
            pytest.raises(StorageError, match="another leader has taken"),
        ):
            files.replace_text(url, "lost leader")
        assert store.get("a") == b"successor"
        store.put("a", b"earlier")


def test_a_store_that_ignores_conditions_is_refused(store, monkeypatch):
    def write_anyway(client, url, content, version):
        client.write(url, content)
        return True

    monkeypatch.setattr(Client, "write_over", write_anyway)

    with pytest.raises(StorageError, match="ignores conditional writes"), leading(store.url):
        pass


@pytest.fixture
def through_proxy(proxy, monkeypatch):
    for name, value in proxy.variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("through_proxy")
def test_a_store_that_refuses_quoted_etags_works_and_is_fenced(store, proxy):
    proxy.refusal = lambda headers: '"' in headers.get("If-Match", "") and (412, "Precondition")

    with leading(store.url):
        save(store.url, 1, author=1)
        with mock.patch.object(checkpoint_cache, "_copies", {}), leading(store.url) as checkpoint:
            assert author_of(checkpoint) == (1, 1)
            save(store.url, 2, author=2)
        with pytest.raises(StorageError, match="another leader has taken"):
            save(store.url, 2, author=1)

    assert author_of(Checkpoints(store.url).to_use()) == (2, 2)


@pytest.mark.usefixtures("through_proxy")
def test_a_store_that_refuses_true_conditions_is_refused_at_once(store, proxy):
    proxy.refusal = lambda headers: "If-Match" in headers and (412, "Precondition")

    with pytest.raises(StorageError, match="whose condition holds"), fence.leading(store.url):
        pass


@pytest.mark.usefixtures("through_proxy")
@every_cloud
def test_a_commit_whose_answer_is_lost_counts_once(store, proxy):
    answers = itertools.cycle([Proxy.LOSE_ANSWER, None, None])
    proxy.fault = lambda verb, path: next(answers) if verb == "PUT" and "commits" in path else None

    with leading(f"{store.url}/run"):
        save(f"{store.url}/run", 1, author=1)

    assert author_of(f"{store.url}/run/model.ckpt-1") == (1, 1)
    assert litter(store, "run") == []


@pytest.mark.parametrize("harm", ["lost", "cut", "changed"])
def test_a_damaged_checkpoint_is_set_aside(store, harm, capsys):
    with leading(store.url):
        save(store.url, 1, author=1)
        with mock.patch.object(Checkpoints, "tidy"):
            save(store.url, 2, author=2)
    (piece,) = bucket.parts_of(f"{store.url}/model.ckpt-2.data-00000-of-00001")
    store.client.write(piece.url, bytes(piece.size - (harm == "cut")))
    if harm == "lost":
        store.client.delete([piece.url])

    with mock.patch.object(checkpoint_cache, "_copies", {}), leading(store.url) as checkpoint:
        assert checkpoint == f"{store.url}/model.ckpt-1"
    assert "model.ckpt-2 is damaged" in capsys.readouterr().err
    assert "model.ckpt-2.index.damaged" in files.names(store.url)


def test_an_output_whose_record_is_lost_does_not_start_again(store):
    with leading(store.url):
        save(store.url, 1, author=1)
    pieces = store.keys(".qnd-pieces")
    store.client.delete([f"{store.url}/.qnd-commits.json"])

    with pytest.raises(StorageError, match="restore"), leading(store.url):
        pass
    assert store.keys(".qnd-pieces") == pieces
