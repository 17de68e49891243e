"""What requests cost in the gateway's memory, and the limits on that."""
