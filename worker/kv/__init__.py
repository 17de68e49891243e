"""KV caches: of one layer, of a sequence, and those that are kept for later prompts."""
