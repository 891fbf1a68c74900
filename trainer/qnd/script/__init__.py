"""Runs a script with the values of `--set` and of a sweep, and fails it if it ignores one."""
