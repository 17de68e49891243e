"""Guess which blocks come next, so that the disk works while the processor does.

The trunk's order is known. A later layer's experts are guessed by giving that layer's own norm
and router the residual as it is now. Guesses change when bytes are read, never the result.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from greenlet import getcurrent, greenlet

from pyrite.shared.spec.families import Router
from pyrite.worker.backends.base import Array, Device

DISTANCES = 2  # in MoE layers
LEAST_CONFIDENCE = 0.7  # an expert is read ahead if its chance of being chosen is at least this
# How often a guess of each rank is right is a moving average, which each layer changes by 1%.
DECAY = 0.99
ROWS = 64  # of a prefill chunk, which are enough to name its experts
MOST_GUESSES = 96

# Each row's experts, the likeliest first. For so few numbers, lists are faster than arrays.
Ranked = list[list[int]]


class User(Protocol):
    """A part of the model that reads from the pool."""

    guesses: list[int]  # the blocks that its next run will probably want


class Tap:
    """A layer's norm, which also keeps its input until the same sequence reaches the experts."""

    def __init__(self, norm: Callable[[Array], Any]) -> None:
        self.norm = norm
        self._seen: WeakKeyDictionary[greenlet, Array] = WeakKeyDictionary()

    def __call__(self, x: Array) -> Any:
        self._seen[getcurrent()] = x
        return self.norm(x)

    def take(self) -> Array:
        return self._seen.pop(getcurrent())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.norm, name)


class Predictor:
    """One layer's router, asked before its turn."""

    def __init__(self, router: Router, layer: Any, block: Any, top_k: int, trunk: Device) -> None:
        self._spec, self._router, self._top_k = router, getattr(block, router.name), top_k
        self._bias = trunk.to_numpy(block[router.bias])[0] if router.bias in block else None
        self.tap = Tap(layer[router.norm])
        setattr(layer, router.norm, self.tap)

    def ask(self, residual: Array) -> list[Array]:
        """Lazy arrays for `rank`."""
        x = self.tap.norm(residual[None])
        answer = self._router(x[0] if self._spec.paired else x)
        arrays = answer[:2] if self._spec.chooses else [answer]
        return [array.reshape(len(residual), -1) for array in arrays]

    def rank(self, answer: Sequence[np.ndarray]) -> Ranked:
        if self._spec.chooses:
            rows = map(zip, answer[1].tolist(), answer[0].tolist())
            return [[expert for _, expert in sorted(row, reverse=True)] for row in rows]
        scores = answer[0]
        if self._bias is not None:
            scores = 0.5 + np.tanh(scores / 2) / 2 + self._bias  # a sigmoid that cannot overflow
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
        """The next user does not follow from the last, because another pass has its turn."""
        self._last = None

    def after(self, user: User) -> list[int]:
        """The guesses for the users that follow this one, in the order of their use."""
        if self._last is not None:
            self._next[self._last] = user
        self._last = later = user
        guesses: list[int] = []
        for _ in self._next:
            later = self._next[later]
            if later is user or len(guesses) >= MOST_GUESSES:
                break
            guesses += later.guesses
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
        share = (1 - DECAY) / len(ranked)
        precision = [DECAY * each for each in self._precision[distance]]
        for guesses, experts in zip(ranked, chosen, strict=True):
            for rank, guess in enumerate(guesses):
                precision[rank] += share * (guess in experts)
        self._precision[distance] = precision
