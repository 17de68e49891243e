"""DeepSeek-V4's settings, named as in its published config.json."""

from dataclasses import dataclass
from typing import Any

from mlx_lm.models.base import BaseModelArgs

INDEXED_RATIO = 4  # layers that compress this little have overlapping groups and an indexer
RATIOS = {0, INDEXED_RATIO, 128}


@dataclass
class ModelArgs(BaseModelArgs):
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    rms_norm_eps: float

    hc_mult: int
    hc_eps: float
    hc_sinkhorn_iters: int

    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    compress_ratios: list[int]
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    rope_theta: float
    compress_rope_theta: float

    n_routed_experts: int
    num_experts_per_tok: int
    num_hash_layers: int
    moe_intermediate_size: int
    routed_scaling_factor: float
    swiglu_limit: float

    scoring_func: str = "sqrtsoftplus"
    rope_scaling: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        scaling = self.rope_scaling or {"type": "yarn"}
        if scaling.get("rope_type", scaling.get("type")) != "yarn":
            raise ValueError("rope_scaling is not yarn")
        if self.scoring_func != "sqrtsoftplus":
            raise ValueError("scoring_func is not sqrtsoftplus")
        if len(self.compress_ratios) < self.num_hidden_layers or set(self.compress_ratios) - RATIOS:
            raise ValueError(f"compress_ratios needs one of {sorted(RATIOS)} for each layer")
        if not 1 < self.sliding_window <= INDEXED_RATIO * self.index_topk:
            raise ValueError(f"sliding_window is not from 2 to {INDEXED_RATIO} times index_topk")
