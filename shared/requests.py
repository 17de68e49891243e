"""What a client sends to the service.

A client opens one DEALER socket to `Home.address("clients")` for each request and sends one
frame, after asking for room if it is large (`upload.py`). Closing the socket cancels the request.
The answers are in `events.py` and `status.py`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from pyrite.shared.protocol.wire import Message


class ToolCall(Struct):
    id: str
    name: str
    arguments: str  # a JSON object, as text


class Turn(Struct, omit_defaults=True):
    """One message of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""  # the call that a "tool" turn answers


class Tool(Struct):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # a JSON schema


class Chat(Message):
    """A conversation, to be put through the model's chat template."""

    turns: list[Turn]
    tools: list[Tool] = []
    # To force one tool, set "required" and name it in `tool_name`.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str = ""
    parallel_tool_calls: bool = True
    reasoning: Literal["none", "low", "medium", "high"] | None = None  # None: the model's default
    continue_last: bool = False  # go on with the last, assistant turn instead of opening a new one
    variables: dict[str, Any] = {}  # for the template; they cannot replace what Pyrite supplies


class Raw(Message):
    """Text or token ids to continue as they are."""

    prompt: str | list[int]


class Infill(Message):
    """Fill in the middle, with the model's own tokens for it."""

    prefix: str
    suffix: str
    files: list[tuple[str, str]] = []  # the name and text of other files, as context
    indent: Annotated[int, Meta(ge=0)] = 0  # the answer ends at a later line with less than this


Prompt = Chat | Raw | Infill
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(Struct, omit_defaults=True):
    """How to choose each token. None stands for the model's own default."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None  # 0: no limit
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    logit_bias: list[tuple[int, float]] = []


class Generate(Message):
    """Answered by `Accepted`, any number of `Progress` and `Delta`, and `Done` or `Failure`."""

    prompt: Prompt
    max_tokens: Annotated[int, Meta(ge=0)] | None = None  # 0 only warms the prefix cache
    max_seconds: Annotated[float, Meta(gt=0)] | None = None  # of decoding; then stop at a line end
    sampling: Sampling = field(default_factory=Sampling)
    stop: Annotated[list[str], Meta(max_length=64)] = []
    json_schema: dict[str, Any] | None = None  # the answer must match it
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # the alternatives for each token
    echo: bool = False  # send the prompt first, with its logprobs if those are asked for
    feed: list[int] = []  # for benchmarks: take these tokens in place of sampled ones
    overlap: bool = True  # for benchmarks: False reads a layer, then computes it, with no prefetch
    reuse: bool = True  # start from a cached prefix, and cache this one
    save: bool = True  # False keeps this request's KV cache off the disk
    chat: str = ""  # the saved chat that this belongs to, so that deleting it deletes its KV cache


class Tokenize(Message):
    """Answered by `Tokens`."""

    prompt: Prompt


class GetStatus(Message):
    """Answered by `Status`."""

    heat: bool = False


class Forget(Message):
    """Drop KV caches from every worker's memory, unsaved. Answered by `Forgotten`."""

    chat: str = ""  # those of this chat, or else all


Request = Generate | Tokenize | GetStatus | Forget
