"""The service from outside: its home, its settings, and starting and stopping it."""
