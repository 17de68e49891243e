"""The Python API."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from pyrite.client import connection, launcher
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, Done, FinishReason, TokenLogprobs, Tokens
from pyrite.shared.protocol.status import Status
from pyrite.shared.requests import (
    Chat,
    Generate,
    Infill,
    Prompt,
    Raw,
    Sampling,
    Tokenize,
    ToolCall,
    Turn,
)
from pyrite.shared.service import control
from pyrite.shared.service.home import Home

Conversation = str | Sequence[Turn | Mapping[str, Any]] | Chat


class ServiceOptions(TypedDict, total=False):
    model: str | os.PathLike[str] | None
    memory: int | str | None
    context: int | None
    workers: int | None
    port: int | None
    backend: Literal["auto", "cpu", "mlx"] | None


class Options(TypedDict, total=False):
    """What is left out, or None, takes the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    json_schema: dict[str, Any] | None
    logprobs: int | None
    save: bool | None  # False keeps the request's KV cache, and so its words, off the disk


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason
    usage: Done

    @property
    def turn(self) -> Turn:
        """This reply as a turn, to append to the conversation."""
        return Turn("assistant", self.text, self.reasoning, self.tool_calls)

    def __str__(self) -> str:
        return self.text


class Client:
    """Talks to the service of one home. Safe to share between threads. Raises `PyriteError`."""

    def __init__(self, home: Home | str | os.PathLike[str] | None = None) -> None:
        if isinstance(home, str | os.PathLike):
            home = Home(Path(home).expanduser().resolve())
        self.home = home or Home.default()

    def start(self, **options: Unpack[ServiceOptions]) -> Status:
        """Start the service unless it is running, and wait for it. It outlives this process."""
        return launcher.start(self.home, _flags(options))

    def switch(self, **options: Unpack[ServiceOptions]) -> Status:
        """Restart the service with these changes. If that fails, the old one comes back."""
        return launcher.switch(self.home, _flags(options))

    def stop(self) -> bool:
        """Return once the service's processes are gone. False if it was not running."""
        return control.stop(self.home)

    def status(self, heat: bool = False) -> Status:
        return connection.get_status(self.home, heat)

    def chat(self, conversation: Conversation, **options: Unpack[Options]) -> Reply:
        return self._reply(conversation, options)

    def stream(
        self, conversation: Conversation, **options: Unpack[Options]
    ) -> Generator[str, None, None]:
        """The text of a chat's answer as it is written. Closing the generator stops the work."""
        with closing(self.events(conversation, **options)) as events:
            yield from (event.text for event in events if isinstance(event, Delta) and event.text)

    def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        """Continue text or token ids, without the chat template."""
        return self._reply(Raw(prompt if isinstance(prompt, str) else list(prompt)), options)

    def infill(self, prefix: str, suffix: str, **options: Unpack[Options]) -> Reply:
        """Write what belongs between `prefix` and `suffix`."""
        return self._reply(Infill(prefix, suffix), options)

    def tokenize(self, prompt: Conversation) -> list[int]:
        """The ids that `complete` feeds the model for text, or `chat` for a list of turns."""
        request = Tokenize(Raw(prompt) if isinstance(prompt, str) else _chat(prompt))
        [answer] = connection.stream(request, self.home)
        assert isinstance(answer, Tokens)
        return answer.tokens

    def events(
        self, prompt: Conversation | Prompt, chat_id: str = "", **options: Unpack[Options]
    ) -> Generator[connection.Answer, None, None]:
        """Everything that the service sends: `Accepted`, `Progress`, `Delta` and `Done`.

        Deleting the saved chat `chat_id` will delete this request's KV cache too.
        """
        prompt = prompt if isinstance(prompt, Raw | Infill) else _chat(prompt)
        given = _given(options, Options)
        sampling = Sampling(**{k: given.pop(k) for k in Sampling.__struct_fields__ if k in given})
        stop = given.pop("stop", [])
        stop = [stop] if isinstance(stop, str) else list(stop)
        request = Generate(prompt, sampling=sampling, stop=stop, chat=chat_id, **given)
        return connection.stream(request, self.home)

    def _reply(self, prompt: Conversation | Prompt, options: Options) -> Reply:
        *events, done = self.events(prompt, **options)
        assert isinstance(done, Done)
        deltas = [event for event in events if isinstance(event, Delta)]
        return Reply(
            text="".join(delta.text for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            logprobs=[token for delta in deltas for token in delta.logprobs],
            finish_reason=done.finish_reason,
            usage=done,
        )


def _given(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    """None counts as absent, and 40.0 as 40, as they do over HTTP."""
    for key in options.keys() - known.__annotations__.keys():
        raise TypeError(f"{key!r} is not an option. Use {', '.join(known.__annotations__)}.")
    given = {key: value for key, value in options.items() if value is not None}
    return given | {k: int(v) for k, v in given.items() if isinstance(v, float) and v.is_integer()}


def _flags(options: ServiceOptions) -> dict[str, Any]:
    flags = _given(options, ServiceOptions)
    return flags | {"model": os.fspath(flags["model"])} if "model" in flags else flags


def _chat(conversation: Conversation) -> Chat:
    if isinstance(conversation, Chat):
        return conversation
    if isinstance(conversation, str):
        return Chat([Turn("user", conversation)])
    try:
        return Chat([turn if isinstance(turn, Turn) else _turn(turn) for turn in conversation])
    except (TypeError, msgspec.ValidationError) as error:
        raise PyriteError(
            f'{error}. Write each turn as {{"role": "user", "content": "..."}}.'
        ) from error


def _turn(fields: Mapping[str, Any]) -> Turn:
    Turn(**fields)  # refuses an unknown key, which `convert` would drop
    return msgspec.convert(fields, Turn)
