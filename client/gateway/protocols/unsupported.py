"""What Pyrite refuses, because to ignore it would give a different answer."""

from typing import Any

from pyrite.client.gateway.decoding import Json
from pyrite.shared.errors import PyriteError

# Each field with the values that change nothing. Any other unknown field is taken to be harmless.
# docs/http.md has the same list.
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
