"""Each family of models that Pyrite runs, as data. `ModelSpec` joins an entry to a config."""

import re
from typing import NamedTuple

from pyrite.shared.spec.names import FUSED, GRANITE


class Router(NamedTuple):
    """How to ask a layer's router ahead of its turn, for prefetch. All names are mlx-lm's."""

    name: str = "gate"  # in the MoE block
    chooses: bool = False  # it returns experts and their weights, and not a score for each expert
    bias: str = ""  # in the block: added to the sigmoid of the scores, if the config asks for one
    norm: str = "post_attention_layernorm"  # in the layer: it turns the residual into the input
    paired: bool = False  # the norm returns a pair, of which the input is the first
    table: str = ""  # in the block: each token's experts, in layers where the token decides them


SCORES, CHOICE = Router(), Router(chooses=True)
_CORRECTED = Router(bias="e_score_correction_bias")
_GRANITE = Router("router", chooses=True)
_ROPE, _ALWAYS = ("rope_scaling",), ("model_type",)


class Family(NamedTuple):
    router: Router | None  # None where it cannot be asked ahead
    module: str = ""  # where the model's classes are, if not in mlx_lm.models under its type
    top_k: str = "num_experts_per_tok"  # the config's key for the experts that a token uses
    depth: tuple[str, ...] = ("num_hidden_layers",)  # its keys for the layers, or a list of them
    layouts: tuple[re.Pattern[str], ...] = ()  # of experts' names, beside the two in `names.py`
    interleaved: bool = False  # gate and up alternate by row, instead of being two halves
    latent: bool = False  # it runs with `LatentAttention` in place of its own
    gained: bool = False  # its layers pass that attention a gain for each position
    compressed: bool = False  # it attends to a window, and to entries that pool `compress_ratios`
    windowed: bool = False  # every layer keeps to `sliding_window`, which mlx-lm does not read
    unread: tuple[str, ...] = ()  # keys that would change answers, and that mlx-lm does not read
    revised: tuple[str, ...] = ()  # if any of these keys is set, 0.2.0's saved caches do not fit


_DEEPSEEK_V3 = Family(CHOICE, "mlx_lm.models.deepseek_v3", latent=True)
_MINIMAX = Family(_CORRECTED, "mlx_lm.models.minimax", revised=_ROPE)
_NEWLY_LATENT = Family(CHOICE, latent=True, revised=_ALWAYS)
_MISTRAL_4 = Family(SCORES, latent=True, gained=True, revised=_ALWAYS)

# By the config's `model_type`.
FAMILIES = {
    "afmoe": Family(Router("router", bias="expert_bias")),
    "bailing_hybrid": _NEWLY_LATENT,
    "bailing_moe": Family(CHOICE),
    "bailing_moe_linear": Family(CHOICE),
    "bailing_moe_v3": _NEWLY_LATENT,
    "deepseek": Family(CHOICE, unread=("norm_topk_prob",)),
    "deepseek_v2": Family(CHOICE, latent=True, unread=("norm_topk_prob",)),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _NEWLY_LATENT,
    "deepseek_v4": Family(
        Router(chooses=True, norm="ffn_mixer", paired=True, table="experts_by_token"),
        "pyrite.worker.model.layers.deepseek_v4",
        compressed=True,
    ),
    "dots1": Family(CHOICE),
    "exaone_moe": Family(CHOICE),
    "gemma4": Family(None, top_k="top_k_experts"),
    "gemma4_text": Family(None, top_k="top_k_experts"),
    "glm4_moe": Family(CHOICE, revised=_ROPE),
    "glm4_moe_lite": Family(CHOICE, latent=True),
    "glm_moe_dsa": _NEWLY_LATENT,
    "gpt_oss": Family(Router("router"), layouts=(FUSED,), interleaved=True),
    "granitemoe": Family(_GRANITE, layouts=(GRANITE,)),
    "granitemoehybrid": Family(_GRANITE, revised=_ALWAYS),
    "hunyuan": Family(SCORES, top_k="moe_topk"),
    "jamba": Family(Router("router", norm="pre_ff_layernorm"), revised=_ALWAYS),
    "joyai_llm_flash": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_k25": Family(CHOICE, latent=True, revised=("rope_parameters",)),
    "kimi_linear": _NEWLY_LATENT._replace(router=_CORRECTED, top_k="num_experts_per_token"),
    "kimi_vl": Family(CHOICE, latent=True, revised=("rope_parameters",)),
    "Klear": Family(Router(bias="expert_bias"), revised=_ROPE),
    "laguna": Family(CHOICE),
    "lfm2_moe": Family(Router(bias="expert_bias", norm="ffn_norm"), revised=_ROPE),
    "llama4": Family(Router("router"), revised=_ALWAYS),
    "longcat_flash": _NEWLY_LATENT._replace(router=None, top_k="moe_topk", depth=("num_layers",)),
    "mellum": Family(SCORES),
    "mimo_v2_flash": Family(CHOICE, revised=_ROPE),
    "minimax": _MINIMAX,
    "minimax_m2": _MINIMAX,
    "mistral3": _MISTRAL_4,  # whose only MoE models wrap Mistral 4
    "mistral4": _MISTRAL_4,
    "mixtral": Family(SCORES, windowed=True, revised=(*_ROPE, "sliding_window")),
    "nemotron_h": Family(
        Router(chooses=True, norm="norm"), depth=("num_hidden_layers", "layers_block_type")
    ),
    "olmoe": Family(SCORES, unread=("clip_qkv",)),
    "phimoe": Family(SCORES, windowed=True, revised=_ALWAYS),
    "phixtral": Family(None, depth=("num_layers", "n_layer")),
    "qwen2_moe": Family(SCORES, unread=("norm_topk_prob", "use_sliding_window"), revised=_ROPE),
    "qwen3_5": Family(SCORES),
    "qwen3_5_moe": Family(SCORES, layouts=(FUSED,)),
    "qwen3_moe": Family(SCORES, unread=("use_sliding_window",), revised=_ROPE),
    "qwen3_next": Family(SCORES),
    "qwen3_vl_moe": Family(SCORES, revised=_ROPE),
    "solar_open": Family(CHOICE, revised=_ROPE),
    "step3p5": Family(CHOICE, top_k="moe_top_k"),
}

# The other MoE families of mlx-lm, and why Pyrite cannot run each.
REFUSED = {
    "dbrx": "mlx-lm does not build them on its common block of experts",
    "deepseek_v41": "it cannot work out the memory that their caches take",
    "ernie4_5_moe": "mlx-lm drops the bias by which their routers choose experts",
    "kimi_k3": "mlx-lm computes them with Metal kernels of their own",
    "longcat_flash_ngram": "it cannot hold their n-gram tables within a memory budget",
    "minimax_m3_vl": "it cannot hold their sparse attention within a memory budget",
    "muse_spark": "mlx-lm computes them with Metal kernels of their own",
}
