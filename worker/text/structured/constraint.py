"""Constrained decoding with llguidance. It masks what it can, and validates the rest."""

import re
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pyrite.shared.errors import PyriteError
from pyrite.worker.text.parsing.calls import FIELD, triggers
from pyrite.worker.text.parsing.parser import Shape
from pyrite.worker.text.schemas import Schema, Unenforceable
from pyrite.worker.text.structured.document import Document, Validator
from pyrite.worker.text.structured.grammar import Grammar
from pyrite.worker.text.structured.overruled import OVERRULED
from pyrite.worker.text.structured.rules import Leeway
from pyrite.worker.text.vocabulary import Vocabulary

LIMITS = LLParserLimits(
    # Any key may come next, so a row of the parser has an item for each of an object's keys.
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,  # those would quote the answer
)


class _Pieces:
    """A tokenizer as llguidance wants to see it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end: int) -> None:
        self.tokens = [vocabulary.piece(token) for token in range(size)]
        self.special_token_ids = [token for token in vocabulary.control_ids if token < size]
        self.eos_token_id = end
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.continuation(text.decode())


def index_vocabulary(vocabulary: Vocabulary, size: int, end: int) -> LLTokenizer:
    pieces = _Pieces(vocabulary, size, end)
    index = LLTokenizer(TokenizerWrapper(pieces))
    pieces.tokens.clear()  # llguidance has its own copy now
    return index


@dataclass
class _Reading:
    """A matcher and the tokens that it has read, from which another can take its place."""

    matcher: LLMatcher
    tokens: list[int]

    def takes(self, tokens: list[int]) -> bool:
        return self.matcher.validate_tokens(tokens) == len(tokens)

    def read(self, tokens: list[int]) -> bool:
        self.tokens += tokens
        return self.matcher.consume_tokens(tokens) and not self.matcher.is_error()

    def fork(self, tokens: list[int]) -> "_Reading | None":
        fork = _Reading(self.matcher.deep_copy(), list(self.tokens))
        return fork if fork.read(tokens) else None


class Constraint:
    """Which tokens may come next. The tokens in `ends` may once the grammar is satisfied.

    A call's tag in reasoning or in an unquoted string is often just a mention, so the grammar
    reads it as text. But the model may instead have left out the tag that closes that text.
    A second reading then supplies the closing tag, and whatever fits either reading may come.
    """

    def __init__(
        self,
        index: LLTokenizer,
        vocabulary: Vocabulary,
        shape: Shape,
        schema: Schema | None,
        ends: list[int],
    ) -> None:
        self._index = index
        self._vocabulary = vocabulary
        self._shape = shape
        self._ends = ends
        self._answer = None if schema is None or shape.must_call else Document(schema)
        self._validator = Validator(self._answer) if self._answer else None
        # A model writes <think> as one token even where it only mentions it, as in a string.
        self._spellings = {
            token: vocabulary.continuation(text)
            for text, token in vocabulary.controls.items()
            if token not in vocabulary.special
            and (text in shape.markers() or re.fullmatch(r"</?\w+>", text))
            and not (shape.tools and text in shape.form.call + shape.form.parameter)
        }
        self._written = bytearray()
        self._leeway = Leeway()
        self._main = self._compile(self._leeway)
        self._second: _Reading | None = None
        self._recover()
        if shape.started and not shape.must_call:
            self.advance(vocabulary.continuation(shape.started))

    @property
    def complete(self) -> bool:
        if self._shape.tools or self._written[-1:].isdigit():
            return self._main.matcher.is_stopped()
        return self._main.matcher.is_accepting()  # only whitespace could follow

    def allowed(self) -> NDArray[np.bool_]:
        allowed = self._mask(self._main)
        if self._recover():
            return self.allowed()
        return allowed | self._mask(self._second) if self._second else allowed

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            if token == OVERRULED:
                self._tighten()
                continue
            piece = self._vocabulary.piece(token)
            text = piece.decode(errors="replace")
            second = self._second or self._close_reasoning(text)
            self._written += piece
            # The reasoning may still be closed after a call, which the second reading has assumed.
            late = second and text in (self._shape.think or ()) and second.matcher.is_accepting()
            if second and not late and not self._read(second, token):
                second = None
            if not self._read(self._main, token) and second:
                self._main, second = second, None
            self._recover()
            self._second = self._close_parameter(second or self._main, len(piece)) or second

    def validate(self, answer: str) -> None:
        """Raise if the text of an answer that has ended, with no call, breaks the schema."""
        if self._validator is None:
            raise PyriteError(
                "The answer ended without the required tool call. "
                "Remove any stop string that is only whitespace, or try again."
            )
        self._validator.check((self._shape.started or "") + answer)

    def _compile(self, leeway: Leeway) -> _Reading:
        grammar = Grammar(self._shape, self._answer, self._vocabulary.controls, leeway)
        self._limits_early = grammar.limits_early
        return _Reading(LLMatcher(self._index, grammar.text, log_level=0, limits=LIMITS), [])

    def _mask(self, reading: _Reading) -> NDArray[np.bool_]:
        allowed = np.frombuffer(reading.matcher.compute_logit_bias(), np.uint8) > 0
        for token, spelling in self._spellings.items():
            allowed[token] |= reading.takes(spelling)
        allowed[self._ends] = reading.matcher.is_accepting()
        return allowed

    def _read(self, reading: _Reading, token: int) -> bool:
        spelled = token in self._spellings and not reading.takes([token])
        return reading.read(self._spellings[token] if spelled else [token])

    def _tighten(self) -> None:
        """Change to the grammar with the least leeway that the answer so far still fits."""
        counts = (0, 1, 2, 4, 8, 16) if self._limits_early else ()
        for tidy, early in [(True, 0), *((False, count) for count in counts)]:
            leeway = Leeway(self._leeway.lax, tidy, early)
            reading = self._compile(leeway)
            if reading.read(self._main.tokens):
                self._leeway, self._main = leeway, reading
                return

    def _recover(self) -> bool:
        """If llguidance has given up, go on without patterns and multiples, and return True."""
        if not self._main.matcher.is_error():
            return False
        tokens = self._main.tokens
        if not self._leeway.lax:
            self._leeway = replace(self._leeway, lax=True)
            self._main = self._compile(self._leeway)
        if not self._main.matcher.is_error():
            if self._main.read(tokens):
                return True
            raise PyriteError(
                "The answer so far does not fit the JSON schema. Correct it or the schema."
            )
        # Numbered lines of our grammar follow the reason.
        reason = re.split(r"\n\s*\d+ \|", self._main.matcher.get_error())[0]
        if "grammar.symbols.len()" in reason:  # an assertion, with a backtrace
            reason = "there are too many tools or properties"
        raise Unenforceable(reason)

    def _close_reasoning(self, text: str) -> _Reading | None:
        """The reading in which the reasoning ends here, if `text` starts a call."""
        form, think = self._shape.form, self._shape.think
        if not (self._shape.tools and think and text in triggers(form)):
            return None
        # The parser would also make an earlier call, which nothing has checked.
        if (form.closing.strip() or form.call_end).encode() in self._written:
            return None
        control = self._vocabulary.controls.get(think[1])
        spelled = self._vocabulary.continuation(think[1])
        return self._main.fork(spelled if control is None else [control])

    def _close_parameter(self, reading: _Reading, newest: int) -> _Reading | None:
        """The reading in which a string has ended, if the `newest` bytes complete a tag."""
        form = self._shape.form
        if not (self._shape.tools and form.parameter):
            return None
        start, *_, end = FIELD.split(form.parameter)
        for tag in (start.encode(), form.call_end.encode()):
            if (at := self._written.find(tag, 1 - newest - len(tag))) >= 0:
                text = end + self._written[at:].decode(errors="ignore")
                return reading.fork(self._vocabulary.continuation(text))
        return None
