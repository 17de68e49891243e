"""What the next two tokens will want, judged by the moments that most resemble this one.

Text repeats itself, and routing follows the text. So the earlier tokens whose last few layers
chose as this one's have tell both what its remaining layers will choose and what follows it.
"""

import numpy as np

# Tuned on Granite's routing of Python, C, English and Japanese. The optimum is broad.
TOKENS = 512  # how many tokens' routes are remembered
DECAY = 0.85  # each layer multiplies the resemblance that earlier layers found by this
NEIGHBOURS = 16
SHARPNESS = 16  # a neighbour counts e times less when it shares 1/16 less of the experts


class RoutingHistory:
    def __init__(self, layer_of: np.ndarray, top_k: int) -> None:
        """`layer_of` numbers each block's MoE layer from 0, and is -1 for the trunk."""
        self._layer_of, self.top_k = layer_of, top_k
        self._blocks, self._layers = len(layer_of), int(layer_of.max()) + 1
        # Each layer has a number past the blocks' that stands for a choice that was not seen.
        self._unseen = np.arange(self._blocks, self._blocks + self._layers)[:, None]
        self._routes = np.empty((TOKENS, self._layers, top_k), np.int32)  # a ring
        self._routes[:] = self._unseen
        self._resemblance = np.zeros(TOKENS)
        self._token, self._layer = 0, self._layers

    def record(self, routes: np.ndarray) -> None:
        """Note the blocks that consecutive tokens chose in one layer, a row for each token."""
        routes = routes[2 - TOKENS :]
        layer = int(self._layer_of[routes[0, 0]])
        if layer <= self._layer:  # a new pass has begun
            tokens = len(routes)
            self._routes[(self._token + 1 + np.arange(tokens + 1)) % TOKENS] = self._unseen
            self._token = (self._token + tokens) % TOKENS
            self._resemblance = np.roll(self._resemblance, tokens)  # what followed now matches
        self._layer = layer
        self._routes[np.arange(1 - len(routes), 1) + self._token, layer] = routes
        chosen = np.zeros(self._blocks + self._layers, np.float32)
        chosen[routes[-1]] = (1 - DECAY) / self.top_k
        self._resemblance *= DECAY
        self._resemblance += chosen.take(self._routes[:, layer]) @ np.ones(self.top_k, np.float32)

    def surprise(self, usage: np.ndarray) -> np.ndarray:
        """How far each block's chance is above `usage`, at its layer's next two turns."""
        scores = self._resemblance.copy()
        scores[[self._token, (self._token + 1) % TOKENS]] = -1  # these have no future yet
        nearest = scores.argpartition(-NEIGHBOURS)[-NEIGHBOURS:]
        weights = np.exp(SHARPNESS * scores[nearest])
        weights = np.repeat(weights / weights.sum(), self._layers * self.top_k)
        steps = (nearest * self._layers + self._layer + 1)[:, None] + np.arange(self._layers)
        routes, result = self._routes.reshape(-1, self.top_k), np.empty((2, self._blocks))
        for turn in range(2):
            followed = routes.take(steps + turn * self._layers, axis=0, mode="wrap").ravel()
            votes = np.bincount(followed, weights, self._blocks + self._layers + 1)
            seen = 1 - votes[self._blocks :] / self.top_k
            seen[-1] = 0  # the trunk's entry: it is always used
            result[turn] = votes[: self._blocks] - seen[self._layer_of] * usage
        return result
