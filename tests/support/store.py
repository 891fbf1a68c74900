"""A real object store on loopback, and a proxy that makes it fail."""

import hmac
import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from xml.etree import ElementTree

import pytest

from cluster import environment, wait_until
from qnd_api.stores.client import Client
from training import free_ports

BUCKET = "bucket"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
# It must not call its makers. If it tried, it would find this proxy, where nothing listens.
NO_WAY_OUT = {"https_proxy": "http://127.0.0.1:9", "http_proxy": "http://127.0.0.1:9"}
SERVER_VARIABLES = NO_WAY_OUT | {
    "MINIO_ROOT_USER": ACCESS_KEY,
    "MINIO_ROOT_PASSWORD": SECRET_KEY,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}
NO_PROXY = {"no_proxy": "*", "NO_PROXY": "*"}

# Azurite takes long to install, so CI does without.
AZURE = pytest.param("az", marks=pytest.mark.thorough)
every_cloud = pytest.mark.parametrize("scheme", ["s3", "gs", AZURE])


def program(name, install, *, is_required):
    if found := shutil.which(name, path=environment()["PATH"]):
        return found
    return (pytest.fail if is_required else pytest.skip)(f"{name} is missing: run {install}")


def server_program():
    is_required = os.environ.get("CI") == "true"
    return program("minio", "scripts/install-cluster-tools.sh", is_required=is_required)


def variables_for(endpoint):
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_ENDPOINT_URL": endpoint,
    } | NO_PROXY


def keys_only_for(url, variables, actions=("s3:*",)):
    """The variables of a session whose policy is the usual one for a user's own folder."""
    folder = f"{url.removeprefix(f's3://{BUCKET}/')}/*"
    statements = [
        {"Action": list(actions), "Resource": f"arn:aws:s3:::{BUCKET}/{folder}"},
        {
            "Action": "s3:ListBucket",
            "Resource": f"arn:aws:s3:::{BUCKET}",
            "Condition": {"StringLike": {"s3:prefix": folder}},
        },
    ]
    policy = {"Version": "2012-10-17", "Statement": [s | {"Effect": "Allow"} for s in statements]}
    form = {"Action": "AssumeRole", "Version": "2011-06-15", "Policy": json.dumps(policy)}
    port = urlsplit(variables["AWS_ENDPOINT_URL"]).port
    kind = {"Content-Type": "application/x-www-form-urlencoded"}
    *_, answer = ask_minio(port, "POST", "/", "", urlencode(form).encode(), kind, service="sts")
    names = {
        "AWS_ACCESS_KEY_ID": "AccessKeyId",
        "AWS_SECRET_ACCESS_KEY": "SecretAccessKey",
        "AWS_SESSION_TOKEN": "SessionToken",
    }
    keys = ElementTree.fromstring(answer)
    return {variable: keys.find(f".//{{*}}{name}").text for variable, name in names.items()}


def ask_minio(port, method, path, query="", body=b"", headers=(), service="s3"):
    """What the client cannot ask, with the root's keys. Gives the status, headers and body."""
    now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), sha256(body).hexdigest()
    headers = {name.lower(): value for name, value in dict(headers).items()}
    headers |= {"host": f"127.0.0.1:{port}", "x-amz-date": now, "x-amz-content-sha256": digest}
    query = urlencode(sorted(parse_qsl(query, keep_blank_values=True)), quote_via=quote)
    names = ";".join(sorted(headers))
    lines = "".join(f"{name}:{headers[name]}\n" for name in sorted(headers))
    request = sha256("\n".join([method, path, query, lines, names, digest]).encode()).hexdigest()
    scope = f"{now[:8]}/us-east-1/{service}/aws4_request"
    signature = f"AWS4{SECRET_KEY}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request}"):
        signature = hmac.digest(signature, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={ACCESS_KEY}/{scope}, SignedHeaders={names}, "
        f"Signature={signature.hex()}"
    )
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, f"{path}?{query}".rstrip("?"), body, headers)
        answer = connection.getresponse()
        return answer.status, answer.getheaders(), answer.read()


@contextmanager
def serving(folder):
    """Gives its port."""
    (folder / BUCKET).mkdir()
    (port,) = free_ports(1)
    command = [server_program(), "server", "--quiet", f"--address=127.0.0.1:{port}", folder]
    env = SERVER_VARIABLES | {"HOME": str(folder.parent)}

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_ready, "the store")
            yield port
        finally:
            server.kill()


class Store:
    """A folder of one test's own."""

    def __init__(self, endpoint, scheme="s3", variables=variables_for):
        self.url = f"{scheme}://{BUCKET}/{uuid.uuid4().hex}"
        self.variables = variables(endpoint) | NO_PROXY
        self.client = Client(environment=self.variables)

    def put(self, name, content):
        self.client.write(f"{self.url}/{name}", content)

    def get(self, name):
        return self.client.read(f"{self.url}/{name}")[0]

    def push(self, folder, name):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())

    def keys(self, name=""):
        folder = f"{self.url}/{name}".rstrip("/")
        return sorted(each.url.removeprefix(f"{folder}/") for each in self.client.walk(folder))


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A task that is killed leaves in the middle of a request."""


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        self.relay()

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_any

    def answer(self, status, headers, content=b""):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def refuse(self, status, code):
        content = f"<Error><Code>{code}</Code></Error>".encode()
        self.answer(status, [("Content-Length", len(content))], content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


class Proxy(Server):
    """`fault(method, path)` may wait, and may give a status or one of these.

    `refusal(headers)` may give a status and a store's code for it.
    """

    DROP, LOSE_ANSWER, CUT_ANSWER = "drop", "lose the answer", "cut the answer"

    def __init__(self, port, variables=variables_for):
        super().__init__(_Relay)
        self.store_port, self.requests = port, []
        self.fault = lambda method, path: None
        self.refusal = lambda headers: None
        self.variables = variables(self.endpoint) | NO_PROXY
        self._rate, self._link = None, threading.Lock()

    def slow_down(self, bytes_per_second):
        """Of all connections together."""
        self._rate = bytes_per_second
        # A link holds little, unlike loopback's buffers.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)

    def paced(self, size):
        """The start and the length of each part of a body, when its turn has come."""
        step = 1 << 16 if self._rate else max(size, 1)
        for start in range(0, size, step):
            length = min(step, size - start)
            if self._rate:
                with self._link:
                    time.sleep(length / self._rate)
            yield start, length

    def fetched(self, part):
        return [
            path.rpartition("/")[2]
            for verb, path in self.requests
            if verb == "GET" and part in path
        ]


class _Relay(Handler):
    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body = b"".join(self.rfile.read(length) for _, length in self.server.paced(size))
        self.server.requests.append((self.command, self.path))
        if refusal := self.server.refusal(self.headers):
            self.refuse(*refusal)
            return
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            self.send_error(fault)
        if isinstance(fault, int) or fault == Proxy.DROP:
            return
        connection = http.client.HTTPConnection("127.0.0.1", self.server.store_port)
        connection.request(self.command, self.path, body, dict(self.headers))
        answer = connection.getresponse()
        content = answer.read()
        connection.close()
        if fault == Proxy.LOSE_ANSWER:
            return
        length = [("Content-Length", len(content))] * answer.chunked
        self.answer(answer.status, answer.getheaders() + length)
        size = len(content) // 2 if fault == Proxy.CUT_ANSWER else len(content)
        for start, length in self.server.paced(size):
            self.wfile.write(content[start : start + length])
