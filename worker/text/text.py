"""A model's tokenizer, chat template and generation settings, read from its folder."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Encoding

from pyrite.shared.errors import PyriteError
from pyrite.shared.files import read_json
from pyrite.shared.requests import Chat, Generate, Infill, Prompt, Raw
from pyrite.worker.text.completion import Completion, Constraining
from pyrite.worker.text.parsing.parser import Shape
from pyrite.worker.text.prompt import infill
from pyrite.worker.text.prompt.chat import ChatTemplate
from pyrite.worker.text.sampler import Defaults, Sampler
from pyrite.worker.text.vocabulary import BREAK, Vocabulary, token_text

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from pyrite.worker.text.structured.constraint import Constraint

# Clients count beyond a short context in order to trim. Tokenizing takes 350 bytes a token.
COUNTED_TOKENS = 131_072


class TooLong(PyriteError):
    def __init__(self, count: str, limit: int) -> None:
        self.cause = f"The prompt is too long: {count} tokens"
        super().__init__(
            f"{self.cause}, and the context holds {limit:,} with the answer. "
            "Shorten it, or run `pyrite-client switch` with a larger --context.",
            "context_length",
        )


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    # Token counts at which a later request is likely to diverge, in rising order: after the
    # system prompt and tools, and after the last turn.
    marks: list[int] = field(default_factory=list)
    shape: Shape = field(default_factory=Shape)


class Text:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        settings = _read_settings(folder / "tokenizer_config.json")
        generation = _read_settings(folder / "generation_config.json")
        source = _template_source(folder, settings, config)
        self._vocabulary = vocabulary = Vocabulary(folder / "tokenizer.json", settings, source)
        self._model_size: int = config.get("vocab_size", vocabulary.size)
        self.size = min(vocabulary.size, self._model_size)
        self._defaults = Defaults.read(generation)
        self._infill = infill.find_format(vocabulary.find)
        names = {
            key: token_text(value)
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._chat = ChatTemplate(source, names, vocabulary.escape) if source else None
        self.form = self._chat.form if self._chat else Shape().form
        self._ends = self._find_ends([generation, config], names.get("eos_token", ""))

    def encode(self, prompt: Prompt, limit: int | None = None) -> Encoded:
        """The prompt's tokens, which must be fewer than `limit`."""
        if isinstance(prompt, Chat):
            encoded = self._encode_chat(prompt, limit)
        elif isinstance(prompt, Infill):
            encoded = Encoded(self._with_bos(self._encoding(self._gap(prompt), limit).ids))
        elif isinstance(prompt.prompt, str):
            text = prompt.prompt.replace(BREAK, self._vocabulary.escape(BREAK))
            encoded = Encoded(self._with_bos(self._encoding(text, limit).ids))
        else:
            encoded = Encoded(list(prompt.prompt))
        if not encoded.tokens:
            raise PyriteError("The prompt is empty. Send at least one token.")
        if limit is not None and len(encoded.tokens) >= limit:
            raise TooLong(f"{len(encoded.tokens):,}", limit)
        self._check_ids(encoded.tokens, "The prompt")
        return encoded

    def tokenize(self, prompt: Prompt, context: int) -> list[int]:
        """The tokens of a prompt that is not going to be run, and so need not fit the context."""
        most = max(context, COUNTED_TOKENS)
        try:
            return self.encode(prompt, most + 1).tokens
        except TooLong as error:
            advice = f"Pyrite counts up to {most:,}. Count it in parts."
            raise PyriteError(f"{error.cause}, and {advice}", error.code) from None

    def reply(
        self,
        request: Generate,
        encoded: Encoded,
        max_tokens: int,
        constraint: Constraining | None = None,
    ) -> Completion:
        """Without a `constraint` from elsewhere, one is made here if the request needs it."""
        self._check_ids(request.feed, "The feed")
        tokens, shape, ends = encoded.tokens, encoded.shape, self._ends_of(request)
        sampler = Sampler(request.sampling, self._defaults, tokens, self.size)
        forced = shape.must_call and not request.feed
        if constraint is None and (forced or is_constrained(request)):
            constraint = self.constrain(request, shape)
        return Completion(
            request, tokens, max_tokens, self._vocabulary, shape, ends, sampler, constraint
        )

    def constrain(self, request: Generate, shape: Shape) -> "Constraint":
        from pyrite.worker.text.structured.constraint import Constraint

        ends = sorted(self._ends_of(request))
        return Constraint(self._index, self._vocabulary, shape, request.json_schema, ends)

    def load_grammars(self) -> None:
        """Do now what the first constraint would, so that forked processes share it."""
        if self._ends:
            self.constrain(Generate(Raw(""), json_schema={}), Shape()).allowed()

    def _ends_of(self, request: Generate) -> set[int]:
        if isinstance(request.prompt, Infill) and self._infill:
            return self._ends | self._find_all(*self._infill.tokens, *self._infill.ends)
        return self._ends

    def _encode_chat(self, chat: Chat, limit: int | None) -> Encoded:
        if self._chat is None:
            raise PyriteError(
                "This model has no chat template. Use its instruction-tuned version, "
                "or send plain text to /v1/completions."
            )
        text = self._chat.render(chat)
        encoding = self._encoding(text, limit)
        tokens = self._with_bos(encoding.ids)
        ends = [end for _, end in encoding.offsets]
        added = len(tokens) - len(ends)
        marks = {bisect_right(ends, at) + added for at in self._chat.boundaries(chat, text)}
        inside = sorted(mark for mark in marks if 1 < mark < len(tokens))
        return Encoded(tokens, inside, self._chat.shape(chat, text))

    def _gap(self, prompt: Infill) -> str:
        if self._infill is None:
            raise PyriteError(
                "This model has no fill-in-the-middle tokens. Send the prompt without a suffix, "
                "or use a code model such as DeepSeek-Coder-V2 or Qwen3-Coder."
            )
        return self._infill.render(prompt, self._vocabulary.escape)

    def _encoding(self, text: str, limit: int | None) -> Encoding:
        if limit is not None and (estimate := self._vocabulary.estimate_overflow(text, limit)):
            raise TooLong(f"about {estimate:,}", limit)
        return self._vocabulary.tokenize(text)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def _check_ids(self, tokens: list[int], what: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._model_size:
                raise PyriteError(
                    f"{what} holds token {token}, which this model lacks. "
                    f"Use ids from 0 to {self._model_size - 1}."
                )

    def _find_ends(self, settings: list[dict[str, Any]], eos: str) -> set[int]:
        """Every token that ends an answer. Some checkpoints list only the end of a document."""
        ends = self._find_all(eos)
        for value in (each.get("eos_token_id") for each in settings):
            listed = value if isinstance(value, list) else [value]
            ends.update(id_ for id_ in listed if isinstance(id_, int) and 0 <= id_ < self.size)
        if self._chat:
            after = self._chat.after_answer.lstrip()
            closers = filter(after.startswith, self._vocabulary.controls)
            ends |= self._find_all(*closers, *self._chat.form.ends)
        return ends

    def _find_all(self, *texts: str) -> set[int]:
        found = map(self._vocabulary.find, texts)
        return {token for token in found if token is not None and token < self.size}

    @cached_property
    def _index(self) -> "LLTokenizer":
        from pyrite.worker.text.structured.constraint import index_vocabulary

        if not self._ends:
            raise PyriteError("The model names no end token. Set eos_token_id in its config.json.")
        return index_vocabulary(self._vocabulary, self.size, min(self._ends))


def is_constrained(request: Generate) -> bool:
    forced = isinstance(request.prompt, Chat) and request.prompt.tool_choice == "required"
    return (forced or request.json_schema is not None) and not request.feed


def _read_settings(file: Path) -> dict[str, Any]:
    return dict(read_json(file, dict[str, Any])) if file.exists() else {}


def _template_source(folder: Path, settings: dict[str, Any], config: dict[str, Any]) -> str:
    file = folder / "chat_template.jinja"
    if not file.exists():
        source = settings.get("chat_template")
        if isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        if source or config.get("model_type") != "deepseek_v4":
            return source or ""
        file = Path(__file__).with_name("deepseek_v4.jinja")
    try:
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise PyriteError(f"Cannot read {file}: {error}. Download the model again.") from error
