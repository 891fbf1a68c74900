"""Listings, mistakes and faults, against a real store."""

import glob
import itertools
import random
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from qnd_api.stores import connections, downloads, globs
from qnd_api.stores.client import PIECE_BYTES, Client, in_parallel, is_known_to_job
from qnd_api.stores.errors import GoneError, StoreError
from store import ACCESS_KEY, SECRET_KEY, Proxy, every_cloud
from training import free_ports

NAMES = [
    *(
        "train-0",
        "train-1",
        "train-10",
        "eval-0",
        ".hidden",
        "a b+c%20&é#.txt",
        "x[1]",
        "AccessDenied",
    ),
    *("deep/train-2", "deep/er/train-3", "deep/.cache/train-4", "deeper/train-5"),
]
PATTERNS = [
    *("[^a]*", "[[:alpha:]]*", "\\*"),
    *("*", "train-*", "train-?", "train-[01]", "**", "**/train-*", "deep/**", "deep/**/train-?"),
    *("*/train-*", "*/*/*", ".*", "a b*", "a b+c%20&é#.txt", "deep", "nothing*", "deep//train-2"),
]


@every_cloud
def test_a_glob_matches_what_it_would_on_a_disk(store, tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    store.push(tmp_path, "data")

    def found(pattern):
        objects = globs.find(store.client, f"{store.url}/data/{pattern}")
        return sorted(store.client.read(each.url)[0].decode() for each in objects)

    for pattern in PATTERNS:
        paths = (tmp_path / name for name in glob.glob(pattern, root_dir=tmp_path, recursive=True))
        assert found(pattern) == sorted(p.read_text() for p in paths if p.is_file()), pattern
    assert found("x[1]") == ["x[1]"]


@pytest.mark.thorough
@every_cloud
def test_a_listing_of_more_than_one_page_is_whole(store):
    names = [f"{number:04}" for number in range(1005)]
    in_parallel(lambda name: store.put(name, b""), names)

    assert store.keys() == names
    assert len(globs.find(store.client, f"{store.url}/*")) == len(names)


@pytest.fixture
def web_server(tmp_path):
    class Files(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(tmp_path / "nothing")

    with HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_mistake_is_named_and_no_key_is(store, web_server, monkeypatch):
    monkeypatch.setattr(connections, "FIRST_SECONDS", 1.0)
    endpoint, nowhere = store.variables["AWS_ENDPOINT_URL"], f"http://127.0.0.1:{free_ports(1)[0]}"
    cases = [
        ("s3://missing/a", {}, f"{endpoint} has no bucket missing"),
        (f"s3://{ACCESS_KEY}:{SECRET_KEY}@bucket/a", {}, "a bucket's name alone"),
        (store.url, {"AWS_ACCESS_KEY_ID": f"{ACCESS_KEY}2"}, "check AWS_ACCESS_KEY_ID"),
        (store.url, {"AWS_SECRET_ACCESS_KEY": f"{SECRET_KEY}2"}, "check AWS_SECRET_ACCESS_KEY"),
        (store.url, {"AWS_SECRET_ACCESS_KEY": ""}, "set both"),
        (store.url, {"AWS_SESSION_TOKEN": SECRET_KEY}, "renew AWS_SESSION_TOKEN"),
        (store.url, {"AWS_ACCESS_KEY_ID": f"\ufeff{ACCESS_KEY}\n2"}, "cannot be sent"),
        (store.url, {"AWS_ENDPOINT_URL": nowhere}, f"{nowhere} cannot be reached (connection ref"),
        (store.url, {"AWS_ENDPOINT_URL": web_server}, "does not answer as an object store does"),
        (store.url, {"AWS_ENDPOINT_URL": endpoint.replace("http", "https")}, "does not speak TLS"),
        (store.url, {"AWS_ENDPOINT_URL": endpoint.removeprefix("http://")}, "must look like"),
    ]
    for url, wrong, words in cases:
        with pytest.raises(StoreError) as caught:
            Client(environment=store.variables | wrong).find(url)
        text = str(caught.value)
        assert (words in text, caught.value.may_pass) == (True, False), text
        assert not any(key in text for key in (ACCESS_KEY, SECRET_KEY, "\n"))


def test_without_keys_the_way_out_is_named(store, web_server, tmp_path):
    # With no keys a client asks a metadata service, so it is given ours.
    env = {name: value for name, value in store.variables.items() if "KEY" not in name}
    env |= {"AWS_METADATA_ENDPOINT": web_server, "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "qnd_api.stores", "data", store.url, tmp_path]

    done = subprocess.run(command, env=env, capture_output=True, text=True)

    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "no keys were found: set AWS_ACCESS_KEY_ID and" in done.stderr


@every_cloud
def test_values_may_end_in_a_newline(store):
    store.put("a", b"text")
    sloppy = {name: f"{value}\r\n" for name, value in store.variables.items()}

    assert Client(environment=sloppy).read(f"{store.url}/a")[0] == b"text"


@pytest.mark.parametrize("fault", [429, 503, Proxy.DROP, Proxy.LOSE_ANSWER, Proxy.CUT_ANSWER, 500])
@every_cloud
@pytest.mark.thorough(after=5)
def test_faults_lose_nothing(store, proxy, tmp_path, fault):
    content = random.Random(1).randbytes(PIECE_BYTES + 5)
    (tmp_path / "sent").write_bytes(content)
    client = Client(environment=proxy.variables, is_patient=True)
    client.find(store.url)
    # Each kind of request fails at first.
    seen = set()

    def at_first(method, path):
        kind = method, path.partition("uploadId")[0]
        is_new = kind not in seen
        seen.add(kind)
        return fault if is_new else None

    proxy.fault = at_first
    client.upload(tmp_path / "sent", f"{store.url}/data/large")
    downloads.fetch_data(client, f"{store.url}/data", tmp_path / "back")

    assert (tmp_path / "back/large").read_bytes() == content


def test_a_store_that_is_away_is_waited_for_and_then_given_up(store, proxy, monkeypatch):
    store.put("a", b"text")
    monkeypatch.setattr(connections, "QUIET_SECONDS", 0)
    warnings = []
    client = Client(environment=proxy.variables, warn=warnings.append)
    client.find(store.url)
    # More failures than the library's own tries. A proxy's 404 is no missing file.
    failures = itertools.chain([404, 502, 502, 502, 502, 503, 503], itertools.repeat(None))
    proxy.fault = lambda *_: next(failures)

    assert client.read(f"{store.url}/a")[0] == b"text"
    assert len(warnings) == 1

    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.5)
    proxy.fault = lambda *_: 503
    with pytest.raises(StoreError, match="answers 503") as caught:
        client.read(f"{store.url}/a")
    assert caught.value.may_pass


@every_cloud
def test_an_object_that_changes_is_not_pieced_together_from_two(store, tmp_path):
    for old in (b"old", bytes(PIECE_BYTES + 1)):
        store.put("a", old)
        known = [store.client.find(f"{store.url}/a"), *store.client.walk(store.url)]
        store.put("a", b"new")

        for each, start in itertools.product(known, range(0, len(old), PIECE_BYTES)):
            with pytest.raises(GoneError):
                store.client.read_piece(each, start)


def test_a_slow_transfer_finishes(store, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1.0)
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0)
    content = random.Random(1).randbytes(PIECE_BYTES + 5)
    (tmp_path / "sent").write_bytes(content)
    signs_of_life = []
    client = Client(environment=proxy.variables, on_request=lambda: signs_of_life.append(1))
    proxy.slow_down(PIECE_BYTES / 3)

    client.upload(tmp_path / "sent", f"{store.url}/large")
    of_the_upload = len(signs_of_life)
    client.download(client.walk(store.url), tmp_path / "back")

    assert (tmp_path / "back").read_bytes() == content
    # A watchdog must not take either for a stall.
    assert min(of_the_upload, len(signs_of_life) - of_the_upload) > 10


def test_a_download_goes_on_where_its_connection_was_cut(store, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(connections, "_LEAST_TRIES", 2)
    store.put("a", content := random.Random(1).randbytes(PIECE_BYTES))
    client, listed = Client(environment=proxy.variables), store.client.walk(store.url)
    client.find(store.url)
    # More cuts than the library mends in two tries, each after half of what was asked for.
    cuts = iter([Proxy.CUT_ANSWER] * 9)
    proxy.fault = lambda *_: next(cuts, None)

    client.download(listed, tmp_path / "a")

    assert (tmp_path / "a").read_bytes() == content


@pytest.mark.parametrize("verb", ["PUT", "GET"])
def test_a_stalled_transfer_does_not(store, proxy, monkeypatch, verb):
    store.put("a", b"text")
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0)
    client, url = Client(environment=proxy.variables), f"{store.url}/a"
    client.find(url)
    is_over = threading.Event()
    proxy.fault = lambda *_: is_over.wait() and Proxy.DROP

    try:
        with pytest.raises(StoreError, match="timed out") as caught:
            client.write(url, bytes(1 << 20)) if verb == "PUT" else client.read(url)
    finally:
        is_over.set()
    assert caught.value.may_pass


@pytest.mark.parametrize(
    ("attempt", "generation", "leads", "is_known"),
    [("", "", "", False), ("a-b-1", "0", "1", False), ("a-b-2", "", "1", True),
     ("a-b-1", "1", "1", True), ("a-b-1", "0", "0", True)],
)  # fmt: skip
def test_only_a_jobs_first_leader_is_impatient(attempt, generation, leads, is_known):
    env = {"QND_ATTEMPT_ID": attempt, "QND_GENERATION": generation, "QND_IS_LEADER": leads}

    assert is_known_to_job(env) == is_known
