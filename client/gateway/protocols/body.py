"""The request fields that all protocols share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from pyrite.client.gateway.decoding import Json, convert
from pyrite.shared.requests import Generate, Prompt, Sampling

Limit = Annotated[int, Meta(ge=-1)]  # -1 is how llama.cpp's and vLLM's clients say "none"
Stops = Annotated[list[str], Meta(max_length=64)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
LARGEST = 2**31 - 1  # a count above this means no more than this does, and might not be sendable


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
