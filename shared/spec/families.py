"""How each family of models names its tensors, as data."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pyrite.shared.errors import PyriteError

# A layout matches the end of an expert matrix's path. Without an `expert` group, the tensor
# stacks a layer's experts along its first axis.
PER_EXPERT = re.compile(r"\.experts\.(?P<expert>\d+)\.(?P<projection>\w+)$")
MLX_STACKED = re.compile(
    r"\.(?:switch_mlp|switch_glu|experts)\.(?P<projection>(?:gate|up|down)_proj|fc[12])$"
)
FUSED = re.compile(r"\.experts\.(?P<projection>gate_up_proj)$")
GRANITE = re.compile(r"\.block_sparse_moe\.(?P<projection>(?:input|output)_linear)$")


class Family(NamedTuple):
    layouts: tuple[re.Pattern[str], ...] = ()  # besides PER_EXPERT and MLX_STACKED
    interleaved: bool = False  # gate and up alternate by row, instead of being two halves
    latent: bool = False  # runs with `worker/model/layers/latent.py` in place of its own attention
    compressed: bool = False  # attends to a window, and to entries that pool `compress_ratios`
    windowed: bool = False  # every layer keeps to `sliding_window`, which mlx-lm does not read
    module: str = ""  # where the model's classes are, if not in mlx_lm.models under its type


# Any other model of mlx-lm gets the defaults.
FAMILIES = {
    "bailing_hybrid": Family(latent=True),
    "bailing_moe_v3": Family(latent=True),
    "deepseek_v2": Family(latent=True),
    "deepseek_v3": Family(latent=True),
    "deepseek_v32": Family(latent=True),
    "deepseek_v4": Family(compressed=True, module="pyrite.worker.model.layers.deepseek_v4"),
    "glm4_moe": Family(),
    "glm4_moe_lite": Family(latent=True),
    "glm_moe_dsa": Family(latent=True),
    "gpt_oss": Family((FUSED,), interleaved=True),
    "granitemoe": Family((GRANITE,)),
    "joyai_llm_flash": Family(latent=True, module="mlx_lm.models.deepseek_v3"),
    "kimi_k2": Family(latent=True, module="mlx_lm.models.deepseek_v3"),
    "kimi_k25": Family(latent=True),
    "kimi_linear": Family(latent=True),
    "kimi_vl": Family(latent=True),
    "longcat_flash": Family(latent=True),
    "minimax_m2": Family(module="mlx_lm.models.minimax"),
    "mistral3": Family(latent=True),  # whose only MoE models wrap mistral4
    "mistral4": Family(latent=True),
    "mixtral": Family(windowed=True),
    "olmoe": Family(),
    "phimoe": Family(windowed=True),
    "qwen3_5_moe": Family((FUSED,)),
    "qwen3_moe": Family(),
}

PROJECTIONS = {
    "gate_proj": "gate", "w1": "gate",
    "up_proj": "up", "w3": "up", "fc1": "up",
    "down_proj": "down", "w2": "down", "fc2": "down", "output_linear": "down",
    "gate_up_proj": "gate_up", "input_linear": "gate_up",
}  # fmt: skip
EXPERT_SHAPES = ({"gate", "up", "down"}, {"gate_up", "down"}, {"up", "down"})

# The endings of tensor names, and the role of each in its matrix (see `matrix.py`).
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
# The lookahead uses routers and `hc_ffn_fn` out of turn. The others are used head by head.
NEVER_STREAMED = re.compile(
    r"\.(?:gate|router|router\.\w+|hc_ffn_fn|kv_b_proj|embed_q|unembed_out)$"
)

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_UNFIT = {
    "dbrx": "mlx-lm does not build them on its common block of experts",
    "deepseek_v41": "it cannot work out the memory that their caches take",
    "ernie4_5_moe": "mlx-lm drops the bias by which their routers choose experts",
    "kimi_k3": "mlx-lm computes them with Metal kernels of their own",
    "longcat_flash_ngram": "it cannot hold their n-gram tables within a memory budget",
    "minimax_m3_vl": "it cannot hold their sparse attention within a memory budget",
    "muse_spark": "mlx-lm computes them with Metal kernels of their own",
}
# Settings that would change a model's answers, and that mlx-lm does not read.
_IGNORED = {
    "deepseek": ("norm_topk_prob",),
    "deepseek_v2": ("norm_topk_prob",),
    "olmoe": ("clip_qkv",),
    "qwen2_moe": ("norm_topk_prob", "use_sliding_window"),
    "qwen3_moe": ("use_sliding_window",),
}
_QUANT_METHODS = (None, "fp8", "mxfp4", "mxfp8")


class ExpertName(NamedTuple):
    expert: int | None  # None where the tensor stacks them
    projection: str


def family_of(config: dict[str, Any]) -> Family:
    family = FAMILIES.get(config["model_type"], Family())
    return family._replace(module=family.module or f"mlx_lm.models.{config['model_type']}")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config with a multimodal model's language settings at its top level."""
    text = config | (config.get("text_config") or {}) | {"model_type": config.get("model_type")}
    # Past its original length, LongRoPE turns every earlier position by other angles too. That
    # would void a KV cache in the middle of an answer, so the context ends there.
    if (scaling := rope_scaling(text)).get("type") == "longrope":
        key = "original_max_position_embeddings"
        text["max_position_embeddings"] = scaling.get(key) or text.get(key) or 4096
    return text


