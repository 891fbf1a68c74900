"""Where each cloud's keys are found, and what is said of those that do not work."""

import json
import os
import subprocess
import sys

import pytest

from no_clouds import NOWHERE
from other_clouds import ACCOUNT, ACCOUNT_KEY, sas_token
from qnd_api.stores import connections, downloads
from qnd_api.stores.client import Client
from qnd_api.stores.clouds.aws import Aws
from qnd_api.stores.errors import StoreError
from qnd_client import store_credentials
from qnd_client.transfer import store_files
from store import ACCESS_KEY, AZURE, SECRET_KEY, every_cloud, keys_only_for


@pytest.fixture
def read_with(store, monkeypatch):
    """Reads an object with the process's variables changed like this, or gives the error."""
    store.put("a", b"text")
    monkeypatch.setattr(connections, "FIRST_SECONDS", 1.0)

    def read(url=f"{store.url}/a", **changes):
        with monkeypatch.context() as patch:
            for name, value in changes.items():
                patch.delenv(name, False) if value is None else patch.setenv(name, str(value))
            try:
                return Client(environment=os.environ).read(url)[0]
            except StoreError as error:
                text = str(error)
        assert not any(secret in text for secret in (SECRET_KEY, ACCOUNT_KEY, "sig=", "\n"))
        return text

    return read


def tool(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_aws_profiles_and_shared_files(store, read_with, tmp_path):
    keys = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    tool(tmp_path, "keys", f"echo '{json.dumps(keys)}'")
    exporting = '[ "$*" = "configure export-credentials --profile=role" ]'
    path = tool(tmp_path, "aws", f"{exporting} && {tmp_path}/keys")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        f"[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
        f"[half]\naws_secret_access_key = {SECRET_KEY}\n"
        f"[wrong]\naws_access_key_id = other\naws_secret_access_key = {SECRET_KEY}\n"
    )
    (tmp_path / ".aws/config").write_text(
        f"[profile program]\ncredential_process = {tmp_path}/keys\n"
        "[profile failing]\ncredential_process = false\n"
        "[profile role]\nrole_arn = arn:aws:iam::123456789012:role/a\nsource_profile = default\n"
        f"[profile away]\nendpoint_url = {NOWHERE}\n"
        f"[profile far]\nservices = far\n[services far]\ns3 =\n  endpoint_url = {NOWHERE}\n"
    )
    (tmp_path / "broken").write_text(f"[default\naws_secret_access_key = {SECRET_KEY}")
    home = {"HOME": tmp_path, "AWS_CONFIG_FILE": None, "AWS_SHARED_CREDENTIALS_FILE": None}
    files = home | {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}

    for profile in ("", "default", "program\n", "role"):
        assert read_with(**files, AWS_PROFILE=profile, PATH=path) == b"text", profile
    assert read_with(**home, AWS_PROFILE="wrong") == b"text"  # As in `aws`, variables win.
    assert "does not know the access key" in read_with(**files, AWS_PROFILE="wrong")
    assert "keys are incomplete" in read_with(**files, AWS_PROFILE="half")
    assert "no AWS profile none" in read_with(**files, AWS_PROFILE="none")
    assert "`false` fails" in read_with(**files, AWS_PROFILE="failing")
    assert "the aws command" in read_with(**files, AWS_PROFILE="role", PATH="")
    for profile in ("away", "far"):
        variables = store.variables | {"AWS_CONFIG_FILE": f"{tmp_path}/.aws/config"}
        variables |= {"AWS_PROFILE": profile, "AWS_ENDPOINT_URL": ""}
        assert Aws(variables).settings["endpoint"] == NOWHERE
    assert "cannot be read as" in read_with(AWS_SHARED_CREDENTIALS_FILE=tmp_path / "broken")


def test_keys_that_expire_are_renewed(store, tmp_path):
    keys = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    (told := tmp_path / "told").write_text(json.dumps(keys | {"Expiration": "2001-01-01T00:00Z"}))
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {told}")
    variables = {name: value for name, value in store.variables.items() if "KEY" not in name}
    client = Client(environment=variables | {"AWS_CONFIG_FILE": f"{tmp_path}/config"})
    assert client.walk(store.url) == []

    told.write_text("{}")

    with pytest.raises(StoreError, match="its keys are incomplete"):
        client.write(f"{store.url}/a", b"")


