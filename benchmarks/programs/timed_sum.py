"""Prints the seconds and the CPU seconds of one sum on the tasks' ring: timed_sum.py NUMBERS..."""

import json
import sys
import time

import numpy as np

from qnd.contracts.cluster import find_cluster
from qnd.distributed import rendezvous
from qnd.process import allocator

allocator.keep_freed_memory()
ring, found = rendezvous.form_ring(find_cluster()), []
for numbers in map(int, sys.argv[1:]):
    own, count = np.ones(numbers, np.float32), 200 if numbers < 10_000 else 5
    ring.sum(own, 0)
    began = np.array([time.monotonic(), time.process_time()])
    for _ in range(count):
        ring.sum(own, 0)
    found.append(list(([time.monotonic(), time.process_time()] - began) / count))
print(json.dumps(found), flush=True)
ring.sum(np.ones(1), 0)
