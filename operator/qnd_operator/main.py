"""The `qnd-operator` command."""

import asyncio
import contextlib
import gc
import logging
import os
import re
from typing import Any

import click
from aiohttp import web
from aiohttp.http import HttpProcessingError

from qnd_api.kube.credentials import Credentials, NoClusterError
from qnd_api.quantities import parse_quantity
from qnd_operator import endpoints, watches
from qnd_operator.client import ApiClient
from qnd_operator.controller import Controller
from qnd_operator.election import Election
from qnd_operator.settings import Settings

_DEFAULTS = Settings()


def _quantity(text: str) -> str:
    if text:
        parse_quantity(text)
    return text


def _group(text: str) -> int | None:
    if text and not (text.isdecimal() and int(text) < 2**31):
        raise ValueError(f'{text} is no group ID: give a number, or "" for none')
    return int(text) if text else None


def _lease(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch("([a-z0-9-]+)/([a-z0-9.-]+)", text)):
        raise ValueError(f"{text} is not NAMESPACE/NAME, as qnd-system/qnd-operator is")
    return match[1], match[2]


def _default_address() -> str:
    # In a pod the kubelet must reach the probes. Elsewhere nobody else has to.
    return "" if "KUBERNETES_SERVICE_HOST" in os.environ else _DEFAULTS.address


@click.command(context_settings={"show_default": True})
@click.option("--namespace", "namespaces", multiple=True, help="Watch only these. Repeatable.")
@click.option("--trainer-image", default=_DEFAULTS.trainer_image, help="For jobs that name none.")
@click.option(
    "--trainer-gpu-image", default=_DEFAULTS.trainer_gpu_image, help="The same, for GPUs."
)
@click.option("--image-pull-secret", "image_pull_secrets", multiple=True, help="For jobs' pods.")
@click.option(
    "--image-pull-policy",
    type=click.Choice(["", "Always", "IfNotPresent", "Never"]),
    default="",
    help="For the trainer images.",
)
@click.option("--gpu-resource", default=_DEFAULTS.gpu_resource, help="What `gpus` asks for.")
@click.option("--default-cpu-request", type=_quantity, default="", metavar="QUANTITY")
@click.option("--default-memory-request", type=_quantity, default="", metavar="QUANTITY")
@click.option(
    "--fs-group",
    type=_group,
    default=str(_DEFAULTS.fs_group),
    metavar="ID",
    help='The group that owns the volumes of jobs\' pods; "" is none.',
)
@click.option(
    "--lease",
    type=_lease,
    metavar="NAMESPACE/NAME",
    help="Act only while holding this Lease. Without one, run no other replica.",
)
@click.option(
    "--qps",
    type=click.FloatRange(min=0),
    default=_DEFAULTS.qps,
    help="Requests a second to the API server; 0 is no limit.",
)
@click.option(
    "--address",
    default=_default_address,
    help="For /healthz, /readyz and /metrics. By default all in a pod, else loopback.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=_DEFAULTS.port)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def main(log_level: str, **options: Any) -> None:
    """Run TFQndJobs as pods. Uses the pod's service account, or else KUBECONFIG."""
    logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    if log_level != "debug":
        # At INFO it reports each event that it has handled.
        logging.getLogger("kopf").setLevel(logging.WARNING)
    try:
        credentials = Credentials()
    except NoClusterError as error:
        advice = "run in a pod, or set KUBECONFIG"
        raise click.ClickException(f"no cluster to talk to ({error.cause}): {advice}") from None
    # What the imports made stays for good, so no collection needs to go through it again.
    gc.freeze()
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_run(Settings(**options), credentials))


async def _run(settings: Settings, credentials: Credentials) -> None:
    if task := asyncio.current_task():
        watches.cancel_on_signal(task)
    async with contextlib.AsyncExitStack() as stack:
        election = None
        if settings.lease:
            # A client of its own, so that a renewal never queues behind the jobs' requests.
            own = ApiClient(credentials, qps=0)
            stack.push_async_callback(own.close)
            election = Election(own, namespace=settings.lease[0], name=settings.lease[1])
            stack.push_async_callback(election.resign)
        client = ApiClient(credentials, qps=settings.qps, permit=election)
        stack.push_async_callback(client.close)
        controller = Controller(client, settings)
        await _serve(endpoints.application(controller, election), settings, stack)

        if election:
            await election.win()
        controlling = asyncio.create_task(_control(controller, election))
        await watches.watch(controller.cache, credentials, settings.namespaces, during=controlling)
        await controlling
        # What it remembers of the jobs is void, now that another has acted on them.
        raise click.ClickException("lost the Lease; ending, to start again as a standby")


async def _serve(
    application: web.Application, settings: Settings, stack: contextlib.AsyncExitStack
) -> None:
    logging.getLogger("aiohttp.server").addFilter(_without_callers_tracebacks)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, settings.address or None, settings.port).start()
    except OSError as error:
        raise click.ClickException(f"{error.strerror}: choose another --port") from None


def _without_callers_tracebacks(record: logging.LogRecord) -> bool:
    """A request that is no HTTP, as from a scraper that is set to TLS, needs only a line."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg, record.exc_info = f"{record.msg}: it is not plain HTTP", None
    return True


async def _control(controller: Controller, election: Election | None) -> None:
    """Returns only once the Lease is lost."""
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(controller.run())
        if election:
            await election.keep()
            running.cancel()
