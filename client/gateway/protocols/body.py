"""The request fields that all protocols share, and those that all of them refuse."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from pyrite.client.gateway.decoding import Json, convert
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Generate, Prompt, Sampling

Limit = Annotated[int, Meta(ge=-1)]  # -1 is how llama.cpp's and vLLM's clients say "none"
Stops = Annotated[list[str], Meta(max_length=64)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
LARGEST = 2**31 - 1  # a count above this means no more than this does, and might not be sendable
Level = Literal["none", "low", "medium", "high"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]
# An effort that is not here is a level of the same name.
NEAREST_LEVEL: dict[Effort | None, Level] = {"minimal": "low", "xhigh": "high", "max": "high"}

# These fields are refused, because to ignore one would give a different answer. Each comes with the
# values that change nothing. Any other unknown field is taken to be harmless. The docs list these.
_EMPTY: tuple[Any, ...] = ("", [], {})
NEUTRAL: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "n": (1,),
    "best_of": (1,),
    "audio": (),
    "modalities": (["text"],),
    "functions": _EMPTY,
    "web_search_options": (),
    "moderation": (),
    "background": (False,),
    "conversation": _EMPTY,
    "previous_response_id": _EMPTY,
    # Anthropic
    "container": _EMPTY,
    "mcp_servers": _EMPTY,
    # llama.cpp
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": _EMPTY,
    "ignore_eos": (False,),
    "lora": _EMPTY,
    "mirostat": (0,),
    "n_probs": (0,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # vLLM
    "add_generation_prompt": (True,),
    "allowed_token_ids": _EMPTY,
    "bad_words": _EMPTY,
    "chat_template": _EMPTY,
    "guided_choice": _EMPTY,
    "guided_grammar": _EMPTY,
    "guided_json": _EMPTY,
    "guided_regex": _EMPTY,
    "include_stop_str_in_output": (False,),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "stop_token_ids": _EMPTY,
    "structured_outputs": _EMPTY,
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # mlx-lm
    "adapters": _EMPTY,
}


def unsupported(what: str, fix: str = "Leave it out.") -> PyriteError:
    return PyriteError(f"Pyrite does not support {what}. {fix}")


def refuse_unsupported(fields: Json) -> None:
    for name, neutral in NEUTRAL.items():
        if name == "add_generation_prompt" and fields.get("continue_final_message"):
            continue  # vLLM's clients send the two together
        if fields.get(name) is not None and fields[name] not in neutral:
            raise unsupported(f"`{name}`, which would change the answer")


class Format(Struct):
    type: str = "text"
    schema: Json | None = None

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return self.schema or {"type": "object"}
        if self.type != "json_schema":
            fix = "Use text, json_object or json_schema."
            raise unsupported(f"the format {self.type[:40]!r}", fix)
        if self.schema is None:
            raise PyriteError("The json_schema format needs a `schema`. Add one.")
        return self.schema


class Body(Struct, kw_only=True):
    """The base of each protocol's request. `model` is never read: the service has one model."""

    stream: bool = False
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    stop: str | Stops = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: Limit | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[int, float] | list[tuple[int, float]] = []
    json_schema: Json | None = None
    cache_prompt: bool = True
    chat_template_kwargs: Json = {}

    def request(self) -> Generate:
        raise NotImplementedError

    def generate(self, prompt: Prompt, **fields: Any) -> Generate:
        """The shared fields, under those of `fields` that are not None."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        shared = {
            "max_tokens": self.max_tokens if self.n_predict is None else self.n_predict,
            "stop": stops,
            "json_schema": self.json_schema,
        }
        fields = shared | {name: value for name, value in fields.items() if value is not None}
        fields["stop"] = [stop for stop in fields["stop"] if stop]
        limit = fields["max_tokens"]
        fields["max_tokens"] = None if limit in (None, -1) else min(limit, LARGEST)
        return Generate(prompt, sampling=self._sampling(), reuse=self.cache_prompt, **fields)

    def reasoning_level(self, effort: Effort | None) -> Level | None:
        """That of `effort`, unless the template's own variables switch reasoning on or off."""
        level: Any = NEAREST_LEVEL.get(effort, effort)
        for name, value in self.chat_template_kwargs.items():
            if name in ("enable_thinking", "thinking") and value is not None:
                level = (level or "medium") if value else "none"
        return level

    def _sampling(self) -> Sampling:
        fields: Json = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        fields |= {
            "top_k": self.top_k and min(max(self.top_k, 0), LARGEST),
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**63,
            "logit_bias": [],  # it has been checked, and may be too long to copy again
        }
        if self.repetition_penalty is None:
            fields["repetition_penalty"] = self.repeat_penalty
        sampling, bias = convert(fields, Sampling), self.logit_bias
        sampling.logit_bias = list(bias.items()) if isinstance(bias, dict) else bias
        return sampling
