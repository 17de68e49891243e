"""One request, from its prompt to its last event."""

import math
import time
from collections.abc import Callable

import numpy as np
from greenlet import greenlet

from pyrite.shared import events
from pyrite.shared.plan import Plan
from pyrite.shared.requests import Generate
from pyrite.shared.sizes import round_up
from pyrite.worker.engine.step import Feed
from pyrite.worker.kv.cache import SequenceCache
from pyrite.worker.sandbox.process import Sandbox
from pyrite.worker.sandbox.remote_constraint import RemoteConstraint
from pyrite.worker.text import Encoded, Text

KV_AHEAD = 256  # tokens of KV cache that are leased before they are needed
TOKEN_BYTES = 128  # in lists of tokens, and in the pieces of text that the parser holds


class Sequence:
    def __init__(
        self,
        request: Generate,
        encoded: Encoded,
        text: Text,
        constraint: RemoteConstraint | None,
        plan: Plan,
        emit: Callable[[events.Event], None],
    ) -> None:
        self.request, self.constraint, self._plan, self.emit = request, constraint, plan, emit
        self.tokens, self._marks = list(encoded.tokens), encoded.marks
        self.prompt_tokens = len(self.tokens)
        room = plan.context - self.prompt_tokens
        self.max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self._reply = text.reply(request, encoded, self.max_tokens, constraint)
        self._task: greenlet | None = None  # chooses a token, and may wait for the guide
        self.options_bytes = 0
        self.abandoned = 0.0  # when its client went away
        self.scores_prompt = request.echo and request.logprobs is not None
        self.cache: SequenceCache | None = None  # None while it is queued
        self._computed = 0  # of the prompt's tokens, and not taken from a cache
        self._echoed = 0
        self.finished = False
        self.arrived = self._first_token = time.monotonic()
        emit(events.Accepted(self.prompt_tokens))
        if request.echo and not self.scores_prompt:
            emit(self._reply.echo(0, None))

    @property
    def done(self) -> int:
        return len(self.cache.tokens) if self.cache else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.done

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and len(self.tokens) > self.prompt_tokens and not self.blocked

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from a cache. The last must be run, for its logits."""
        scoring = self.scores_prompt and len(self.tokens) == self.prompt_tokens
        return self.tokens[:-1] if self.request.reuse and not scoring else []

    @property
    def prefilling(self) -> bool:
        return not (self.decoding or self.blocked or self.abandoned)

    @property
    def blocked(self) -> bool:
        return bool(self._task)

    @property
    def sandbox(self) -> Sandbox | None:
        return self.constraint.sandbox if self.constraint else None

    @property
    def idle_bytes(self) -> int:
        """What it holds even while it is queued."""
        sampling = self.request.sampling
        biased = sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty
        rows = bool(biased) + self.blocked
        return self.options_bytes + TOKEN_BYTES * len(self.tokens) + rows * self._plan.logits_bytes

    @property
    def peak_bytes(self) -> int:
        return self.nbytes(len(self.tokens))

    def nbytes(self, length: int) -> int:
        """What it holds while it runs, with this many tokens in its cache."""
        length = max(length, self.cache.longest if self.cache else 0)
        cache = self._plan.footprint.kv(min(round_up(length, KV_AHEAD), self._plan.context))
        return cache + self.idle_bytes + (self.constraint.nbytes if self.constraint else 0)

    def next_feed(self, most: int) -> Feed:
        """The next chunk, of at most `most` tokens.

        Chunks are equal, since a short last one would read as much as a long one.
        """
        assert self.cache
        chunks = math.ceil(self.pending / most)
        start, stop = self.done, self.done + math.ceil(self.pending / chunks)
        if self.cache.recurrent:
            stop = min([stop, *(mark for mark in self._marks if mark > start)])
        scoring = self.scores_prompt and start < self.prompt_tokens
        return Feed(self.cache, self.tokens[start:stop], stop - start if scoring else 1)

    def take(self, feed: Feed, logits: np.ndarray) -> None:
        """Account for a finished pass, and choose the next token if it was the prompt's last."""
        start = self.done
        feed.cache.commit(feed.tokens, mark=start + len(feed.tokens) in self._marks)
        in_prompt = len(self.tokens) == self.prompt_tokens
        self._computed += len(feed.tokens) * in_prompt
        if self.scores_prompt and in_prompt and self.done > self._echoed:
            # After waiting for memory, a sequence goes over some of its prompt again.
            fresh = logits[self._echoed - start : self.prompt_tokens - 1 - start]
            self.emit(self._reply.echo(self._echoed, fresh))
            self._echoed = self.done
        if self.abandoned:
            self.finished = True
        elif not self.pending:
            self._task = greenlet(self._choose)
            self._task.switch(logits[-1].copy() if self.constraint else logits[-1])

    def resume(self) -> None:
        assert self._task
        self._task.switch()

    def pause(self) -> None:
        """Give up the sandbox while it waits for memory."""
        if self.constraint:
            self.constraint.close()

    def close(self) -> None:
        """The garbage collector cannot free a suspended greenlet, so it is ended here."""
        self.pause()
        if self._task:
            self._task.throw()

    def abandon(self) -> None:
        self.abandoned, self.emit = time.monotonic(), lambda event: None
        self.pause()

    def _choose(self, logits: np.ndarray) -> None:
        in_prompt = len(self.tokens) == self.prompt_tokens
        if self.max_tokens:
            self.emit(self._reply.step(logits))
            self.tokens.append(self._reply.token)
        if in_prompt:
            self._first_token = time.monotonic()
        if self._reply.finish_reason or not self.max_tokens:
            self._finish()

    def _finish(self) -> None:
        self.finished = True
        done = events.Done(
            finish_reason=self._reply.finish_reason or "length",
            prompt_tokens=self.prompt_tokens,
            cached_tokens=max(self.prompt_tokens - self._computed, 0),
            completion_tokens=self._reply.count,
            prefill_seconds=self._first_token - self.arrived,
            decode_seconds=time.monotonic() - self._first_token,
            stop=self._reply.stop,
        )
        self.emit(done)
