"""Choosing a token from logits."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Sampling

Logits = NDArray[np.float32]
# Tokens this much less likely than the best are never drawn. Together they hold under 1e-6.
NEGLIGIBLE = 1e-12
BLOCK = 512


@dataclass(frozen=True)
class Defaults:
    """The settings that a model's generation_config.json may give."""

    temperature: float = 0.7
    top_p: float = 0.95
    top_k: int = 0
    min_p: Annotated[float, msgspec.Meta(le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0

    @classmethod
    def read(cls, generation: dict[str, Any]) -> "Defaults":
        """The makers' temperature, top-p and top-k go together: ours apply if they set none."""
        given = {key: value for key, value in generation.items() if value is not None}
        neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
        try:
            return msgspec.convert(neutral | given if given.keys() & neutral else given, cls)
        except msgspec.ValidationError as error:
            raise PyriteError(f"generation_config.json is wrong: {error}. Correct it.") from error

    def under(self, options: Sampling) -> "Defaults":
        asked = {field.name: getattr(options, field.name) for field in fields(self)}
        return replace(self, **{key: value for key, value in asked.items() if value is not None})


class Sampler:
    """Applies penalties and bias, then temperature, top-k, top-p and min-p, in that order."""

    def __init__(self, options: Sampling, defaults: Defaults, prompt: list[int], size: int) -> None:
        self._options = options
        self._settings = defaults.under(options)
        self._size = size
        self._random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self._said: set[int] = set()
        self._seen: NDArray[np.intp] | None = None  # the tokens under the repetition penalty
        if self._settings.repetition_penalty != 1:
            self._seen = np.fromiter({token for token in prompt if token < size}, np.intp)
        self._offsets: Logits | None = None  # the bias, less the other two penalties
        if options.logit_bias or options.presence_penalty or options.frequency_penalty:
            self._offsets = _bias(options.logit_bias, size)

    def choose(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        settings = self._settings
        scores = self._adjust(logits[: self._size])
        if allowed is not None:
            check_finite(scores.max())  # the mask would hide a NaN
            scores = np.where(allowed, scores, np.float32(-np.inf))
        token = int(scores.argmax())
        check_finite(scores[token])
        if settings.temperature > 1e-5 and settings.top_k != 1 and settings.top_p > 0:
            token = self._draw(scores - scores[token])
        self._penalise(token)
        return token

    def _adjust(self, scores: Logits) -> Logits:
        if self._seen is not None:
            penalty = np.float32(max(self._settings.repetition_penalty, 1e-6))
            scores, seen = scores.copy(), scores[self._seen]
            scores[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        return scores if self._offsets is None else scores + self._offsets

    def _penalise(self, token: int) -> None:
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if self._offsets is not None:
            presence = 0 if token in self._said else self._options.presence_penalty
            self._offsets[token] -= presence + self._options.frequency_penalty
            self._said.add(token)

    def _draw(self, gaps: Logits) -> int:
        """Draw a token, given how far each is below the best. Only likely ones are sorted."""
        settings = self._settings
        tokens = np.flatnonzero(gaps > np.float32(np.log(NEGLIGIBLE) * settings.temperature))
        gaps = gaps[tokens]
        if 0 < settings.top_k < tokens.size:
            kept = largest(gaps, settings.top_k)
            tokens, gaps = tokens[kept], gaps[kept]
        weights = np.exp(gaps / np.float32(settings.temperature))
        floor = max(settings.min_p, _nucleus_floor(weights, settings.top_p))
        weights *= weights >= floor
        return int(tokens[_reach(weights, self._random.random())])


def _bias(entries: list[tuple[int, float]], size: int) -> Logits:
    offsets = np.zeros(size, np.float32)
    for token, bias in entries:
        if not 0 <= token < size:
            raise PyriteError(f"logit_bias names token {token}. Use ids from 0 to {size - 1}.")
        if not bias < np.inf:
            raise PyriteError(f"logit_bias for token {token} is {bias}. Use a finite number.")
        offsets[token] = min(max(bias, -1e30), 1e30)
    return offsets


def largest(values: Logits, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, best first. Much faster than `argpartition`."""
    count = min(count, values.size)
    indices = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return indices[np.argsort(-values[indices], kind="stable")[:count]]


def _nucleus_floor(weights: Logits, top_p: float) -> float:
    """The least weight in the smallest set of tokens that holds `top_p` of the total."""
    if top_p >= 1:
        return 0.0
    total = float(weights.sum())
    # The weights below this bound cannot add up to the share that is left out.
    likely = np.sort(weights[weights >= min(1, (1 - top_p) * total / weights.size)])[::-1]
    return float(likely[_reach(likely, top_p * total / float(likely.sum()))])


def _reach(weights: Logits, share: float) -> int:
    """The first index at which the running sum reaches `share` of the total. Never a zero's."""
    # A running sum cannot be vectorised, so find the right block first.
    sums = np.add.reduceat(weights, np.arange(0, weights.size, BLOCK))
    block, rest = _locate(sums, share * float(sums.sum(dtype=np.float64)))
    return block * BLOCK + _locate(weights[block * BLOCK :][:BLOCK], rest)[0]


def _locate(weights: Logits, amount: float) -> tuple[int, float]:
    """The weight in which a running sum reaches `amount`, and how far into it."""
    positive = np.flatnonzero(weights)
    totals = weights[positive].cumsum(dtype=np.float64)
    found = min(int(totals.searchsorted(amount)), positive.size - 1)
    return int(positive[found]), amount - (totals[found - 1] if found else 0.0)


def check_finite(best: np.floating[Any]) -> None:
    """Check the largest logit, which is NaN if any is."""
    if not np.isfinite(best):
        raise PyriteError(
            f"The model's logits hold {best}, so its weights may be damaged. "
            "Check them with `pyrite-tools verify`.",
            "internal",
        )
