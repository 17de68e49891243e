"""Stand-ins for the model's linear layers and embedding, which use weights where they lie."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np

from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.shared.checkpoint.stored import Stored
from pyrite.shared.protocol.pool_messages import Need
from pyrite.worker.backends.base import Array, Device, Weights
from pyrite.worker.engine.lockstep import together
from pyrite.worker.engine.step import FEED, STEP, Step
from pyrite.worker.model.prefetch import Prefetcher
from pyrite.worker.pool_client import Bound, PoolClient


class Linear:
    """What resident and streamed matrices have in common."""

    ends_layer = False
    is_head = False
    bias: Array = None
    group_rows = 0  # if set, each group of this many outputs has its own group of inputs
    _device: Device

    def run(self, step: Step, x: Array) -> Array:
        raise NotImplementedError

    def __call__(self, x: Array) -> Array:
        if self.is_head:
            x = x[..., -FEED.get().logits :, :]
        y = together(self, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias

    def _multiply(self, step: Step, x: Array, weights: Weights, rows: range, of: int) -> Array:
        """The outputs `rows`, which are those that `weights` holds `of` all."""
        if not (size := self.group_rows):
            return self._device.matmul(step, x, [weights], [len(x)])
        x, parts = x.reshape(len(x), of // size, -1), []
        for top in range(rows.start - rows.start % size, rows.stop, size):
            start, stop = max(top, rows.start), min(top + size, rows.stop)
            part = self._device.cut(weights, start - rows.start, stop - rows.start)
            parts.append(self._device.matmul(step, x[:, top // size], [part], [len(x)]))
        return self._device.ops.concatenate(parts, axis=-1)


class ResidentLinear(Linear):
    def __init__(self, device: Device, matrix: Matrix) -> None:
        self._device, self.matrix = device, matrix
        self._weights = device.bind(matrix)

    def run(self, step: Step, x: Array) -> Array:
        return self._multiply(step, x, self._weights, range(self.matrix.rows), self.matrix.rows)


class StreamedLinear(Linear):
    """A matrix for which the budget has no room. It comes through the pool, some rows at a time."""

    def __init__(
        self, device: Device, pool: PoolClient, prefetcher: Prefetcher, pieces: dict[int, int]
    ) -> None:
        """`pieces` has each block's number of rows."""
        self._device, self._pool, self._prefetcher = device, pool, prefetcher
        self.guesses = list(pieces)  # which are certain
        edges = [0, *accumulate(pieces.values())]
        self._spans = dict(zip(pieces, starmap(range, pairwise(edges)), strict=True))
        self._rows = edges[-1]

    def run(self, step: Step, x: Array) -> Array:
        parts = {}

        def compute(blocks: dict[int, Bound]) -> None:
            for block, bound in blocks.items():
                (weights,) = bound.values()
                parts[block] = self._multiply(step, x, weights, self._spans[block], self._rows)
                self._device.hold(parts[block])

        need = Need(self.guesses, guesses=self._prefetcher.after(self))
        self._pool.apply(need, self._device, compute, step.overlap)
        return self._device.ops.concatenate([parts[block] for block in self.guesses], axis=-1)


class HeadLinear:
    """A matrix for each attention head, called as mlx-lm's `MultiLinear` is."""

    def __init__(self, device: Device, matrices: Sequence[Matrix]) -> None:
        self._device = device
        self._weights = [device.bind(matrix) for matrix in matrices]

    @classmethod
    def cut(cls, device: Device, matrix: Matrix, heads: int, part: slice) -> "HeadLinear":
        """From a matrix that has its heads' rows one after another, `part` of each head's."""
        rows = matrix.rows // heads
        start, stop, _ = part.indices(rows)
        if rows % matrix.format.tile_rows or start % matrix.format.tile_rows:
            arrays = {"weight": device.dense(matrix)}  # heads would share tiles of scales
            matrix = Matrix(DENSE, matrix.rows, matrix.cols, arrays)
        return cls(device, [matrix.cut(h * rows + start, h * rows + stop) for h in range(heads)])

    def __len__(self) -> int:
        return len(self._weights)

    def __call__(self, x: Array, transpose: bool = True, heads: slice = slice(None)) -> Array:
        weights, (_, _, length, width) = self._weights[heads], x.shape
        rows = self._device.ops.broadcast_to(x, (1, len(weights), length, width)).reshape(-1, width)
        y = self._device.matmul(STEP.get(), rows, weights, [length] * len(weights), transpose)
        return y.reshape(1, len(weights), length, -1)


class Embedding:
    """Reads each token's row from the file, so the table takes no memory unless it is the head."""

    def __init__(self, device: Device, stored: Stored, as_linear: Linear | None) -> None:
        self._device, self._stored, self.as_linear = device, stored, as_linear

    def __call__(self, tokens: Array) -> Array:
        (ids,) = self._device.to_numpy(tokens)
        distinct, places = np.unique(ids.ravel(), return_inverse=True)
        rows = self._device.ops.concatenate([self._row(int(token)) for token in distinct])
        return rows[self._device.array(places)].reshape(*ids.shape, -1)

    def _row(self, token: int) -> Array:
        skip = token % self._stored.format.tile_rows
        matrix = self._stored.cut(token - skip, token + 1).read()
        return self._device.dense(self._device.own(matrix))[skip:]
