"""DeepSeek-Coder-V2-Lite's tensor names and shapes, with random weights."""

from collections.abc import Iterator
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


class Twin:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._hidden = config, config["hidden_size"]
        self._rng = np.random.default_rng(0)
        # Each matrix is a window on one stretch of noise: drawing them all would take minutes.
        self._noise = (self._rng.standard_normal(1 << 28, np.float32) * 0.02).astype(bfloat16)

    def shards(self) -> Iterator[Shard]:
        vocabulary = self._config["vocab_size"]
        # Embeddings at unit scale keep tokens distinct through the layers. Otherwise every token
        # picks the same experts, and any cache looks perfect.
        embeddings = self._matrix(vocabulary, self._hidden) * bfloat16(64)
        yield {
            "model.embed_tokens.weight": embeddings,
            "model.norm.weight": np.ones(self._hidden, bfloat16),
            "lm_head.weight": self._matrix(vocabulary, self._hidden),
        }
        for layer in range(self._config["num_hidden_layers"]):
            dense = layer < self._config["first_k_dense_replace"]
            tensors = self._attention()
            tensors |= self._mlp("mlp", self._config["intermediate_size"]) if dense else self._moe()
            yield {f"model.layers.{layer}.{name}.weight": t for name, t in tensors.items()}

    def _attention(self) -> Shard:
        config, hidden = self._config, self._hidden
        heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
        nope, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
        return {
            "input_layernorm": np.ones(hidden, bfloat16),
            "post_attention_layernorm": np.ones(hidden, bfloat16),
            "self_attn.q_proj": self._matrix(heads * (nope + rope), hidden),
            "self_attn.kv_a_proj_with_mqa": self._matrix(rank + rope, hidden),
            "self_attn.kv_a_layernorm": np.ones(rank, bfloat16),
            "self_attn.kv_b_proj": self._matrix(heads * (nope + value), rank),
            "self_attn.o_proj": self._matrix(hidden, heads * value),
        }

    def _moe(self) -> Shard:
        experts, width = self._config["n_routed_experts"], self._config["moe_intermediate_size"]
        tensors = {"mlp.gate": self._matrix(experts, self._hidden)}
        tensors |= self._mlp("mlp.shared_experts", width * self._config["n_shared_experts"])
        for expert in range(experts):
            tensors |= self._mlp(f"mlp.experts.{expert}", width)
        return tensors

    def _mlp(self, path: str, width: int) -> Shard:
        return {
            f"{path}.gate_proj": self._matrix(width, self._hidden),
            f"{path}.up_proj": self._matrix(width, self._hidden),
            f"{path}.down_proj": self._matrix(self._hidden, width),
        }

    def _matrix(self, rows: int, cols: int) -> np.ndarray:
        start = self._rng.integers(self._noise.size - rows * cols)
        return self._noise[start : start + rows * cols].reshape(rows, cols)
