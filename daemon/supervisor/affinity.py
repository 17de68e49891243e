"""Which prompts a worker has seen, so that a conversation returns to its KV cache."""

from collections import deque

REMEMBERED = 16


class Affinity:
    """Knows each prompt by its `prompt_marks`."""

    def __init__(self) -> None:
        self._prompts: deque[set[int]] = deque(maxlen=REMEMBERED)

    def shared(self, marks: list[int]) -> int:
        return max((len(seen.intersection(marks)) for seen in self._prompts), default=0)

    def remember(self, marks: list[int]) -> None:
        self._prompts.append(set(marks))
