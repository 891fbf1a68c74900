"""Shares the script's calls of traced functions and of layers among the tasks."""
