"""Constrained decoding with llguidance. It masks what it can, and validates the rest."""

import re
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pyrite.shared.errors import PyriteError
from pyrite.worker.text.parsing.argument_types import Schema
from pyrite.worker.text.parsing.calls import triggers
from pyrite.worker.text.parsing.parser import Shape
from pyrite.worker.text.structured.document import Document, Validator
from pyrite.worker.text.structured.grammar import Grammar
from pyrite.worker.text.structured.overruled import OVERRULED
from pyrite.worker.text.structured.rules import Leeway, Unenforceable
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


class Constraint:
    """Which tokens may come next. The tokens in `ends` may once the grammar is satisfied."""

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
            and text in shape.markers()
            and text not in shape.form.call + shape.form.parameter
        }
        self._consumed: list[int] = []
        self._written = bytearray()
        self._early_call: LLMatcher | None = None
        self._leeway = Leeway()
        self._matcher = self._compile(self._leeway)
        self._recover()
        if shape.started and not shape.must_call:
            self.advance(vocabulary.continuation(shape.started))

    @property
    def complete(self) -> bool:
        if self._shape.tools or self._written[-1:].isdigit():
            return self._matcher.is_stopped()
        return self._matcher.is_accepting()  # only whitespace could follow

    def allowed(self) -> NDArray[np.bool_]:
        mask = self._matcher.compute_logit_bias()
        if self._recover():
            return self.allowed()
        allowed = np.frombuffer(mask, np.uint8) > 0
        for token, spelling in self._spellings.items():
            allowed[token] |= _takes(self._matcher, spelling)
        called = self._early_call is not None and self._early_call.is_accepting()
        allowed[self._ends] = called or self._matcher.is_accepting()
        return allowed

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            if token == OVERRULED:
                self._tighten()
                continue
            piece = self._vocabulary.piece(token)
            self._follow_early_call(token, piece.decode(errors="replace"))
            self._written += piece
            read = self._as_read(self._matcher, token)
            self._consumed += read
            self._matcher.consume_tokens(read)
            self._recover()

    def validate(self, answer: str) -> None:
        """Raise if the text of an answer that has ended, with no call, breaks the schema."""
        if self._validator is None:
            raise PyriteError(
                "The answer ended without the required tool call. "
                "Remove any stop string that is only whitespace, or try again."
            )
        self._validator.check((self._shape.started or "") + answer)

    def _compile(self, leeway: Leeway) -> LLMatcher:
        grammar = Grammar(self._shape, self._answer, self._vocabulary.controls, leeway)
        self._limits_early = grammar.limits_early
        return LLMatcher(self._index, grammar.text, log_level=0, limits=LIMITS)

    def _tighten(self) -> None:
        """Change to the grammar with the least leeway that the answer so far still fits."""
        counts = (0, 1, 2, 4, 8, 16) if self._limits_early else ()
        for tidy, early in [(True, 0), *((False, count) for count in counts)]:
            leeway = Leeway(self._leeway.lax, tidy, early)
            matcher = self._compile(leeway)
            if matcher.consume_tokens(self._consumed) and not matcher.is_error():
                self._leeway, self._matcher = leeway, matcher
                return

    def _recover(self) -> bool:
        """If llguidance has given up, go on without patterns and multiples, and return True."""
        if not self._matcher.is_error():
            return False
        if not self._leeway.lax:
            self._leeway = replace(self._leeway, lax=True)
            self._matcher = self._compile(self._leeway)
        if not self._matcher.is_error():
            if not _takes(self._matcher, self._consumed):
                raise PyriteError(
                    "The answer so far does not fit the JSON schema. Correct it or the schema."
                )
            self._matcher.consume_tokens(self._consumed)
            return True
        # Numbered lines of our grammar follow the reason.
        reason = re.split(r"\n\s*\d+ \|", self._matcher.get_error())[0]
        if "grammar.symbols.len()" in reason:  # an assertion, with a backtrace
            reason = "there are too many tools or properties"
        raise Unenforceable(reason)

    def _as_read(self, matcher: LLMatcher, token: int) -> list[int]:
        spelled = token in self._spellings and not _takes(matcher, [token])
        return self._spellings[token] if spelled else [token]

    def _follow_early_call(self, token: int, text: str) -> None:
        """Let the answer end after a valid call that the model makes while it is reasoning.

        The grammar must leave reasoning free, since a call's tag there is often just a mention.
        So a copy of the matcher, for which the reasoning has ended, reads along from that tag.
        """
        shape, matcher = self._shape, self._early_call
        if not (shape.tools and shape.think) or text == shape.think[1]:
            return
        if matcher is None and text in triggers(shape.form):
            # The parser would also make an earlier call, which nothing has checked.
            call_end = shape.form.closing.strip() or shape.form.call.partition("$arguments")[2]
            if call_end.encode() not in self._written:
                matcher = self._matcher.deep_copy()
                control = self._vocabulary.controls.get(shape.think[1])
                closing = self._vocabulary.continuation(shape.think[1])
                matcher.consume_tokens(closing if control is None else [control])
        if matcher is not None:
            matcher.consume_tokens(self._as_read(matcher, token))
            self._early_call = None if matcher.is_error() else matcher


def _takes(matcher: LLMatcher, tokens: list[int]) -> bool:
    return matcher.validate_tokens(tokens) == len(tokens)
