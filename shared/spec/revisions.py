"""Which models' saved KV caches mean something else than they did in an earlier release."""

from typing import Any

from pyrite.shared.spec.families import rope_scaling, text_config

_ROPE = ("rope_scaling",)
_ALWAYS = ("model_type",)

# By model type, the config keys of which any, if set, makes release 0.2.0's caches unusable.
_SINCE_0_2_0 = {
    # These cache their layers in another form now.
    **dict.fromkeys(("bailing_hybrid", "bailing_moe_v3", "deepseek_v32", "glm_moe_dsa"), _ALWAYS),
    **dict.fromkeys(("kimi_linear", "llama4", "longcat_flash", "mistral3", "mistral4"), _ALWAYS),
    # These computed wrong values (see `worker/model/layers/corrections.py`).
    **dict.fromkeys(("granitemoehybrid", "jamba", "phimoe"), _ALWAYS),
    **dict.fromkeys(("Klear", "glm4_moe", "lfm2_moe", "mimo_v2_flash", "minimax"), _ROPE),
    **dict.fromkeys(("minimax_m2", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "solar_open"), _ROPE),
    **dict.fromkeys(("kimi_k25", "kimi_vl"), ("rope_parameters",)),
    "mixtral": (*_ROPE, "sliding_window"),
}


def cache_revision(config: dict[str, Any]) -> str:
    """To end the identity of a model's saved caches with. Empty where the first ones still hold."""
    text = text_config(config)
    text["rope_scaling"] = scaling = rope_scaling(text)
    changed = any(text.get(key) for key in _SINCE_0_2_0.get(text["model_type"], ()))
    if changed or scaling.get("type") == "longrope" or scaling.get("attention_factor"):
        return " revision 2"
    return ""
