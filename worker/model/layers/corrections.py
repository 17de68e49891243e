"""Where mlx-lm would silently compute something other than what a config describes."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import RotatingKVCache
from mlx_lm.models.rope_utils import initialize_rope

from pyrite.shared.spec.model import ModelSpec, rope_scaling, text_config


def corrected_config(config: dict[str, Any]) -> dict[str, Any]:
    """With what mlx-lm's models would miss spelled out. They use defaults without a word."""
    if isinstance(text := config.get("text_config"), dict):
        config = config | {"text_config": corrected_config(text)}
    missed: dict[str, Any] = {}
    # transformers 5 saves `rope_parameters`, and most of mlx-lm's models read only the older keys.
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        missed = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        missed["rope_scaling"] = rope_scaling(config) or None
    if config.get("model_type") == "granitemoehybrid":
        missed["time_step_limit"] = (0.0, math.inf)  # mlx-lm's default would clip Mamba's steps
    return config | {key: value for key, value in missed.items() if config.get(key) is None}


def correct_model(model: Any, config: dict[str, Any]) -> None:
    text = text_config(config)
    scaling = rope_scaling(text)
    if scaling.get("type") in ("linear", "llama3", "yarn"):
        _add_scaling(model, text, scaling)
    for rope in model.modules():
        if type(rope).__name__ == "YarnRoPE":
            _correct_yarn(rope, text, scaling)
        elif type(rope).__name__ == "SuScaledRoPE":
            _correct_longrope(rope, text, scaling)
    if ModelSpec(config).family.windowed and (window := text.get("sliding_window")):
        model.make_cache = lambda: [RotatingKVCache(window) for _ in model.layers]
    if config["model_type"] == "jamba":
        from mlx_lm.models.jamba import JambaSparseMoeBlock

        JambaSparseMoeBlock.__call__ = _jamba_experts


def _jamba_experts(block: Any, x: mx.array) -> mx.array:
    """The weights are a softmax over all experts. mlx-lm takes it over the chosen ones alone."""
    scores, count = mx.softmax(block.router(x), axis=-1, precise=True), block.num_experts_per_tok
    chosen = mx.argpartition(-scores, count - 1, axis=-1)[..., :count]
    weights = mx.take_along_axis(scores, chosen, axis=-1)
    return (block.switch_mlp(x, chosen) * weights[..., None]).sum(axis=-2)


def _add_scaling(model: Any, text: dict[str, Any], scaling: dict[str, Any]) -> None:
    """Some models, such as Qwen3-MoE and GLM-4.5, build a plain RoPE whatever the config says."""
    owners = [module for module in model.modules() if "rope" in module]
    if all(type(each.rope) is nn.RoPE and each.rope.scale == 1 for each in owners):
        longest = text.get("max_position_embeddings")
        scaling = {"original_max_position_embeddings": longest} | scaling
        for each in owners:
            each.rope = initialize_rope(
                each.rope.dims, each.rope.base, each.rope.traditional, scaling, longest
            )


def _correct_yarn(rope: Any, text: dict[str, Any], scaling: dict[str, Any]) -> None:
    """mlx-lm always rounds the ends of the ramp, which gpt-oss turns off, and derives the gain."""
    if not scaling.get("truncate", True):
        rope._freqs = mx.array(_yarn_periods(rope.dims, text["rope_theta"], scaling))
    if gain := scaling.get("attention_factor"):
        rope.mscale = gain


def _correct_longrope(rope: Any, text: dict[str, Any], scaling: dict[str, Any]) -> None:
    """mlx-lm uses the factors for long sequences at every length. The context is never so long."""
    periods = text.get("rope_theta", 1e4) ** (np.arange(0, rope.dim, 2) / rope.dim)
    rope._freqs = mx.array((periods * scaling["short_factor"]).astype(np.float32))
    rope._scale = scaling.get("short_mscale") or scaling.get("attention_factor") or rope._scale


def _yarn_periods(dims: int, base: float, scaling: dict[str, Any]) -> np.ndarray:
    """For each pair of dimensions, the positions that it takes to turn by one radian."""
    periods = base ** (np.arange(0, dims, 2) / dims)
    turns = scaling["original_max_position_embeddings"] / (2 * math.pi * periods)
    fast, slow = scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)
    ramp = (np.log(fast / turns) / math.log(fast / slow)).clip(0, 1)
    return (periods / (1 - ramp + ramp / scaling["factor"])).astype(np.float32)
