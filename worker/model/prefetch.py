"""Guess which blocks come next, so that the disk works while the processor does.

The trunk's order is known. A later layer's experts are guessed by giving that layer's own norm
and router the residual as it is now. Guesses change when bytes are read, never the result.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from pyrite.worker.backends.base import Array

log = logging.getLogger(__name__)

DISTANCES = 2  # in MoE layers
LEAST_CONFIDENCE = 0.7
MEMORY = 0.99  # of the measured precision, for each layer
ROWS = 64  # of a prefill chunk, which are enough to name its experts
MOST_GUESSES = 96

# Each row's experts, the likeliest first. For so few numbers, lists are faster than arrays.
Ranked = list[list[int]]


class User(Protocol):
    """A step of the model that reads from the pool."""

    guesses: list[int]  # the blocks that its next run will probably want


class Predictor:
    """One layer's router, asked before its turn."""

    def __init__(self, norm: Callable[[Array], Array], block: Any, top_k: int) -> None:
        self._norm, self._top_k = norm, top_k
        self._router = getattr(block, "gate", None) or getattr(block, "router", None)
        # Some families add a bias to the sigmoid outside their router.
        self._bias = block.get("e_score_correction_bias", block.get("expert_bias"))

    def ask(self, residual: Array) -> list[Array]:
        """Lazy arrays for `rank`, or none where this router cannot be asked so."""
        if self._router is None:
            return []
        try:
            x = self._norm(residual[None])  # a hyper-connection gives its mixing logits too
            answer = self._router(x[0] if isinstance(x, tuple) else x)
        except (TypeError, ValueError) as error:
            log.warning("a router gives no lookahead: %s", error)
            self._router = None
            return []
        arrays = list(answer[:2]) if isinstance(answer, tuple) else [answer]
        return [array.reshape(len(residual), -1) for array in arrays]

    def rank(self, answer: Sequence[np.ndarray]) -> Ranked:
        if len(answer) == 2:
            ids, weights = answer[::-1] if answer[0].dtype.kind == "f" else answer
            rows = map(zip, weights.tolist(), ids.tolist())
            return [[expert for _, expert in sorted(row, reverse=True)] for row in rows]
        scores = answer[0]
        if self._bias is not None:
            scores = 0.5 + np.tanh(scores / 2) / 2 + np.array(self._bias.tolist())
        return np.argsort(-scores)[:, : self._top_k].tolist()


class Prefetcher:
    def __init__(self) -> None:
        self._next: dict[User, User] = {}
        self._last: User | None = None
        # By distance, how often the guess of each rank has been right.
        self._precision: dict[int, list[float]] = {}

    def expect(self, users: Sequence[User]) -> None:
        """Set a first idea of the order, which each pass then corrects."""
        self._next = dict(zip(users, [*users[1:], users[0]], strict=True))

    def restart(self) -> None:
        """The next step does not follow from the last, because another pass has its turn."""
        self._last = None

    def after(self, user: User) -> list[int]:
        """The guesses for the steps that follow this one, in the order of their use."""
        if self._last is not None:
            self._next[self._last] = user
        self._last = step = user
        guesses: list[int] = []
        for _ in self._next:
            step = self._next[step]
            if step is user or len(guesses) >= MOST_GUESSES:
                break
            guesses += step.guesses
        return guesses[:MOST_GUESSES]

    def confident(self, distance: int, ranked: Ranked) -> list[int]:
        """The experts that are likely enough to be worth a read, the likeliest first."""
        if distance not in self._precision:
            self._precision[distance] = np.linspace(1, 0.5, len(ranked[0])).tolist()
        wrong: dict[int, float] = {}  # the chance that no row chooses the expert
        for row in ranked:
            for expert, precision in zip(row, self._precision[distance], strict=True):
                wrong[expert] = wrong.get(expert, 1) * (1.001 - precision)
        likely = [expert for expert, chance in wrong.items() if chance < 1 - LEAST_CONFIDENCE]
        return sorted(likely, key=wrong.__getitem__)

    def score(self, distance: int, ranked: Ranked, chosen: list[list[int]]) -> None:
        """Learn from the experts that the same rows turned out to choose."""
        step = (1 - MEMORY) / len(ranked)
        precision = [MEMORY * each for each in self._precision[distance]]
        for guesses, experts in zip(ranked, chosen, strict=True):
            for rank, guess in enumerate(guesses):
                precision[rank] += step * (guess in experts)
        self._precision[distance] = precision
