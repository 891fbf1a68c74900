"""Ordinary uses of Keras, with no word of qnd, which must end under `--fit` as under `python`.

To add one, write a function in any module of this package:

    @case(tasks=[1, 2, 3])
    def a_deeper_model():
        return fit(dense(layers.Dense(2)))

It runs after `set_random_seed(1)`, and returns or yields `(model, history)`. The weights and all of
`history.history` are compared, so put any other numbers there. All cases for one number of tasks
share their processes: a case must leave nothing global changed.
"""
