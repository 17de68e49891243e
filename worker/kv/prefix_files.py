"""KV caches on disk, so that a long prefix is paid for once, even across restarts.

A cache is saved in spans of `SPAN` tokens. Each file is named `PARENT-KEY-TOKENS.KIND`, where the
key is a hash of the weights' identity and of every token up to the span's end, and the parent is
the key of the span before. So conversations share the files of a common start, and a new turn
writes only its own. Kind `kv` has each growing layer's part; kind `state` has the recurrent
layers as they were at the span's end.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pyrite.shared.service.kv_folder import KVFolder
from pyrite.worker.backends.base import Device
from pyrite.worker.kv.cache import SequenceCache, common_length
from pyrite.worker.kv.records import VERSION, read_records, write_records

log = logging.getLogger(__name__)

SPAN = 256
LEAST_TOKENS = 64  # a shorter prompt is not worth the SSD's wear
SPARE_DISK = 1_000_000_000
MAX_SIBLINGS = 32  # the most recent of them are searched for a partial match


class PrefixFiles:
    def __init__(self, folder: Path, identity: str, limit: int, device: Device) -> None:
        self._folder, self._limit, self._device = folder, limit, device
        self._kv = KVFolder(folder)
        self._root = _key(f"{VERSION} {identity}", [])

    def save(self, cache: SequenceCache, *chats: str) -> Iterator[None]:
        """Write what is missing, one file for each step. A disk that is full ends it quietly.

        Deleting any of `chats` will delete every file of this cache.
        """
        tokens, chain, total = cache.tokens, [], 0
        if len(tokens) < LEAST_TOKENS or not self._limit:
            return
        wanted: list[tuple[Path, int, Iterator[Any]]] = []
        for start, parent, span in self._spans(tokens):
            stop = start + len(span)
            wanted.append((self._name(parent, span, "kv"), stop, _records(cache, start, stop)))
        for length in {*cache.snapshots, len(tokens)} if cache.recurrent else ():
            states = (layer.state for layer in cache.recurrent_layers(length))
            wanted.append((self._path(tokens[:length], "state"), length, states))
        try:
            for path, stop, records in sorted(wanted, key=lambda file: file[1]):
                if missing := not path.exists():
                    if shutil.disk_usage(self._folder).free < SPARE_DISK:
                        break
                    write_records(path, records, self._device.dump)
                    self._kv.adopt(path, chats, shorter := self._shorter(path, tokens[:stop]))
                    for sibling in shorter:
                        self._kv.remove(sibling)
                    yield
                else:
                    self._kv.share(path, chats)
                if (total := total + path.stat().st_size) > self._limit:
                    self._kv.remove(path)
                    break
                chain.append(path)
                _touch([path])
                if missing:
                    self._trim()
        except OSError as error:
            log.warning("a KV cache was not saved: %s", error)
        _touch(chain)

    def extend(self, cache: SequenceCache, tokens: list[int]) -> None:
        """Bring a cache that holds a prefix of `tokens` as far along them as the files reach."""
        path = None
        try:
            chain, length = self._find(tokens)
            if cache.recurrent:
                length = self._last_state(tokens[:length])
            if length <= len(cache.tokens):
                return
            done = len(cache.tokens)
            for number, path in enumerate(chain[: -(-length // SPAN)]):
                if (stop := min((number + 1) * SPAN, length)) > done:
                    self._load_span(cache, path, slice(done - number * SPAN, stop - number * SPAN))
                    done = stop
                    if not cache.recurrent:
                        cache.commit(tokens[len(cache.tokens) : done])
            if cache.recurrent:
                chain.append(path := self._path(tokens[:length], "state"))
                states = read_records(path, self._device.load)
                for layer, state in zip(cache.recurrent_layers(), states, strict=True):
                    layer.state = state
                cache.commit(tokens[len(cache.tokens) : length], mark=True)
            _touch(chain)
        except (OSError, ValueError) as error:
            log.warning("a saved KV cache was not used: %s", error)
            cache.rewind(len(cache.tokens))
            if path:
                with suppress(OSError):
                    self._kv.remove(path)

    def _load_span(self, cache: SequenceCache, path: Path, part: slice) -> None:
        records = read_records(path, self._device.load)
        next(records)  # its tokens
        for layer, arrays in zip(cache.growing, records, strict=True):
            if arrays:
                entries = slice(part.start // layer.stride, part.stop // layer.stride)
                self._device.hold(layer.update_and_fetch(*(a[:, :, entries] for a in arrays)))
        self._device.settle()

    def _find(self, tokens: list[int]) -> tuple[list[Path], int]:
        """The files that cover the longest prefix of `tokens`, and its length."""
        chain: list[Path] = []
        for start, parent, span in self._spans(tokens):
            path = self._name(parent, span, "kv")
            if not path.exists():
                siblings = sorted(self._folder.glob(f"{parent}-*.kv"), key=os.path.getmtime)
                matches = [(self._shared(each, span), each) for each in siblings[-MAX_SIBLINGS:]]
                shared, path = max(matches, default=(0, path))
                return [*chain, path] if shared else chain, start + shared
            chain.append(path)
        return chain, len(tokens)

    def _shared(self, path: Path, span: list[int]) -> int:
        try:
            return common_length(next(read_records(path, self._device.load)), span)
        except (OSError, ValueError):
            self._kv.remove(path)
            return 0

    def _last_state(self, tokens: list[int]) -> int:
        """The longest prefix of `tokens` whose recurrent state was saved."""
        names = [path.stem.split("-") for path in self._folder.glob("*-*-*.state")]
        best = 0
        for start, parent, span in self._spans(tokens):
            for theirs, key, count in names:
                if theirs == parent and key == _key(parent, span[: int(count)]):
                    best = max(best, start + int(count))
        return best

    def _shorter(self, path: Path, tokens: list[int]) -> list[Path]:
        """The earlier, partial versions of a span."""
        parent, _, count = path.stem.split("-")
        span, found = tokens[-int(count) :], []
        for sibling in self._folder.glob(f"{parent}-*.kv") if path.suffix == ".kv" else ():
            length = int(sibling.stem.split("-")[2])
            if length < len(span) and sibling == self._name(parent, span[:length], "kv"):
                found.append(sibling)
        return found

    def _trim(self) -> None:
        files = self._kv.files()
        excess = sum(stat.st_size for stat in files.values()) - self._limit
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess > 0:
                self._kv.remove(path)
                excess -= files[path].st_size

    def _path(self, tokens: list[int], kind: str) -> Path:
        """The file of the span that `tokens` end in."""
        *_, (_, parent, span) = self._spans(tokens)
        return self._name(parent, span, kind)

    def _spans(self, tokens: list[int]) -> Iterator[tuple[int, str, list[int]]]:
        """Where each span starts, the key of the span before it, and its tokens."""
        parent = self._root
        for start in range(0, len(tokens), SPAN):
            yield start, parent, (span := tokens[start : start + SPAN])
            parent = _key(parent, span)

    def _name(self, parent: str, span: list[int], kind: str) -> Path:
        return self._folder / f"{parent}-{_key(parent, span)}-{len(span)}.{kind}"


def _records(cache: SequenceCache, start: int, stop: int) -> Iterator[Any]:
    yield cache.tokens[start:stop]
    for layer in cache.growing:
        yield layer.span(start, stop)


def _key(parent: str, span: list[int]) -> str:
    return hashlib.sha256(parent.encode() + np.array(span, "<u4").tobytes()).hexdigest()[:32]


def _touch(chain: list[Path]) -> None:
    """Mark as just used. The first is touched last, as the rest is of no use without it."""
    for path in reversed(chain):
        with suppress(OSError):
            os.utime(path, ns=(now := time.time_ns(), now))
