"""What this machine can do, and what a model would need of it."""
