"""The KV caches of finished requests, for later ones that begin with the same tokens."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyrite.shared.plan import Plan
from pyrite.worker.kv.cache import SequenceCache
from pyrite.worker.kv.prefix_files import PrefixFiles

MAX_KEPT = 16
# Each kept cache costs experts their slots, so besides the latest they get this part of the pool.
SHARE = 1 / 16


class _Kept(NamedTuple):
    steps: Iterator[None]  # each one writes a file of the cache that is not saved yet
    chats: set[str]  # the saved chats whose words it holds


class PrefixCache:
    def __init__(self, plan: Plan, files: PrefixFiles) -> None:
        self._plan, self._files = plan, files
        self._kept: dict[SequenceCache, _Kept] = {}  # the oldest first

    @property
    def nbytes(self) -> int:
        return sum(self._plan.footprint.kv(cache.longest) for cache in self._kept)

    def keep(self, cache: SequenceCache, save: bool = True, chat: str = "") -> None:
        """Hold the cache of a request that has ended, and write it later if `save` allows.

        A cache holds only the tokens of the request that had it last, because `take` cuts it back
        to those and drops its steps. So that request alone decides whether it reaches the disk.
        """
        if not cache.tokens:
            return
        chats = {chat} if chat else set()
        for old in [old for old in self._kept if cache.reach(old.tokens) == len(old.tokens)]:
            replaced = self._kept.pop(old)
            chats |= replaced.chats
            if not save:  # Then the new cache cannot stand in for the old one on disk.
                list(replaced.steps)
        self._kept[cache] = _Kept(self._files.save(cache, *chats) if save else iter(()), chats)
        most = self._plan.pool * SHARE
        while len(self._kept) > MAX_KEPT or (len(self._kept) > 1 and self.nbytes > most):
            self.evict()

    def forget(self, chat: str) -> None:
        """Drop the caches of this chat, or all for "", unsaved. The client deletes the files."""
        self._kept = {
            cache: kept for cache, kept in self._kept.items() if chat and chat not in kept.chats
        }

    def evict(self) -> bool:
        """Move the oldest cache from memory to disk. False if there is none."""
        if not self._kept:
            return False
        list(self._kept.pop(next(iter(self._kept))).steps)
        return True

    def save_some(self) -> bool:
        """Write one file, the latest cache's first. False if all are saved."""
        return any(True for kept in reversed(self._kept.values()) for _ in kept.steps)

    def take(self, tokens: list[int]) -> SequenceCache | None:
        """The cache that `tokens` continue, if there is one that would lose little by it."""
        cache, length = _best(self._kept, tokens)
        if cache is None:
            return None
        kept = self._kept.pop(cache)
        if 2 * length < len(cache.tokens):
            self._kept[cache] = kept  # for `fill`, so it must be the last to be evicted
            return None
        cache.rewind(length)
        return cache

    def fill(self, cache: SequenceCache, tokens: list[int], live: Iterable[SequenceCache]) -> None:
        """Copy into `cache` the longest prefix of `tokens` that is in memory or on disk."""
        source, length = _best([*self._kept, *live], tokens)
        if source and length > len(cache.tokens):
            cache.copy_from(source, length)
        if len(cache.tokens) < len(tokens):
            self._files.extend(cache, tokens)


def _best(caches: Iterable[SequenceCache], tokens: list[int]) -> tuple[SequenceCache | None, int]:
    reaches = [(None, 0), *((cache, cache.reach(tokens)) for cache in caches)]
    return max(reaches, key=lambda pair: pair[1])
