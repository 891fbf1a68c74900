"""Embedding tables that are too large to update, or to hold, whole."""
