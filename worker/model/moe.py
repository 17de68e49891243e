"""`StreamingMoE`, which takes the place of mlx-lm's `SwitchGLU` and `SwitchMLP`."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from pyrite.shared.protocol.pool_messages import Need
from pyrite.worker.backends.base import Array, Backend
from pyrite.worker.engine.lockstep import lane, together
from pyrite.worker.model.prefetch import ROWS, Predictor, Prefetcher, Ranked
from pyrite.worker.pool_client import Bound, PoolClient

RECENT_TOKENS = 512  # of a prefill chunk, whose routing tells the cache what decode will want
GROUP_ROWS = 128  # experts are computed together up to this many rows, or a chunk's


class Tap:
    """A layer's norm, which also leaves its input for the lookahead."""

    def __init__(self, norm: Callable[[Array], Array]) -> None:
        self._norm = norm

    def __call__(self, x: Array) -> Array:
        lane().residual = x
        return self._norm(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._norm, name)


class StreamingMoE:
    """Takes rows and each row's expert numbers, and gives each expert's unweighted output.

    Experts are computed as they arrive, but every output has a fixed place, so the model sums
    them in the same order whatever the cache held.
    """

    ends_layer = True

    def __init__(
        self,
        backend: Backend,
        pool: PoolClient,
        prefetcher: Prefetcher,
        blocks: range,
        activation: Callable[..., Array],
        interleaved: bool,
    ) -> None:
        self._backend, self._pool, self._prefetcher = backend, pool, prefetcher
        self.blocks, self._activation, self._interleaved = blocks, activation, interleaved
        self.is_last = False  # in the model's last layer, only rows that need logits matter
        self.predictor: Predictor | None = None
        self.table: np.ndarray | None = None  # each token's experts, where it alone decides them
        self.followers: list[StreamingMoE] = []
        self.guesses: list[int] = []
        self.seconds = 0.0
        self._predicted: dict[int, Ranked] = {}  # by distance

    def __call__(self, x: Array, indices: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        chosen = indices.reshape(len(rows), -1)
        residual, lane().residual = lane().residual, None
        residual = rows if residual is None else residual.reshape(len(rows), -1)
        skipped = len(rows) - lane().logits if self.is_last else 0
        y = together(self, rows[skipped:], chosen[skipped:], residual[skipped:])
        if skipped:
            y = mx.concatenate([mx.zeros((skipped, *y.shape[1:]), y.dtype), y])
        return y.reshape(*indices.shape, -1)

    def run(self, x: Array, indices: Array, residual: Array) -> Array:
        chosen = self._route(indices, residual)
        start, waited = time.perf_counter(), self._pool.waited
        pairs = chosen.ravel()  # a row of the result for each
        order = pairs.argsort(kind="stable")
        counts = np.bincount(pairs).tolist()
        rows: dict[int, np.ndarray] = {}
        end = 0
        for block, count in zip(self.blocks, counts, strict=False):
            if count:
                rows[block] = order[end : (end := end + count)]
        parts = []

        def compute(experts: dict[int, Bound]) -> None:
            for group in _groups(experts, rows, max(len(x), GROUP_ROWS)):
                numbers = np.concatenate([rows[block] for block in group])
                inputs = x[self._backend.array(numbers // chosen.shape[1])]
                sizes = [len(rows[block]) for block in group]
                parts.append(
                    (numbers, self._feed_forward(inputs, [experts[b] for b in group], sizes))
                )
                self._backend.hold(parts[-1][1])

        self._pool.apply(self._need(list(rows), chosen), compute)
        y = self._backend.scatter(parts, len(pairs)).reshape(*chosen.shape, -1)
        self.seconds += time.perf_counter() - start - (self._pool.waited - waited)
        return y

    def _route(self, indices: Array, residual: Array) -> np.ndarray:
        """Evaluate this layer's choice and the guesses at the next layers', all at once."""
        asked = [
            (distance, follower, follower.predictor, answer)
            for distance, follower in enumerate(self.followers, 1)
            if self._pool.wants_guesses and follower.predictor and follower.table is None
            if (answer := follower.predictor.ask(residual[-ROWS:]))
        ]
        chosen, *answers = self._backend.to_numpy(indices, *(a for *_, each in asked for a in each))
        outcome = chosen[-ROWS:].tolist()
        for distance, ranked in self._predicted.items():
            if len(ranked) == len(outcome):
                self._prefetcher.score(distance, ranked, outcome)
        self._predicted, self.guesses = {}, []
        for distance, follower, predictor, answer in asked:
            ranked = predictor.rank([answers.pop(0) for _ in answer])
            follower.expect(distance, ranked)
        return chosen

    def foresee(self, tokens: list[int]) -> None:
        """Guess with certainty, as a pass begins, where the tokens alone decide."""
        if self.table is not None:
            self.guesses = [self.blocks[expert] for expert in np.unique(self.table[tokens])]

    def expect(self, distance: int, ranked: Ranked) -> None:
        if self.is_last and self._backend.bulk:
            ranked = ranked[-1:]
        self._predicted[distance] = ranked
        self.guesses = [self.blocks[e] for e in self._prefetcher.confident(distance, ranked)]

    def _need(self, blocks: list[int], chosen: np.ndarray) -> Need:
        need = Need(blocks)
        if self._pool.wants_guesses:
            need.guesses = self._prefetcher.after(self)
        if self._backend.bulk:
            need.routes = (chosen[-RECENT_TOKENS:].astype(int) + self.blocks.start).tolist()
        return need

    def _feed_forward(self, x: Array, experts: list[Bound], counts: list[int]) -> Array:
        def project(name: str, rows: Array) -> Array:
            return self._backend.matmul(rows, [expert[name] for expert in experts], counts)

        if "gate_up" in experts[0]:
            both = project("gate_up", x)
            half = both.shape[-1] // 2
            if self._interleaved:
                hidden = self._activation(both[:, 1::2], both[:, ::2])
            else:
                hidden = self._activation(both[:, half:], both[:, :half])
        elif "gate" in experts[0]:
            hidden = self._activation(project("up", x), project("gate", x))
        else:
            hidden = self._activation(project("up", x))
        return project("down", hidden)


def _groups(
    experts: dict[int, Bound], rows: dict[int, np.ndarray], most: int
) -> Iterator[list[int]]:
    group: list[int] = []
    size = 0
    for block in experts:
        if group and size + len(rows[block]) > most:
            yield group
            group, size = [], 0
        group.append(block)
        size += len(rows[block])
    yield group
