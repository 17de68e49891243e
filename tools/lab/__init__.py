"""The maintainers' tools: `compare`, `quality`, `soak` and `timings`."""
