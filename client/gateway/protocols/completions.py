"""OpenAI's /v1/completions."""

import codecs
from collections.abc import Callable, Iterable
from typing import Any

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import Lazy, lazy_list
from pyrite.client.gateway.protocols.body import Alternatives, Limit, unsupported
from pyrite.client.gateway.protocols.choices import ChoiceBody, ChoiceReply, token_text
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, TokenLogprobs
from pyrite.shared.requests import Generate, Infill, Raw, ToolCall


class CompletionBody(ChoiceBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str | None = None
    max_tokens: Limit | None = 16
    echo: bool = False
    logprobs: Alternatives | bool = False

    def request(self) -> Generate:
        text = self._only_prompt()
        prompt: Raw | Infill = Raw(text)
        # An empty suffix is what OpenAI's own examples send for none.
        if self.suffix:
            if self.echo or not isinstance(text, str):
                raise PyriteError(
                    "`suffix` needs a prompt that is text, and no `echo`. Leave one out."
                )
            prompt = Infill(text, self.suffix)
        return self.generate(
            prompt,
            echo=self.echo,
            logprobs=None if self.logprobs is False else int(self.logprobs),
            json_schema=self.schema(),
        )

    def _only_prompt(self) -> str | list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
            return prompt
        if len(prompt) > 1:
            raise unsupported("a list of prompts", "Send them at once as separate requests.")
        return prompt[0]


class CompletionReply(ChoiceReply[CompletionBody]):
    id_prefix = "cmpl-"

    def __init__(self, body: CompletionBody, model: str) -> None:
        super().__init__(body, model)
        self._logprobs = body.logprobs is not False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def content(self, delta: Delta) -> Json:
        return self._content(delta.text, lambda: delta.logprobs, list)

    def whole_content(self, text: str | Lazy, reasoning: str | Lazy, calls: list[ToolCall]) -> Json:
        return self._content(text, self.scores, lazy_list)

    def _content(
        self,
        text: str | Lazy,
        scores: Callable[[], Iterable[TokenLogprobs]],
        array: Callable[[Iterable[Any]], Any],
    ) -> Json:
        if not self._logprobs:
            return {"text": text}
        logprobs = {
            "tokens": array(token_text(entry.chosen) for entry in scores()),
            "token_logprobs": array(entry.chosen.logprob for entry in scores()),
            "top_logprobs": array(map(_alternatives, scores())),
            "text_offset": array(map(self._offset, scores())),
        }
        return {"text": text, "logprobs": logprobs}

    def _offset(self, entry: TokenLogprobs) -> int:
        """Where the next token starts in the text, in characters."""
        start = self._length
        self._length += len(self._decoder.decode(entry.chosen.piece))
        return start


def _alternatives(entry: TokenLogprobs) -> Json | None:
    if entry.chosen.logprob is None:
        return None
    return {token_text(token): token.logprob for token in (*entry.top, entry.chosen)}
