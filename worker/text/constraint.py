"""Constrained decoding with llguidance. Imported by the first request that needs it."""

import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pyrite.shared.errors import PyriteError
from pyrite.worker.text.grammar import Grammar
from pyrite.worker.text.parser import Shape
from pyrite.worker.text.schema import Schema
from pyrite.worker.text.vocabulary import Vocabulary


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
        self._ends = ends
        grammar = Grammar(shape, schema, vocabulary.controls).text
        limits = LLParserLimits(verbose_errors=False)  # those would quote the answer
        self._matcher = LLMatcher(index, grammar, log_level=0, limits=limits)
        self._check("The JSON schema or a tool's parameters cannot be enforced")
        if shape.started and not shape.must_call:
            self.advance(vocabulary.continuation(shape.started))

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check("The JSON schema is too complex to enforce")
        allowed[self._ends] = self._matcher.is_accepting()
        return allowed

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._check("The answer so far does not fit the JSON schema")

    def validate(self, answer: str) -> None:
        """Raise if the text of an answer that has ended, with no call, breaks the schema."""

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            # Numbered lines of our grammar follow the reason.
            lines = re.split(r"\n\s*\d+ \|", self._matcher.get_error())[0]
            reason = " ".join(lines.split()).rstrip(".")
            if "grammar.symbols.len()" in reason:  # an assertion, with a backtrace
                reason = "there are too many tools or properties"
            raise PyriteError(f"{problem}: {reason:.300}. Correct or simplify the schema.")
