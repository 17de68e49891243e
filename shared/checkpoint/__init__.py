"""A model's files: where they come from, what is in them, and how they are cut into blocks."""