@pytest.mark.parametrize("scheme", ["gs"])
def test_google_credentials(store, store_port, read_with, tmp_path):
    generate = "openssl", "genpkey", "-quiet", "-algorithm", "RSA"
    key = {"type": "service_account", "client_email": "a@b", "private_key_id": "1"}
    key["private_key"] = subprocess.check_output(generate, text=True)
    (tmp_path / "key").write_text(json.dumps(key, indent=2))
    (tmp_path / "cut").write_text(json.dumps(key | {"private_key": SECRET_KEY}))
    (tmp_path / "federated").write_text('{"type": "external_account"}')
    for folder, name in (
        ("user", "credentials.db"),
        ("adc", "application_default_credentials.json"),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text(json.dumps(key))
    path = tool(
        tmp_path, "gcloud", f'[ "$*" = "$EXPECTED print-access-token" ] && echo {SECRET_KEY}'
    )
    store.put("public/a", b"text")

    def read(*url, **changes):
        return read_with(*url, CLOUDSDK_AUTH_ACCESS_TOKEN=None, **changes)

    def with_file(name, **more):
        return read(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / name, **more)

    assert [
        read(GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(key, indent=2)),
        with_file("key"),
        read(CLOUDSDK_CONFIG=tmp_path / "adc"),
        read(CLOUDSDK_CONFIG=tmp_path / "user", PATH=path, EXPECTED="auth"),
        with_file("federated", PATH=path, EXPECTED="auth application-default"),
        read(GCE_METADATA_HOST=f"127.0.0.1:{store_port}"),
        read(f"{store.url}/public/a"),
    ] == [b"text"] * 7
    assert "no keys were found: run `gcloud auth" in read()
    assert "token is stale or wrong" in read_with(CLOUDSDK_AUTH_ACCESS_TOKEN="other")
    assert "must hold the JSON" in read(GOOGLE_SERVICE_ACCOUNT_KEY=tmp_path / "key")
    assert "check GOOGLE_APPLICATION_CREDENTIALS" in with_file("none")
    assert "the credentials give no token" in with_file("cut")
    assert "install gcloud" in with_file("federated", PATH="")
    assert "run `gcloud auth application-default login`" in with_file("federated", PATH=path)
    assert "has no bucket missing" in read_with("gs://missing/a")


@pytest.mark.parametrize("scheme", [AZURE])
def test_azure_credentials(store, read_with):
    endpoint = store.variables["AZURE_STORAGE_SERVICE_ENDPOINT"]
    string = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint};\n"
    nothing_else = {name: None for name in store.variables if name.startswith("AZURE_")}

    def with_token(token):
        return read_with(AZURE_STORAGE_KEY=None, AZURE_STORAGE_SAS_TOKEN=token)

    assert read_with(**nothing_else, AZURE_STORAGE_CONNECTION_STRING=string) == b"text"
    assert with_token(sas_token()) == with_token(f"?{sas_token()}") == b"text"
    assert "wrong or stale" in with_token(sas_token("2001-01-01T00:00:00Z"))
    assert "wrong or stale" in read_with(AZURE_STORAGE_KEY="b3RoZXI=")
    assert "has no container missing" in read_with("az://missing/a")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"AZURE_STORAGE_ACCOUNT": " "}, "needs an account"),
        ({"AZURE_STORAGE_ACCOUNT": "a.example/"}, "an account's name alone"),
        ({"AZURE_STORAGE_KEY": "not base64"}, "key is malformed"),
        ({"AZURE_STORAGE_CONNECTION_STRING": SECRET_KEY}, "has no AccountName"),
        ({"AZURE_STORAGE_KEY": None, "AZURE_CLIENT_SECRET": SECRET_KEY}, "AZURE_TENANT_ID"),
        ({"AZURE_STORAGE_KEY": None}, "no keys were found: run `az login`"),
    ],
)
def test_a_mistake_in_azures_variables_is_named(read_with, changes, words):
    assert words in read_with("az://container/a", **changes)


