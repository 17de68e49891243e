"""Continuous batching: from a request to the passes that answer it."""
