"""What the command, and a pod's first containers, do with a store."""

import hashlib
import io
import json
import random
import subprocess
import sys
import tarfile

import pytest

from command import qnd
from other_clouds import put_mark
from qnd_api.errors import Error
from qnd_api.stores import downloads
from qnd_api.stores.errors import StoreError
from qnd_client.submission import code_archive
from qnd_client.transfer import store_files
from store import AZURE, SECRET_KEY, every_cloud


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@every_cloud
def test_what_is_pushed_reaches_a_script_and_can_be_pulled(store, tmp_path):
    files = {"a b/é+%41.txt": b"text", "empty": b"", "large": random.Random(1).randbytes(9 << 20)}
    for name, content in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    (tmp_path / "copy.sh").write_text('cp -r "$1" copied; echo "$QND_OUTPUT_DIR" >told')

    pushed = qnd("push", tmp_path / "data", f"{store.url}/data/")
    options = "--data", f"{store.url}/data:/data", "--output", f"{store.url}/run"
    ran = qnd("run", "copy.sh", *options, "--", "/data", cwd=tmp_path)
    pulled = qnd("pull", f"{store.url}/data", tmp_path / "pulled")

    assert [done.returncode for done in (pushed, ran, pulled)] == [0, 0, 0], ran.stdout + ran.stderr
    assert contents(tmp_path / "copied") == contents(tmp_path / "pulled") == files
    assert (tmp_path / "told").read_text() == f"{store.url}/run\n"


@pytest.mark.parametrize(
    ("url", "names"),
    [("data", ["a/1.csv", "a/2.txt"]), ("data/a/1.csv", ["1.csv"]), ("data/**/*.txt", ["a/2.txt"])],
)
def test_data_may_be_a_folder_an_object_or_a_glob(store, tmp_path, url, names):
    for name in ("data/a/1.csv", "data/a/2.txt", "database"):
        store.put(name, b"x")

    downloads.fetch_data(store.client, f"{store.url}/{url}", tmp_path)

    assert sorted(contents(tmp_path)) == names
    with pytest.raises(StoreError, match="dat holds no files"):
        downloads.fetch_data(store.client, f"{store.url}/dat", tmp_path)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_folders_mark_is_a_folder(store, store_port, tmp_path):
    files = {"cats/1": b"x", "cats/empty": b"", "dogs2": b""}
    for name, content in files.items():
        store.put(f"data/{name}", content)
    for name in ("data", "data/cats", "data/dogs", "data/é %41+/deep", "kept"):
        put_mark(store_port, f"{store.url}/{name}")

    downloads.fetch_data(store.client, f"{store.url}/data", tmp_path)

    assert contents(tmp_path) == files
    assert [(tmp_path / name).is_dir() for name in ("dogs", "é %41+/deep")] == [True, True]
    assert store_files.entries(f"{store.url}/data/dogs") == []
    with pytest.raises(Error, match="is a folder"):
        store_files.remove(f"{store.url}/data/dogs", recursive=False)
    store_files.remove(f"{store.url}/data", recursive=True)
    assert store.client.contents(store.url) == ([], [f"{store.url}/kept/"])


@pytest.mark.parametrize("scheme", [AZURE])
def test_so_is_an_empty_blob_of_a_folders_name(store, tmp_path):
    for name, content in {"data": b"", "data/cats": b"", "data/cats/1": b"x"}.items():
        store.put(name, content)

    downloads.fetch_data(store.client, f"{store.url}/data", tmp_path)

    assert contents(tmp_path) == {"cats/1": b"x"}
    store_files.remove(f"{store.url}/data", recursive=True)
    assert store.client.contents(store.url) == ([], [])


def test_large_code_goes_beside_the_output_and_is_checked(store, tmp_path):
    (tmp_path / "train.py").write_text("import qnd")
    (tmp_path / "weights").write_bytes(random.Random(1).randbytes(1_100_000))
    submit = "submit", tmp_path / "train.py", "--dry-run", "-o", "json"

    refused = qnd(*submit)
    job = json.loads(qnd(*submit, "--output", "s3://runs/first/").stdout)

    assert refused.returncode == 2
    assert "weights\n" in refused.stderr
    assert "--output s3://BUCKET/FOLDER" in refused.stderr
    with code_archive.pack(tmp_path, always=[], to_store=True) as archive:
        packed = archive.read_bytes()
    digest = hashlib.sha256(packed).hexdigest()
    assert job["spec"]["code"] == {
        "url": f"s3://runs/first/.qnd-code/{digest}.tar.gz",
        "sha256": digest,
    }
    with tarfile.open(fileobj=io.BytesIO(packed)) as unpacked:
        assert unpacked.getnames() == ["train.py", "weights"]

    def fetch(content):
        store.put("code", content)
        words = "code", f"{store.url}/code", digest, tmp_path / "fetched"
        done = subprocess.run([sys.executable, "-m", "qnd_api.stores", *words], capture_output=True)
        return done.returncode, (tmp_path / "fetched").exists(), b"not the code" in done.stderr

    assert [fetch(packed), fetch(packed[:-1] + b"!")] == [(0, True, False), (1, False, True)]


def test_code_above_the_stores_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(code_archive.MAX_STORED_BYTES + 1)

    with (
        pytest.raises(Error, match=r"(?s)may be 500 MB.*huge"),
        code_archive.pack(tmp_path, always=[], to_store=True),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--output=s3://runs/a", "--env=AWS_SECRET_ACCESS_KEY"], "--env-from-secret"),
        ([f"--output=s3://name:a/{SECRET_KEY}@runs/a"], "seems to hold keys"),
        (["--data=s3://data/mnist"], "expected URL:PATH"),
        (["--output=runs/a"], "give a URL, or one of json"),
    ],
)
@pytest.mark.usefixtures("store")
def test_submit_names_a_mistake_and_shows_no_key(tmp_path, options, words):
    (tmp_path / "train.py").write_text("import qnd")

    done = qnd("submit", tmp_path / "train.py", "--dry-run", *options)

    assert (done.returncode, done.stdout) == (2, "")
    assert (words in done.stderr, SECRET_KEY in done.stderr) == (True, False)


@every_cloud
def test_event_files_are_followed_by_appending(store, tmp_path):
    store.put("eval/events.out.tfevents.1", b"first")
    store.put("model.keras", b"not wanted")
    downloads.follow_events(store.client, store.url, tmp_path)

    with (tmp_path / "eval/events.out.tfevents.1").open("rb") as as_tensorboard:
        store.put("eval/events.out.tfevents.1", b"first, second")
        downloads.follow_events(store.client, store.url, tmp_path)
        assert as_tensorboard.read() == b"first, second"
    assert list(contents(tmp_path)) == ["eval/events.out.tfevents.1"]