def rope_scaling(config: dict[str, Any]) -> dict[str, Any]:
    """Under its older key or its newer one, with its kind as `type`. Empty for plain RoPE."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(scaling, dict):
        return {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    return {} if kind == "default" else scaling | {"type": "longrope" if kind == "su" else kind}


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


def expert_name(path: str, family: Family) -> ExpertName | None:
    for layout in (PER_EXPERT, MLX_STACKED, *family.layouts):
        if match := layout.search(path):
            expert = match.groupdict().get("expert")
            projection = PROJECTIONS.get(match["projection"], match["projection"])
            return ExpertName(int(expert) if expert else None, projection)
    return None


def check_supported(config: dict[str, Any], tensor_names: Iterable[str] | None) -> None:
    """Refuse what Pyrite cannot run, from facts that are known before the weights are."""
    _check_sections(config)
    kind, text = config.get("model_type"), text_config(config)
    if not isinstance(kind, str) or not kind.isidentifier():
        raise PyriteError("config.json names no model_type. Use a Hugging Face checkpoint.")
    if kind in _UNFIT:
        raise PyriteError(f"Pyrite cannot run {kind} models: {_UNFIT[kind]}. Choose another model.")
    if not any(text.get(key) for key in _EXPERT_COUNTS):
        raise PyriteError(
            f"This {kind} model is dense: it has no experts to stream. Choose a "
            "Mixture-of-Experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct."
        )
    if kind not in FAMILIES and not _in_mlx_lm(kind):
        raise PyriteError(
            f"Neither Pyrite nor mlx-lm has the {kind} architecture. "
            f"Choose a model of one of these types: {', '.join(FAMILIES)}."
        )
    for key in filter(text.get, _IGNORED.get(kind, ())):
        raise PyriteError(
            f"Pyrite cannot run {kind} models whose config.json sets {key}. Choose another model."
        )
    _check_quantization(config)
    if tensor_names is not None:
        family = family_of(config)
        paths = {split_name(name)[0] for name in tensor_names}
        found = {name.projection for path in paths if (name := expert_name(path, family))}
        if found not in EXPERT_SHAPES:
            raise PyriteError(
                f"Pyrite does not know how this {kind} checkpoint lays out its experts. "
                "Use an MLX conversion of it (from mlx-community, or made with mlx_lm.convert)."
            )


def _check_sections(config: dict[str, Any]) -> None:
    for key in ("text_config", "quantization", "quantization_config"):
        if not isinstance(config.get(key) or {}, dict):
            raise PyriteError(
                f"{key} in config.json is not an object. Use the file that the publisher ships."
            )


def _check_quantization(config: dict[str, Any]) -> None:
    method = (text_config(config).get("quantization_config") or {}).get("quant_method")
    if (config.get("quantization") or {}).get("mode") == "nvfp4":
        method = "nvfp4"
    elif config.get("quantization"):
        return
    if method not in _QUANT_METHODS:
        raise PyriteError(
            f"Pyrite has no kernels for {method} weights. "
            "Use the model's BF16 release, or an affine MLX conversion."
        )


def _in_mlx_lm(kind: str) -> bool:
    # Looked up as a file, since the client and the daemon must not import MLX.
    spec = importlib.util.find_spec("mlx_lm")
    return bool(spec and spec.origin and (Path(spec.origin).parent / f"models/{kind}.py").exists())
