"""Runs the named cases in turn, and writes what came of each to NAME.json."""

import json
import math
import os
import sys
from pathlib import Path

import keras
import numpy as np
from keras.src.backend.common import global_state

from fit_cases.registry import all_cases

exchanges, own_rows = [], []
if is_a_task := "QND_IS_LEADER" in os.environ:
    from qnd.distributed import all_reduce, meeting
    from qnd.fit import py_batches
    from qnd.fit.calls import shared, splitter
    from qnd.process import logs

    # Or a last, smaller batch of these small models would never be worth splitting.
    shared.MULTIPLICATIONS_TO_SPLIT = 0
    # On a busy machine the tasks drift apart, and each would make its calls alone.
    meeting.Arbiter.__init__.__defaults__ = (60,)
    by_ring, start = all_reduce.Communicator._by_ring, all_reduce.Communicator.__init__
    all_reduce.Communicator._by_ring = lambda *given: exchanges.append(1) or by_ring(*given)

    def start_elastic(member, *given):
        """Three tasks take their shares as inputs, as with `minReplicas`, and two as constants."""
        start(member, *given)
        member.is_elastic = member.place[1] == 3

    all_reduce.Communicator.__init__ = start_elastic
    again = splitter.Splitter.call_again
    splitter.Splitter.call_again = lambda *given: own_rows.extend(given[4:]) or again(*given)
    turns = py_batches.TurnIterator
    exchange = turns._exchange
    turns._exchange = lambda own, *x, **y: exchange(own, *x, **y) or own_rows.extend(own._received)

for name in sys.argv[1:]:
    print("trying", name, flush=True)
    case = all_cases()[name]
    keras.utils.set_random_seed(1)
    global_state.set_global_attribute("global_seed_generator", None)  # As later Keras does there.
    if is_a_task:
        # These models are too small to gain by that.
        shared.MIN_MULTIPLICATIONS = 0 if case.shares_calls else math.inf
        logs.say_once.cache_clear()
    exchanges.clear()
    own_rows.clear()
    returned = case.function()
    results = [
        dict(getattr(history, "history", history))
        | {"weights": np.concatenate([*map(np.ravel, model.get_weights())]).tolist()}
        for model, history in ([returned] if isinstance(returned, tuple) else returned)
    ]
    print("exchanges", len(exchanges), flush=True)
    print("steps on own rows", len(own_rows), flush=True)
    Path(f"{name}.json").write_text(json.dumps(results, default=lambda x: np.asarray(x).tolist()))
