"""Stores on loopback for gs:// and az://.

No emulator of Google's store speaks its XML API with generations, so `GoogleStandIn` puts that
dialect, as Google documents it, in front of MinIO. Azurite is Microsoft's own emulator.
"""

import base64
import hmac
import http.client
import itertools
import re
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote, urlencode

from cluster import environment, wait_until
from store import BUCKET, NO_WAY_OUT, SECRET_KEY, Handler, Server, ask_minio, program
from training import free_ports

ACCOUNT, ACCOUNT_KEY = "account", base64.b64encode(SECRET_KEY.encode()).decode()


def put_mark(port, url):
    """As a web console does for a new folder, and TensorFlow on gs://."""
    scheme, _, path = url.partition("://")
    if scheme == "s3":
        assert ask_minio(port, "PUT", quote(f"/{path}/"))[0] == 200
        return
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("PUT", quote(f"/{path}/"), b"", {"Authorization": f"Bearer {SECRET_KEY}"})
    assert connection.getresponse().status == 200


class GoogleStandIn(Server):
    """It also gives tokens, as a metadata service does."""

    def __init__(self, store_port):
        super().__init__(_Google)
        self.store_port, self.lock = store_port, threading.Lock()
        self.generations, self.numbers = {}, itertools.count(1_700_000_000_000_000)


class _Google(Handler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/computeMetadata/"):
            token = f'{{"access_token": "{SECRET_KEY}", "expires_in": 3600}}'
            return self.answer(200, [("Content-Length", len(token))], token.encode())
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        is_public = "public" in self.path and self.command in ("GET", "HEAD")
        # A service account signs a token for itself.
        if not (token == SECRET_KEY or token.count(".") == 2 or is_public):
            return self.refuse(401, "AuthenticationRequired")
        path, _, query = self.path.partition("?")
        path = quote(unquote(path))
        # A write's If-Match means nothing to Google.
        headers = {name: self.headers[name] for name in ("Range",) if name in self.headers}
        if source := self.headers.get("x-goog-copy-source"):
            headers["x-amz-copy-source"] = quote(unquote(source))
        generations = self.server.generations
        with self.server.lock:
            wanted = self.headers.get("x-goog-if-generation-match")
            if wanted and wanted != generations.get(path, "0"):
                return self.refuse(412, "PreconditionFailed")
            if self.command == "DELETE" and not query and not generations.pop(path, None):
                return self.refuse(404, "NoSuchKey")
            status, told, content = ask_minio(
                self.server.store_port, self.command, path, query, body, headers
            )
            is_a_part = re.search("partNumber|uploads", query)
            if self.command in ("PUT", "POST") and status == 200 and not is_a_part:
                generations[path] = str(next(self.server.numbers))
            told += [("x-goog-generation", generations[path])] if path in generations else []
        return self.answer(status, told, content)


def google_variables(endpoint):
    return {"STORAGE_EMULATOR_HOST": endpoint, "CLOUDSDK_AUTH_ACCESS_TOKEN": SECRET_KEY}


def azure_variables(endpoint):
    return {
        "AZURE_STORAGE_SERVICE_ENDPOINT": f"{endpoint}/{ACCOUNT}",
        "AZURE_STORAGE_ACCOUNT": ACCOUNT,
        "AZURE_STORAGE_KEY": ACCOUNT_KEY,
    }


def sas_token(expiry="2099-01-01T00:00:00Z"):
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": expiry, "sv": "2019-12-12"}
    text = "{account}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(account=ACCOUNT, **fields)
    signature = hmac.digest(SECRET_KEY.encode(), text.encode(), "sha256")
    return urlencode(fields | {"sig": base64.b64encode(signature)})


@contextmanager
def azurite(folder, *, is_required):
    """Gives its port."""
    (port,) = free_ports(1)
    install = "QND_AZURITE=1 scripts/install-cluster-tools.sh"
    command = [
        program("azurite-blob", install, is_required=is_required),
        *("--blobHost=127.0.0.1", f"--blobPort={port}", f"--location={folder}", "--silent"),
        *("--disableTelemetry", "--skipApiVersionCheck"),
    ]
    env = NO_WAY_OUT | {
        "AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}",
        "PATH": environment()["PATH"],
    }

    def has_a_container():
        assert server.poll() is None
        with suppress(OSError):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("PUT", f"/{ACCOUNT}/{BUCKET}?restype=container&{sas_token()}")
            return connection.getresponse().status == 201
        return False

    with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(has_a_container, "Azurite")
            yield port
        finally:
            server.kill()
