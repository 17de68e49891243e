"""`Step`: what one pass through the model is to compute. It never changes."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from pyrite.worker.kv.cache import SequenceCache

# The phase chooses the kernels, and so the rounding. A prompt's last token is prefill even alone.
Phase = Literal["prefill", "decode"]


class Feed(NamedTuple):
    """One sequence's part in a pass."""

    cache: "SequenceCache"
    tokens: Sequence[int]
    logits: int = 1  # for how many of the last tokens


class Step(NamedTuple):
    phase: Phase
    feeds: tuple[Feed, ...] = ()
    overlap: bool = True  # for benchmarks: False reads a layer, then computes it, with no prefetch

    @property
    def prefill(self) -> bool:
        return self.phase == "prefill"


# mlx-lm's code passes nothing of ours to the layers that it calls, so they look here. Each
# greenlet has its own values, and only `Pass` sets them.
STEP = ContextVar("step", default=Step("decode"))  # noqa: B039
FEED: ContextVar[Feed] = ContextVar("feed")
