"""From an answer's text to its reasoning, its words and its tool calls."""
