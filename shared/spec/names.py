"""What a tensor's name says about it."""

import re
from typing import NamedTuple

# A layout matches the end of an expert matrix's path. Without an `expert` group, the tensor
# stacks a layer's experts along its first axis.
PER_EXPERT = re.compile(r"\.experts\.(?P<expert>\d+)\.(?P<projection>\w+)$")
MLX_STACKED = re.compile(
    r"\.(?:switch_mlp|switch_glu|experts)\.(?P<projection>(?:gate|up|down)_proj|fc[12])$"
)
FUSED = re.compile(r"\.experts\.(?P<projection>gate_up_proj)$")
GRANITE = re.compile(r"\.block_sparse_moe\.(?P<projection>(?:input|output)_linear)$")

PROJECTIONS = {
    "gate_proj": "gate", "w1": "gate",
    "up_proj": "up", "w3": "up", "fc1": "up",
    "down_proj": "down", "w2": "down", "fc2": "down", "output_linear": "down",
    "gate_up_proj": "gate_up", "input_linear": "gate_up",
}  # fmt: skip
EXPERT_SHAPES = ({"gate", "up", "down"}, {"gate_up", "down"}, {"up", "down"})

# The endings of tensor names, and the role of each in its matrix (see `checkpoint/formats.py`).
_ROLES = {
    ".weight": "weight", ".scales": "scales", ".biases": "biases", ".bias": "bias",
    ".weight_scale_inv": "scales", ".scale": "scales",
    "_blocks": "weight", "_scales": "scales", "_bias": "bias",
    ".codes": "codes", ".bases": "bases", ".starts": "starts", ".escapes": "escapes",
}  # fmt: skip
_ENDING = re.compile(f"(?:{'|'.join(map(re.escape, _ROLES))})$")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_UNUSED = re.compile(r"(?:^|\.)(?:mtp|visual|vision_\w+|audio_\w+|multi_modal_\w+|rotary_emb)\.")
EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|embed|embeddings|word_embeddings|wte)$")
HEAD = re.compile(r"(?:^|\.)(?:lm_head|head|lm_head\.linear)$")
MATRIX_ENDINGS = (".weight", "_fn")  # the second is that of hyper-connections
# Prefetch uses routers and `hc_ffn_fn` out of turn. The others are used head by head.
NEVER_STREAMED = re.compile(
    r"\.(?:gate|router|router\.\w+|hc_ffn_fn|kv_b_proj|embed_q|unembed_out)$"
)


class ExpertName(NamedTuple):
    expert: int | None  # None where the tensor stacks them
    projection: str


def split_name(name: str) -> tuple[str, str]:
    """A tensor's module path, and its role there."""
    ending = _ENDING.search(name)
    return (name[: ending.start()], _ROLES[ending[0]]) if ending else (name, "weight")


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def is_used(name: str, layers: int) -> bool:
    """False for vision towers and multi-token prediction layers, which Pyrite does not run."""
    return not _UNUSED.search(name) and (layer_of(name) or 0) < layers


def expert_name(path: str, layouts: tuple[re.Pattern[str], ...]) -> ExpertName | None:
    for layout in (PER_EXPERT, MLX_STACKED, *layouts):
        if match := layout.search(path):
            expert = match.groupdict().get("expert")
            projection = PROJECTIONS.get(match["projection"], match["projection"])
            return ExpertName(int(expert) if expert else None, projection)
    return None
