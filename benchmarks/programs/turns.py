"""Has a script work only when the benchmark gives it a turn, and tells where its time has gone."""

import json
import os
import socket
import sys
import time

import tensorflow as tf

_link = socket.create_connection(("127.0.0.1", int(os.environ["TURNS_PORT"])))
_waits = {"input": 0.0, "exchange": 0.0}


def _time(owner, name, kind):
    original = getattr(owner, name)

    def timed(*arguments, **named):
        started = time.perf_counter()
        try:
            return original(*arguments, **named)
        finally:
            _waits[kind] += time.perf_counter() - started

    setattr(owner, name, timed)


if os.environ.get("TURNS_SHARES"):
    _time(type(iter(tf.data.Dataset.range(1))), "__next__", "input")
    _time(sys.modules["qnd.distributed.ring"].Ring, "sum", "exchange")
    _time(sys.modules["qnd.distributed.meeting"].Meeting, "arrive", "exchange")


def wait(result=0.0):
    """Ends a turn. `result` is a figure that two runs must agree on."""
    _link.sendall(json.dumps({"result": float(result), **_waits}).encode() + b"\n")
    _waits.update(input=0.0, exchange=0.0)
    if not _link.recv(1):
        os._exit(0)
