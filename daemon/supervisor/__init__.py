"""The daemon's child processes, and the requests that pass between them and the clients."""
