"""Choose cases by name, as a shell chooses files."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import TypeVar

from pyrite.shared.errors import PyriteError

Item = TypeVar("Item")


def select(patterns: Sequence[str], items: Mapping[str, Item]) -> dict[str, Item]:
    """The items whose names match, in their own order. No pattern means all."""
    for pattern in patterns:
        if not fnmatch.filter(items, pattern):
            raise PyriteError(f"There is no case {pattern!r}. The cases are {', '.join(items)}.")
    chosen = {name for pattern in patterns or ["*"] for name in fnmatch.filter(items, pattern)}
    return {name: item for name, item in items.items() if name in chosen}
