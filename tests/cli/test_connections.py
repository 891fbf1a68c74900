"""The command against a stand-in server, since a real one cannot be made to do these at will."""

import asyncio
import json
import socket
import ssl
import subprocess
import threading
from datetime import datetime
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from qnd_api.kube.credentials import Credentials
from qnd_api.kube.protocol import ApiError, ApiRequest
from qnd_api.kube.resources import PODS
from qnd_client.cluster.api import Api
from qnd_client.cluster.channels import Channels
from qnd_client.cluster.pod_log import PodLog
from qnd_operator.client import ApiClient, open_session


def write_old_certificates(folder):
    """As older clusters have them: the server's does not name its authority's key."""
    (folder / "server.ext").write_text("subjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=none")
    new = "req -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for words in (
        f"{new} -x509 -subj /CN=ca -keyout ca.key -out ca.crt",
        f"{new} -x509 -subj /CN=ca -keyout other.key -out other.crt",
        f"{new} -subj /CN=server -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -extfile server.ext -out server.crt",
    ):
        subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It answers pods with {}, and `exec` with a frame once it has been pinged twice."""

    async def pod(_):
        return web.json_response({})

    async def create(request):
        """It refuses a pod for each of the reasons that the pod names, in turn."""
        tries.append(reasons := (await request.json())["reasons"])
        if len(tries) > len(reasons):
            return web.json_response({"tries": len(tries)})
        return web.json_response({"reason": reasons[len(tries) - 1]}, status=409)

    tries = []

    async def run(request):
        channel = web.WebSocketResponse(autoping=False)
        await channel.prepare(request)
        for _ in range(2):
            ping = await channel.receive()
            if request.match_info["pod"] != "dead":
                await channel.pong(ping.data)
        if request.match_info["pod"] != "dead":
            await channel.send_bytes(b"\x01done")
        return channel

    write_old_certificates(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    app, pods = web.Application(), "/api/v1/namespaces/default/pods/{pod}"
    app.add_routes([web.get(pods, pod), web.get(f"{pods}/exec", run)])
    app.add_routes([web.post(pods.removesuffix("/{pod}"), create)])
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener, ssl_context=context).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    names = ("ca", "other")
    config = {
        "current-context": "ca",
        "contexts": [{"name": name, "context": {"cluster": name}} for name in names],
        "clusters": [
            {"name": n, "cluster": {"server": url, "certificate-authority": f"{tmp_path}/{n}.crt"}}
            for n in names
        ],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("QND_SILENCE_SECONDS", "2")
    yield url
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


@pytest.fixture
def strict_python(monkeypatch):
    """What Python does from 3.13 on."""
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


async def status_of(url, context):
    async with aiohttp.ClientSession() as session, session.get(url, ssl=context) as response:
        return response.status


@pytest.mark.usefixtures("strict_python")
def test_an_older_clusters_certificates_are_trusted_and_no_others(server, tmp_path):
    with pytest.raises(aiohttp.ClientSSLError, match="Authority Key Identifier"):
        asyncio.run(status_of(server, ssl.create_default_context(cafile=tmp_path / "ca.crt")))

    api, misled = Api(None, None, None), Api(None, "other", None)

    assert api.get(PODS, "a") == {}
    Channels(api, "a", "exec", []).close()
    with pytest.raises(ApiError, match="cannot reach"):
        misled.get(PODS, "a")
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        Channels(misled, "a", "exec", [])


@pytest.mark.usefixtures("strict_python")
def test_the_operator_and_its_watches_trust_them_too(server):
    async def scenario():
        client = ApiClient(Credentials(), qps=0)
        assert await client.get(PODS.path("default", "a")) == {}
        await client.close()
        async with open_session(Credentials()) as session, session.get(server) as response:
            return response.status

    assert asyncio.run(scenario()) == 404


@pytest.mark.parametrize(("pod", "frames"), [("quiet", [(1, b"done")]), ("dead", [])])
def test_a_quiet_channel_is_kept_and_a_dead_one_ends(server, pod, frames):
    assert list(Channels(Api(None, None, None), pod, "exec", [])) == frames


def test_requests_have_tcp_keep_alive(server):
    api = Api(None, None, None)
    with api.client._send(ApiRequest("GET", api.path(PODS, "a")), 5) as response:
        assert response.connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


# Repeats, and standard error a little ahead of standard output, on a node that is not on UTC.
LOG = [
    f"2026-01-01T09:00:0{at}+09:00 {text}"
    for at, text in [
        *[("1.000000000", "a"), ("2.100000000", "b"), ("2.500000000", "same")],
        *[("2.500000000", "same"), ("3.000001000", "error"), ("2.999999000", "c")],
        *[("3.000001000", "d"), ("5.000000000", "e")],
    ]
]


def pod_log(lines, *, tail=None, uid_now="1"):
    now = uid_now and {"metadata": {"uid": uid_now}}
    client = SimpleNamespace(lines=lines)
    api = SimpleNamespace(client=client, path=lambda *_: "", patience=1, get=lambda *_, **__: now)
    return PodLog(api, {"metadata": {"name": "a", "uid": "1"}}, tail=tail)


@pytest.mark.parametrize("written", [LOG, []])
def test_a_log_is_not_taken_from_a_later_pod_of_the_same_name(written):
    def lines(*_, **__):
        yield from written

    assert len(list(pod_log(lines, uid_now=None).read_all())) == len(written)
    with pytest.raises(ApiError, match="has been replaced"):
        next(pod_log(lines, uid_now="2").follow())


@pytest.mark.parametrize("tail", [None, 0, 1])
@pytest.mark.parametrize("cut", range(2, len(LOG)))
def test_a_log_goes_on_with_no_line_lost_or_doubled(tail, cut):
    written = LOG[:2]

    def lines(*_, sinceTime="2000-01-01T00:00Z", tailLines="99", follow=None, **__):
        since = datetime.fromisoformat(sinceTime)
        found = LOG[:cut] if follow else written[-int(tailLines) :]
        yield from (line for line in found if datetime.fromisoformat(line.split()[0]) >= since)
        if follow:
            written[:] = LOG
            raise ApiError(0, "silence")

    log = pod_log(lines, tail=tail)
    shown = []
    with pytest.raises(ApiError):
        shown.extend(log.follow())
    shown += log.read_all()

    first = 0 if tail is None else 2 - tail
    assert [text for _, text in shown] == [line.split()[1] for line in LOG[first:]]


def test_a_conflict_on_a_quota_is_tried_again(server):
    assert Api().create(PODS, {"reasons": ["Conflict"] * 2}) == {"tries": 3}


def test_a_taken_name_is_told_from_other_conflicts(server):
    with pytest.raises(ApiError) as caught:
        Api().create(PODS, {"reasons": ["AlreadyExists"]})

    assert caught.value.is_about_a_taken_name
