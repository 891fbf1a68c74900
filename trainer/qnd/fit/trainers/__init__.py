"""Several trainers in one task, such as one for each of its GPUs."""
