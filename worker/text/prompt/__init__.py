"""From a conversation, or a gap to fill, to the text of a prompt."""
