"""Splits a traced step among replicas, so that together they compute just what it does.

Each replica traces the user's code for the whole batch, as one process would. The graph is then
partitioned one operation at a time, as GSPMD does it: a tensor is whole in each replica, split by
rows, or a partial sum. An operation with no rule gets whole inputs, which is always right.

    graph -> shapes, rules -> propagation -> schedule -> emitter        guarded by self_check
"""
