"""The HTTP side: `POST /` with `{"instances": [...]}` gives `{"predictions": [...]}`."""

import asyncio
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from qnd.process import logs
from qnd.process.errors import UsageError
from qnd.process.network import Address
from qnd.runtime.predictions import to_json
from qnd.serving.instances import BadRequestError
from qnd.serving.predictor import Predictor


def serve(predictor: Predictor, address: str, port: int, *, max_body_bytes: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {address} port {port} ({error.strerror}): "
            "choose another --ip_address or --port"
        ) from None
    logs.say(f"serving on http://{Address(address, listener.getsockname()[1])}")
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    web.run_app(_application(predictor, max_body_bytes), sock=listener, print=None, access_log=None)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp prints a traceback for a request that it cannot read. The caller is told already."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


def _application(predictor: Predictor, max_body_bytes: int) -> web.Application:
    # One thread, so that users' functions need not be safe for more.
    worker = ThreadPoolExecutor(1)

    def answer(body: bytes) -> list[Any]:
        return predictor.predict(_instances(body))

    async def predict(request: web.Request) -> web.Response:
        try:
            if (request.content_length or 0) > max_body_bytes:
                raise web.HTTPRequestEntityTooLarge(max_body_bytes, request.content_length or 0)
            body = await request.read()
            predictions = await asyncio.get_running_loop().run_in_executor(worker, answer, body)
        except web.HTTPRequestEntityTooLarge:
            problem = (
                f"the body is over {max_body_bytes} bytes: send less, or raise --max_body_bytes"
            )
            return web.json_response({"error": problem}, status=413)
        except web.RequestPayloadError:
            encoding = request.headers.get("Content-Encoding", "whole")
            problem = f"the body is not {encoding}: mend it, or the headers that describe it"
            return web.json_response({"error": problem}, status=400)
        except BadRequestError as error:
            return web.json_response({"error": str(error)}, status=400)
        return web.json_response({"predictions": predictions})

    async def describe(_: web.Request) -> web.Response:
        inputs = {}
        for name, each in predictor.inputs.items():
            dtype = "string" if each.dtype == object else each.dtype.name
            inputs[name] = {"dtype": dtype, "shape": each.shape}
        return web.json_response({"inputs": to_json(inputs)})

    app = web.Application(client_max_size=max_body_bytes + 1)
    app.add_routes([web.post("/", predict), web.get("/", describe)])
    return app


def _instances(body: bytes) -> list[Any]:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"the body is not JSON: {error}") from None
    instances = request.get("instances") if isinstance(request, dict) else None
    if not isinstance(instances, list) or not instances:
        raise BadRequestError('the body must be {"instances": [...]}, with at least one example')
    return instances
