"""A sequence's KV cache, for any model: layers that grow by token, and layers with a state."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.worker.backends.base import Device
from pyrite.worker.kv.layer_caches import ChunkedCache, KVCache, StateCache

MAX_SNAPSHOTS = 3  # counted in `shared/spec/costs.py`


class SequenceCache:
    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.tokens: list[int] = []  # those that every layer has taken in
        self.longest = 0  # going back frees no memory
        self.recurrent = not all(isinstance(layer, KVCache) for layer in _flatten(layers))
        # Copies of `layers`, by length: a recurrent state cannot be cut back to fewer tokens.
        self.snapshots: dict[int, list[Any]] = {}
        self._latest = self._snapshot()
        self._empty = self._snapshot()

    @property
    def growing(self) -> list[KVCache]:
        return [layer for layer in _flatten(self.layers) if isinstance(layer, KVCache)]

    def recurrent_layers(self, length: int | None = None) -> list[Any]:
        """The other layers: the live ones, or as they were at a length that `reach` gave."""
        layers = self.layers if length is None else self._state_at(length)
        return [layer for layer in _flatten(layers) if not isinstance(layer, KVCache)]

    def commit(self, tokens: Sequence[int], mark: bool = False) -> None:
        """Record a finished pass. `mark` a length that a later request may well come back to."""
        self.tokens += tokens
        self.longest = max(self.longest, len(self.tokens))
        self._latest = self._snapshot()
        if mark and self.recurrent:
            self.snapshots[len(self.tokens)] = self._latest
            if len(self.snapshots) > MAX_SNAPSHOTS:
                del self.snapshots[sorted(self.snapshots)[1]]  # the first is the system prompt

    def reach(self, tokens: list[int]) -> int:
        """The longest prefix of `tokens` that this cache can go back to."""
        shared = common_length(self.tokens, tokens)
        if not self.recurrent or shared == len(self.tokens):
            return shared
        return max((length for length in self.snapshots if length <= shared), default=0)

    def rewind(self, length: int) -> None:
        """Go back to a length that `reach` gave. Its own length undoes an unfinished pass."""
        self._latest = self._state_at(length)
        self.layers = copy.deepcopy(self._latest) if self.recurrent else self.layers
        self.snapshots = {at: state for at, state in self.snapshots.items() if at <= length}
        del self.tokens[length:]
        for layer in self.growing:
            layer.offset = length

    def copy_from(self, other: "SequenceCache", length: int) -> None:
        """Bring this cache to `length` tokens with those of another that begins alike."""
        twins = {id(theirs): ours for theirs, ours in zip(other.growing, self.growing, strict=True)}
        for theirs in other.growing:
            if theirs.state:
                twins[id(theirs)].update_and_fetch(*theirs.span(len(self.tokens), length))
        # Given as the memo, `twins` puts this cache's own growing layers in the copy.
        self.layers = copy.deepcopy(other._state_at(length), dict(twins))
        self.commit(other.tokens[len(self.tokens) : length], mark=True)

    def _state_at(self, length: int) -> list[Any]:
        if not self.recurrent or length == len(self.tokens):
            return self._latest
        return self.snapshots[length] if length else self._empty

    def _snapshot(self) -> list[Any]:
        return copy.deepcopy(self.layers) if self.recurrent else self.layers


def common_length(these: list[int], those: list[int]) -> int:
    pairs = enumerate(zip(these, those, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(these), len(those)))


def _flatten(layers: Any) -> Iterator[Any]:
    for layer in layers:
        if hasattr(layer, "caches"):
            yield from _flatten(layer.caches)
        elif layer is not None:
            yield layer


def new_cache(model: Any, device: Device) -> SequenceCache:
    """The model's own cache, with ours in place of each of mlx-lm's layers."""

    def ours(layer: Any) -> Any:
        kind = type(layer).__name__
        if hasattr(layer, "caches"):
            layer.caches = tuple(map(ours, layer.caches))
            return layer
        if kind == "KVCache":
            return KVCache(device, stride=getattr(layer, "stride", 1))
        if kind == "RotatingKVCache" and not layer.keep:
            return KVCache(device, layer.max_size)
        if kind == "ChunkedKVCache":
            return ChunkedCache(device, layer.chunk_size)
        if kind == "ArraysCache":
            return StateCache(device, len(layer.cache))
        raise PyriteError(
            f"Pyrite cannot work out the memory that this model's {kind} takes. "
            "Choose another model."
        )

    if hasattr(model, "make_cache"):
        return SequenceCache([ours(layer) for layer in model.make_cache()])
    return SequenceCache([KVCache(device) for _ in model.layers])
