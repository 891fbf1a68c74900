"""Prints the seconds and the CPU seconds of one sum among the tasks, for each count of numbers."""

import argparse
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from qnd.contracts.cluster import find_cluster
from qnd.distributed import spinning
from qnd.distributed.group import Group
from qnd.process import allocator

parser = argparse.ArgumentParser()
parser.add_argument("numbers", type=int, nargs="+")
parser.add_argument("--delay", type=float, help="the seconds that a relay holds all that comes")
options = parser.parse_args()

allocator.keep_freed_memory()
spinning.LONGEST_SECONDS = 0  # Or waiting would count as work.
cluster, listener = find_cluster(), None
if options.delay:
    # The relay takes the port that the other tasks call.
    address = cluster.addresses[cluster.task]
    listener = socket.create_server((address.host, 0))
    words = options.delay, address.host, address.port, listener.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("relay.py"), *map(str, words)]
    relay = subprocess.Popen(command, stdin=subprocess.PIPE)

group, found = Group(cluster, listener=listener), []
for numbers in options.numbers:
    own, count = np.ones(numbers, np.float32), 5 if options.delay or numbers > 10_000 else 200
    assert group.sum(own, 0)[0] == len(cluster.addresses)
    began = np.array([time.monotonic(), time.process_time()])
    for _ in range(count):
        group.sum(own, 0)
    found.append(list(([time.monotonic(), time.process_time()] - began) / count))
group.sum(np.ones(1), 0)
print(json.dumps(found), flush=True)
