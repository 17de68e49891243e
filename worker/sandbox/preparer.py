"""What runs in a sandbox: a request becomes tokens, and a grammar follows an answer."""

import tracemalloc
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from pyrite.shared import events
from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol import wire
from pyrite.shared.requests import Chat, Generate, Infill, Raw, Tokenize
from pyrite.shared.sizes import MiB
from pyrite.worker.failure import failure
from pyrite.worker.sandbox.process import Sandbox
from pyrite.worker.text import Encoded, Text
from pyrite.worker.text.parsing.parser import Shape
from pyrite.worker.text.text import is_constrained

if TYPE_CHECKING:
    from pyrite.worker.text.structured.constraint import Constraint

MAX_DEPTH = 200  # how deeply a JSON schema may nest
MAX_OPTIONS_BYTES = 16 * MiB  # the most that a request's tools and options may take in the worker


class Options(wire.Message):
    """What the answer depends on, without the prompt's text and the answer's schema."""

    request: Generate
    shape: Shape


class Prepared(wire.Message):
    tokens: bytes  # as uint32
    marks: list[int]
    options: bytes  # `Options`, which takes `nbytes` once it is decoded
    nbytes: int
    grammar: bytes  # `Options` with the schema, or nothing if the answer is free

    def unpack(self, text: Text) -> tuple[Generate, Encoded]:
        request, shape = _decode(self.options, text)
        return request, Encoded(np.frombuffer(self.tokens, np.uint32).tolist(), self.marks, shape)


class Counted(wire.Message):
    tokens: bytes  # the `Tokens` event, which the worker passes on as it is


class NeedsGrammars(wire.Message):
    """The request is constrained, and this sandbox's server has not loaded the grammar engine."""


class Follow(wire.Message):
    """Advance over these tokens. Answered by `Mask`. The first one brings the grammar."""

    tokens: list[int]
    grammar: bytes = b""


class Mask(wire.Message):
    allowed: bytes  # a bit for each token
    complete: bool = False


class Validate(wire.Message):
    """Answered by an empty `Mask` if the answer fits the schema."""

    answer: str


_Answer = Prepared | Counted | NeedsGrammars | Mask | events.Failure


def ask(sandbox: Sandbox, frame: bytes | memoryview) -> Any:
    answer = wire.decode(sandbox.call(frame), _Answer)
    if isinstance(answer, events.Failure):
        raise PyriteError(answer.message, answer.code)
    return answer


class Preparer:
    _constraint: "Constraint"

    def __init__(self, text: Text, context: int) -> None:
        self._text, self._context = text, context
        self._has_grammars = False

    def load_grammars(self) -> None:
        with suppress(Exception):  # each constrained request then meets the error, and reports it
            self._text.load_grammars()
        self._has_grammars = True

    def __call__(self, frame: bytes) -> bytes:
        try:
            return wire.encode(self._answer(frame))
        except MemoryError:
            raise  # which ends this process, as running out in native code does
        except Exception as error:
            return wire.encode(failure(error))

    def _answer(self, frame: bytes) -> wire.Message:
        match message := wire.decode(frame, Generate | Tokenize | Follow | Validate):
            case Follow(tokens, grammar):
                if grammar:
                    self._constraint = self._text.constrain(*_decode(grammar, self._text))
                self._constraint.advance(tokens)
                allowed = np.packbits(self._constraint.allowed()).tobytes()
                return Mask(allowed, self._constraint.complete)
            case Validate(answer):
                self._constraint.validate(answer)
                return Mask(b"")
        if _depth(message) > MAX_DEPTH:
            raise PyriteError(f"A schema is nested over {MAX_DEPTH} levels deep. Flatten it.")
        if isinstance(message, Generate):
            unable = is_constrained(message) and not self._has_grammars
            return NeedsGrammars() if unable else self._prepare(message)
        tokens = self._text.tokenize(message.prompt, self._context)
        return Counted(wire.encode(events.Tokens(tokens)))

    def _prepare(self, request: Generate) -> Prepared:
        encoded = self._text.encode(request.prompt, self._context)
        constrained = is_constrained(request)
        outline = msgspec.structs.replace(request, prompt=_outline(request))
        grammar = wire.encode(Options(outline, encoded.shape)) if constrained else b""
        options = wire.encode(
            Options(msgspec.structs.replace(outline, json_schema=None), encoded.shape)
        )
        self._text.reply(request, encoded, 1)  # raises for a wrong option or schema
        tracemalloc.start()
        _decode(options, self._text)
        _, nbytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        if nbytes > MAX_OPTIONS_BYTES:
            raise PyriteError(
                f"The tools and options take over {MAX_OPTIONS_BYTES >> 20} MiB of memory. "
                "Send fewer or simpler ones."
            )
        tokens = np.array(encoded.tokens, np.uint32).tobytes()
        return Prepared(tokens, encoded.marks, options, nbytes + len(grammar), grammar)


def _decode(frame: bytes, text: Text) -> tuple[Generate, Shape]:
    options = wire.decode(frame, Options)
    shape = options.shape
    # Call formats are told apart by their identity, which encoding loses.
    return options.request, replace(shape, form=text.form) if shape.form == text.form else shape


def _outline(request: Generate) -> Chat | Raw | Infill:
    """The prompt, less the text that only its tokens were needed for."""
    match request.prompt:
        case Infill(indent=indent):
            return Infill("", "", indent=indent)
        case Raw(str(text)) if request.echo:
            return Raw(text)
    return Raw("")


def _depth(request: Generate | Tokenize) -> int:
    level: list[Any] = [tool.parameters for tool in getattr(request.prompt, "tools", ())]
    level += [getattr(request, "json_schema", None), getattr(request.prompt, "variables", None)]
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
