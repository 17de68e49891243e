"""One answer: from each step's logits to what the client is sent."""

import codecs
import time
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pyrite.shared.events import Candidate, Delta, FinishReason, TokenLogprobs
from pyrite.shared.requests import Generate, Infill, Raw
from pyrite.worker.text.logprobs import score
from pyrite.worker.text.parsing import harmony
from pyrite.worker.text.parsing.call_formats import HARMONY
from pyrite.worker.text.parsing.markers import Outdent, StopStrings
from pyrite.worker.text.parsing.parser import Parser, Shape
from pyrite.worker.text.sampler import Logits, Sampler
from pyrite.worker.text.structured.overruled import OVERRULED, WholeNumbers
from pyrite.worker.text.vocabulary import Vocabulary


class Constraining(Protocol):
    """A `Constraint`, in this process or in another."""

    @property
    def complete(self) -> bool: ...

    def allowed(self) -> NDArray[np.bool_]: ...

    def advance(self, tokens: list[int]) -> None: ...

    def validate(self, answer: str) -> None: ...


class Completion:
    def __init__(
        self,
        request: Generate,
        prompt: list[int],
        max_tokens: int,
        vocabulary: Vocabulary,
        shape: Shape,
        ends: set[int],
        sampler: Sampler,
        constraint: Constraining | None,
    ) -> None:
        self.token = -1  # the latest
        self.count = 0
        self.finish_reason: FinishReason | None = None if max_tokens > 0 else "length"
        self.stop: str | None = None
        self._request = request
        self._prompt = prompt
        self._max_tokens = min(max_tokens, len(request.feed) or max_tokens)
        self._vocabulary = vocabulary
        self._ends = ends
        self._sampler = sampler
        self._constraint = constraint
        channels = shape.form is HARMONY
        self._parser = harmony.HarmonyParser(shape) if channels else Parser(shape)
        self._markers = " ".join([harmony.MARKERS if channels else shape.markers(), *request.stop])
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(request.stop)
        self._outdent = Outdent(request.prompt.indent if isinstance(request.prompt, Infill) else 0)
        self._called = False
        self._overruled = False
        # A continued answer may start inside a string, where digits are not a number.
        self._numbers = None if shape.started else WholeNumbers()
        self._answer: list[str] = []  # for the constraint to validate
        self._started = 0.0

    def step(self, logits: Logits) -> Delta:
        """Choose the next token, and return what it adds to the answer."""
        request = self._request
        self.token = request.feed[self.count] if request.feed else self._choose(logits)
        self.count += 1
        self._started = self._started or time.monotonic()
        delta = Delta()
        piece = b""
        ended = self.token in self._ends and not request.feed
        if not ended:
            piece = self._visible(self.token)
            if request.logprobs is not None:
                delta.logprobs = [score(logits, self.token, request.logprobs, self._vocabulary)]
            if self._constraint:
                self._constraint.advance([self.token])
                ended = self._constraint.complete  # which saves the step for an end token
        final = ended or self.count >= self._max_tokens
        control = self.token in self._vocabulary.control_ids
        text = self._decoder.decode(piece, final)
        self._collect(self._parser.feed(text, final, control, cut_off=final and not ended), delta)
        ended = ended or (self._parser.done and not request.feed)
        if self.stop is None and (ended or final):
            delta.text += self._stops.flush()
        delta.text = self._outdent.feed(delta.text)
        if self._outdent.found:
            self.finish_reason, self.stop = "length", None
        elif ended or self.stop is not None:
            self.finish_reason = "tool_calls" if self._called else "stop"
        elif final:
            self.finish_reason = "length"
        elif "\n" in delta.text and self._out_of_time():
            delta.text = delta.text[: delta.text.rindex("\n") + 1]
            self.finish_reason = "length"
        if self._constraint:
            self._tidy(delta)
            self._answer.append(delta.text)
            if self.finish_reason == "stop":
                self._constraint.validate("".join(self._answer))
        return delta

    def echo(self, start: int, logits: Logits | None) -> Delta:
        """The prompt's text, on the first call, and the scores of the tokens after `start`."""
        delta = Delta(text=self._prompt_text() if start == 0 else "")
        if logits is None:
            return delta
        if start == 0:
            first = self._prompt[0]
            piece = self._vocabulary.piece(first)
            if first == self._vocabulary.bos and not delta.text.encode().startswith(piece):
                piece = b""  # we added it
            delta.logprobs.append(TokenLogprobs(Candidate(first, piece, None), []))
        alternatives = self._request.logprobs or 0
        for position, row in enumerate(logits, start + 1):
            delta.logprobs.append(
                score(row, self._prompt[position], alternatives, self._vocabulary)
            )
        return delta

    def _prompt_text(self) -> str:
        prompt = self._request.prompt
        if isinstance(prompt, Raw) and isinstance(prompt.prompt, str) and prompt.prompt:
            return prompt.prompt
        return b"".join(map(self._vocabulary.piece, self._prompt)).decode(errors="replace")

    def _choose(self, logits: Logits) -> int:
        if not self._constraint:
            return self._sampler.choose(logits)
        allowed = self._constraint.allowed()
        if not (self._overruled or allowed[logits[: len(allowed)].argmax()]):
            self._overruled = True
            self._constraint.advance([OVERRULED])
            allowed = self._constraint.allowed()
        return self._sampler.choose(logits, allowed)

    def _tidy(self, delta: Delta) -> None:
        if self._numbers:
            final = self.finish_reason is not None
            delta.text = self._numbers.feed(delta.text, final, self._overruled)
        for call in delta.tool_calls:
            call.arguments = WholeNumbers().feed(call.arguments, True, self._overruled)

    def _visible(self, token: int) -> bytes:
        """A special token is left out, unless the parser or a stop string looks for it."""
        piece = self._vocabulary.piece(token)
        hidden = token in self._vocabulary.special and piece.decode() not in self._markers
        return b"" if hidden else piece

    def _collect(self, parts: list[Delta], delta: Delta) -> None:
        """Stop strings apply to the text alone, not to reasoning or to a call's arguments."""
        for part in parts:
            delta.reasoning += part.reasoning
            delta.text += self._stops.feed(part.text)
            self.stop = self._stops.found
            if self.stop is not None:
                return
            if part.tool_calls:
                delta.text += self._stops.flush()
                delta.tool_calls += part.tool_calls
                self._called = True

    def _out_of_time(self) -> bool:
        seconds = self._request.max_seconds
        return seconds is not None and time.monotonic() - self._started >= seconds
