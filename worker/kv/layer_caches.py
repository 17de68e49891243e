"""Stand-ins for mlx-lm's caches of one layer: those that grow by token, and those with a state."""

import copy
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.worker.backends.base import Array, Device
from pyrite.worker.engine.step import STEP

# Prefill sums keys in such blocks (the CPU's `attend_many.py`). A window is given from the
# start of one, or the size of a chunk would change the rounding.
KEY_BLOCK = 64


class KVCache:
    """Stands in for mlx-lm's. A windowed layer keeps all its keys too, so that it can go back."""

    def __init__(self, device: Device, window: int = 0, stride: int = 1) -> None:
        self._device, self._window = device, window
        self.stride = stride  # the tokens that one entry stands for; offsets count tokens
        self.state: list[Array] = []  # each [1, heads, capacity, width]
        self.offset = 0

    def update_and_fetch(self, *arrays: Array) -> list[Array]:
        start, count = self.offset - self._visible, self.offset // self.stride
        buffers = self.state or [None] * len(arrays)
        self.state = [
            self._device.append(buffer, count, new)
            for buffer, new in zip(buffers, arrays, strict=True)
        ]
        self.offset = (count + arrays[0].shape[2]) * self.stride
        return self.span(start, self.offset)

    def make_mask(self, N: int, return_array: bool = False, window_size: int | None = None) -> Any:
        window, span = window_size or self._window, self._visible + N
        if not (window and span > window):
            # A prompt's last token is alone after a cache hit, and must round as it did before.
            if N == 1 and not STEP.get().prefill:
                return None
            if not return_array:
                return "causal"
        return self._device.band(STEP.get(), N, span, window or span)

    def span(self, start: int, stop: int) -> list[Array]:
        """What `update_and_fetch` was given for these tokens."""
        return [buffer[:, :, start // self.stride : stop // self.stride] for buffer in self.state]

    @property
    def _visible(self) -> int:
        oldest = max(self.offset - self._window + 1, 0) if self._window else 0
        return self.offset - oldest + (oldest % KEY_BLOCK if STEP.get().prefill else 0)

    def __deepcopy__(self, memo: Any) -> "KVCache":
        return self  # it goes back by its offset, and needs no snapshot


class ChunkedCache(KVCache):
    """For Llama 4, whose tokens attend only within their own block of `window` positions."""

    @property
    def start_position(self) -> int:
        return self.offset - self._visible

    def maybe_trim_front(self) -> None:
        """The keys stay, as a windowed layer's do."""

    @property
    def _visible(self) -> int:
        return self.offset % self._window


class StateCache:
    """Stands in for mlx-lm's `ArraysCache`: a few arrays that each pass replaces."""

    lengths = None  # only a padded batch has them

    def __init__(self, device: Device, size: int) -> None:
        self._device = device
        self.cache: list[Array] = [None] * size

    def __getitem__(self, number: int) -> Array:
        return self.cache[number]

    def __setitem__(self, number: int, array: Array) -> None:
        # Models store the last rows of a chunk. As a view, or while still lazy, those rows would
        # keep the whole chunk alive, in every layer and in every snapshot.
        if isinstance(array, mx.array):
            self._device.hold(array := mx.contiguous(array))
        elif isinstance(array, np.ndarray) and _owner(array).nbytes > array.nbytes:
            array = array.copy()
        self.cache[number] = array

    def advance(self, tokens: int) -> None:
        """mlx-lm counts a batch's padding down here."""

    @property
    def state(self) -> tuple[list[Array], None, None]:
        """In the form of mlx-lm's, which saved files have."""
        return self.cache, None, None

    @state.setter
    def state(self, saved: tuple[list[Array], None, None]) -> None:
        self.cache = saved[0]

    def __deepcopy__(self, memo: Any) -> "StateCache":
        twin = copy.copy(self)
        twin.cache = list(self.cache)  # the arrays are replaced, and never changed
        return twin


def _owner(array: np.ndarray) -> np.ndarray:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array
