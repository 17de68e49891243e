"""`StreamingMoE`, which takes the place of mlx-lm's `SwitchGLU` and `SwitchMLP`."""

import time

import numpy as np

from pyrite.worker.backends.base import Array, Backend, Experts
from pyrite.worker.engine.lockstep import together
from pyrite.worker.engine.step import FEED, Step
from pyrite.worker.model.prefetch import ROWS, Predictor, Prefetcher, Ranked
from pyrite.worker.pool_client import PoolClient


class StreamingMoE:
    """Takes rows and each row's expert numbers, and gives each expert's unweighted output."""

    ends_layer = True

    def __init__(
        self, backend: Backend, pool: PoolClient, prefetcher: Prefetcher, experts: Experts
    ) -> None:
        self._trunk, self._executor = backend
        self._pool, self._prefetcher, self._experts = pool, prefetcher, experts
        self.blocks = experts.blocks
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
        residual = self.predictor.tap.take().reshape(len(rows), -1) if self.predictor else rows
        skipped = len(rows) - FEED.get().logits if self.is_last else 0
        y = together(self, rows[skipped:], chosen[skipped:], residual[skipped:])
        if skipped:
            ops = self._trunk.ops
            y = ops.concatenate([ops.zeros((skipped, *y.shape[1:]), y.dtype), y])
        return y.reshape(*indices.shape, -1)

    def run(self, step: Step, x: Array, indices: Array, residual: Array) -> Array:
        prefetch = step.overlap and not self._pool.may_keep
        chosen = self._route(step, indices, residual if prefetch else None)
        start, waited = time.perf_counter(), self._pool.waited
        guesses = self._prefetcher.after(self) if prefetch else []
        y = self._executor.run(step, self._experts, x, chosen, guesses)
        self.seconds += time.perf_counter() - start - (self._pool.waited - waited)
        return y

    def _route(self, step: Step, indices: Array, residual: Array | None) -> np.ndarray:
        """Evaluate this layer's choice and the guesses at the next layers', all at once."""
        asked = [
            (distance, follower, follower.predictor, follower.predictor.ask(residual[-ROWS:]))
            for distance, follower in enumerate(self.followers, 1)
            if residual is not None and follower.predictor and follower.table is None
        ]
        chosen, *answers = self._trunk.to_numpy(indices, *(a for *_, each in asked for a in each))
        outcome = chosen[-ROWS:].tolist()
        for distance, ranked in self._predicted.items():
            if len(ranked) == len(outcome):
                self._prefetcher.score(distance, ranked, outcome)
        self._predicted, self.guesses = {}, []
        for distance, follower, predictor, answer in asked:
            follower.expect(step, distance, predictor.rank([answers.pop(0) for _ in answer]))
        return chosen

    def foresee(self, tokens: list[int]) -> None:
        """Guess with certainty, as a pass begins, where the tokens alone decide."""
        if self.table is not None:
            self.guesses = [self.blocks[expert] for expert in np.unique(self.table[tokens])]

    def expect(self, step: Step, distance: int, ranked: Ranked) -> None:
        if self.is_last and step.prefill:
            ranked = ranked[-1:]
        self._predicted[distance] = ranked
        self.guesses = [self.blocks[e] for e in self._prefetcher.confident(distance, ranked)]
