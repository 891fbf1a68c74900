"""A `--fit` job's result: the metrics of the model that `qnd pull` brings."""
