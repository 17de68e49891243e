"""Which block to evict: the one that would hold its slot longest for each hit that it gives.

A token visits the layers in a cycle, so LRU evicts exactly what is needed next and hits nothing
once one token's experts exceed the pool. Here a block is judged by how soon its layer comes round
and by its chance of being used then. That chance is its recent frequency, corrected by the
`RoutingHistory` as far as that has lately been right, which on random routing is not at all.
"""

from collections.abc import Sequence

import numpy as np

from pyrite.daemon.pool.routing_history import RoutingHistory

DECAY = 0.985  # each token multiplies a block's frequency of use by this
TRUST_DECAY = 0.995  # each layer multiplies the history's record of being right by this
# The most that the history is trusted, for a layer's next turn and for the one after.
TRUST = np.array([[0.85], [0.5]])


class NextUse:
    def __init__(self, positions: Sequence[int], top_k: int) -> None:
        """`positions` are those of `Block`: odd for experts, even for the trunk."""
        self._positions = np.asarray(positions)
        cycle = int(self._positions.max()) + 1
        self._cursor = cycle - 1
        # The wait for a position, in cycles, by how far it is ahead of the cursor.
        self._turns = (np.arange(-1, cycle - 1) % cycle + 1) / cycle
        self._peers = {p: np.flatnonzero(self._positions == p) for p in set(positions) if p % 2}
        self.usage = np.ones(len(positions))
        layer_of = np.full(len(positions), -1)
        for layer, (_, peers) in enumerate(sorted(self._peers.items())):
            self.usage[peers] = min(1, top_k / len(peers))
            layer_of[peers] = layer
        self._history = RoutingHistory(layer_of, top_k)
        self._alone = False  # one sequence is decoding, so the routing history applies
        self._surprise: np.ndarray | None = None
        self._distances: np.ndarray | None = None
        self._agreed, self._claimed = 1.0, 1.0  # a least-squares fit of outcomes to surprises

    def observe(self, blocks: Sequence[int], routes: Sequence[Sequence[int]] = ()) -> None:
        """Note a use of `blocks`, which share a position. Prefill gives each token's `routes`."""
        self._cursor, self._distances = int(self._positions[blocks[0]]), None
        if (peers := self._peers.get(self._cursor)) is None:
            return
        chosen = np.array(routes if len(routes) else [blocks])
        whole = chosen.shape[1] == self._history.top_k  # false for a batch's union of experts
        self._alone = whole and len(chosen) == 1
        if self._alone and self._surprise is not None:
            self._score(self._surprise[0], chosen[0], peers)
        self._surprise = None
        self.usage[peers] *= DECAY ** len(chosen)
        weights = (1 - DECAY) * DECAY ** np.arange(len(chosen))[::-1, None]
        np.add.at(self.usage, chosen, weights)
        if whole:
            self._history.record(chosen)

    def observe_token(self, blocks: Sequence[int]) -> None:
        """Note the blocks that one token used in all layers."""
        self.usage *= DECAY
        self.usage[blocks] += 1 - DECAY
        self._alone, self._distances = False, None

    def distance(self, blocks: np.ndarray) -> np.ndarray:
        """The cycles for which each block would hold its slot, for each hit."""
        if self._distances is None:
            chances = np.array([self.usage, self.usage])
            if self._alone:
                if self._surprise is None:
                    self._surprise = self._history.surprise(self.usage)
                chances += TRUST * min(max(self._agreed / self._claimed, 0), 1) * self._surprise
            first, later = chances.clip(1e-4, 1)
            turn = self._turns[self._positions - self._cursor]
            # It may be kept for one turn only, or until it is used, whichever pays better.
            self._distances = np.minimum(turn / first, turn + (1 - first) / later)
        return self._distances[blocks]

    def _score(self, surprise: np.ndarray, chosen: np.ndarray, peers: np.ndarray) -> None:
        claims = surprise[peers]
        agreed = surprise[chosen].sum() - claims @ self.usage[peers]
        self._agreed = TRUST_DECAY * self._agreed + agreed
        self._claimed = TRUST_DECAY * self._claimed + claims @ claims + 1e-9
