"""Work whose cost a client decides, kept in child processes that have limits."""