@every_cloud
def test_a_variable_that_holds_only_a_newline_is_not_set(store, tmp_path):
    store.put("a", b"text")
    names = "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_PROFILE", "AWS_ENDPOINT_URL_S3"
    names += "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_APPLICATION_CREDENTIALS"
    names += "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_USE_EMULATOR"
    command = [sys.executable, "-m", "qnd_api.stores", "data", store.url, tmp_path]

    done = subprocess.run(command, env=os.environ | dict.fromkeys(names, "\n"), capture_output=True)

    assert (done.returncode, done.stderr.count(b"\n")) == (0, 1), done.stderr


def test_a_token_that_expires_during_the_work_is_named(store, proxy):
    client = Client(environment=proxy.variables)
    client.find(store.url)
    proxy.refusal = lambda _: (400, "ExpiredToken")

    for ask in (client.find, client.read, client.walk, lambda url: client.write(url, b"")):
        with pytest.raises(StoreError, match="renew AWS_SESSION_TOKEN"):
            ask(f"{store.url}/a")


def test_keys_may_hold_for_one_folder_alone(store, monkeypatch, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/a").write_text("text")
    store.put("other/a", b"text")
    url = f"{store.url}/own"
    for name, value in keys_only_for(url, store.variables).items():
        monkeypatch.setenv(name, value)
    client = store_credentials.own_client()

    store_files.push(tmp_path / "data", url)

    assert [entry.name for entry in store_files.entries(url)] == ["deep"]
    assert downloads.fetch_data(client, url, tmp_path / "fetched") == 1
    with pytest.raises(Exception, match="access is denied"):
        client.find(f"{store.url}/other/a")
    store_files.remove(url, recursive=True)
    assert store.keys() == ["other/a"]


def test_a_file_that_may_not_be_read_does_not_pass_for_a_missing_one(store):
    store.put("own/a", b"text")
    keys = keys_only_for(f"{store.url}/own", store.variables, actions=["s3:PutObject"])
    client = Client(environment=store.variables | keys)

    for ask in (client.find, client.read):
        assert ask(f"{store.url}/own/missing") is None
        with pytest.raises(StoreError, match="access is denied"):
            ask(f"{store.url}/own/a")


S3_KEYS = {"AWS_ACCESS_KEY_ID": "job", "AWS_SECRET_ACCESS_KEY": "job"}
AZURE_KEYS = {"AZURE_STORAGE_ACCOUNT": "job", "AZURE_STORAGE_KEY": "job"}


@pytest.mark.parametrize(
    ("job", "shell", "used"),
    [
        (S3_KEYS | {"AWS_PROFILE": "pod", "AWS_CONFIG_FILE": "/pod"}, {}, S3_KEYS),
        (S3_KEYS | {"AWS_ENDPOINT_URL_S3": "job"}, {"AWS_ENDPOINT_URL": "own"},
         S3_KEYS | {"AWS_ENDPOINT_URL": "own"}),
        (S3_KEYS | {"AWS_REGION": "job"}, {"AWS_PROFILE": "own"},
         {"AWS_REGION": "job", "AWS_PROFILE": "own"}),
        (AZURE_KEYS, {"AWS_PROFILE": "own"}, AZURE_KEYS | {"AWS_PROFILE": "own"}),
        # Another account's container of the same name is not the job's.
        (AZURE_KEYS, {"AZURE_STORAGE_CONNECTION_STRING": "AccountName=own"}, AZURE_KEYS),
        # The shell's token must not go where a job says.
        ({"STORAGE_EMULATOR_HOST": "job", "AZURE_STORAGE_SERVICE_ENDPOINT": "job"}, {}, {}),
    ],
)  # fmt: skip
def test_the_command_takes_of_a_jobs_variables_what_its_shell_lacks(job, shell, used):
    assert store_credentials.variables_for(job, shell) == used
