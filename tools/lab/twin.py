"""DeepSeek-Coder-V2-Lite's tensor names and shapes, with random weights."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

DEEPSEEK_V2_LITE: dict[str, Any] = {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2",
    "vocab_size": 102400, "hidden_size": 2048, "intermediate_size": 10944,
    "num_hidden_layers": 27, "first_k_dense_replace": 1, "moe_layer_freq": 1,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1, "topk_method": "greedy",
    "scoring_func": "softmax", "norm_topk_prob": False, "routed_scaling_factor": 1.0,
    "num_attention_heads": 16, "num_key_value_heads": 16, "attention_bias": False,
    "kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "hidden_act": "silu", "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840, "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 0.707,
        "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096,
    },
    # The real config names code, which must be ignored.
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV2ForCausalLM"},
    "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    "bos_token_id": 0, "eos_token_id": 0,  # the tokenizer is Granite's
}  # fmt: skip

Shard = dict[str, np.ndarray]


def shards(config: dict[str, Any]) -> Iterator[Shard]:
    c, hidden, rng = SimpleNamespace(**config), config["hidden_size"], np.random.default_rng(0)
    # Each matrix is a window on one stretch of noise: drawing them all would take minutes.
    noise = (rng.standard_normal(1 << 28, np.float32) * 0.02).astype(bfloat16)

    def tensor(*shape: int) -> np.ndarray:
        if len(shape) == 1:  # a norm
            return np.ones(shape, bfloat16)
        start = rng.integers(noise.size - math.prod(shape))
        return noise[start : start + math.prod(shape)].reshape(shape)

    # Embeddings at unit scale keep tokens distinct through the layers. Otherwise every token
    # picks the same experts, and any cache looks perfect.
    yield {
        "model.embed_tokens.weight": tensor(c.vocab_size, hidden) * bfloat16(64),
        "model.norm.weight": tensor(hidden),
        "lm_head.weight": tensor(c.vocab_size, hidden),
    }
    for layer in range(c.num_hidden_layers):
        shapes = _layer_shapes(c, dense=layer < c.first_k_dense_replace)
        yield {f"model.layers.{layer}.{name}.weight": tensor(*s) for name, s in shapes.items()}


def _layer_shapes(c: SimpleNamespace, dense: bool) -> dict[str, tuple[int, ...]]:
    hidden, heads, rank = c.hidden_size, c.num_attention_heads, c.kv_lora_rank
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), hidden),
        "self_attn.kv_a_proj_with_mqa": (rank + c.qk_rope_head_dim, hidden),
        "self_attn.kv_a_layernorm": (rank,),
        "self_attn.kv_b_proj": (heads * (c.qk_nope_head_dim + c.v_head_dim), rank),
        "self_attn.o_proj": (hidden, heads * c.v_head_dim),
    }
    mlps = {"mlp": c.intermediate_size}
    if not dense:
        shapes["mlp.gate"] = c.n_routed_experts, hidden
        mlps = {"mlp.shared_experts": c.moe_intermediate_size * c.n_shared_experts}
        mlps |= {f"mlp.experts.{n}": c.moe_intermediate_size for n in range(c.n_routed_experts)}
    for path, width in mlps.items():
        shapes[f"{path}.gate_proj"] = shapes[f"{path}.up_proj"] = width, hidden
        shapes[f"{path}.down_proj"] = hidden, width
    return shapes
