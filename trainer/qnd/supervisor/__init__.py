"""Restarts in place: each task's supervisor forks a trainer for each round."""
