"""Everything between a request and token ids, and between logits and events."""

from pyrite.worker.text.completion import Completion
from pyrite.worker.text.text import Encoded, Text

__all__ = ["Completion", "Encoded", "Text"]
