"""Keeps followers from reporting to experiment trackers."""
