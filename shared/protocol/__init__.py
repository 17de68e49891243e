"""The messages between processes. Those that programs use are `requests` and `events`, above."""
