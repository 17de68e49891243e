"""The expert pool: its memory, its cache, its reads, and the server that workers talk to."""
