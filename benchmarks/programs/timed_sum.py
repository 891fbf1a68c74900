"""Prints the milliseconds that the tasks' ring takes for one sum: timed_sum.py NUMBERS."""

import statistics
import sys
import timeit

import numpy as np

from qnd.contracts.cluster import find_cluster
from qnd.distributed import rendezvous
from qnd.process import allocator

allocator.keep_freed_memory()
ring = rendezvous.form_ring(find_cluster())
own = np.ones(int(sys.argv[1]), np.float32)
print(1000 * statistics.median(timeit.repeat(lambda: ring.sum(own, 0), number=1, repeat=200)))
