"""Answering HTTP requests with a trained model."""
