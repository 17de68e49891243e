"""`ModelSpec`: what a model is. Every process asks it, and the worker checks it at load."""

from collections.abc import Iterable
from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.shared.spec import names
from pyrite.shared.spec.families import FAMILIES, REFUSED

_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_QUANT_METHODS = (None, "fp8", "mxfp4", "mxfp8")


class ModelSpec:
    """Made from config.json alone, so it can refuse a model before the weights are fetched.

    What the model's layers cost is measured from its tensors, in `costs.py`.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        _check_sections(config)
        self.kind, self.config = config.get("model_type"), text_config(config)
        self._check_kind()
        self.family = family = FAMILIES[str(self.kind)]
        self.module = family.module or f"mlx_lm.models.{self.kind}"
        for key in filter(self.config.get, family.unread):
            raise PyriteError(
                f"Pyrite cannot run {self.kind} models whose config.json sets {key}. "
                "Choose another model."
            )
        _check_quantization(config)
        # Some configs list each layer's kind, or each layer's top k, in place of one number.
        lists = [each for each in map(self.config.get, family.depth) if type(each) is list]
        self.layers = self.count(*family.depth, or_=max(map(len, lists), default=0) or None)
        listed = self.config.get(family.top_k)
        counts = [each for each in listed if type(each) is int] if type(listed) is list else []
        self.top_k = self.count(family.top_k, or_=max(counts, default=None))

    @property
    def streams(self) -> int:
        """The residuals that a token has side by side, which is one without hyper-connections."""
        return self.count("hc_mult", or_=1)

    @property
    def cache_revision(self) -> str:
        """To end the identity of saved caches with. Empty where those of 0.2.0 still hold."""
        scaling = rope_scaling(self.config)
        changed = any(map((self.config | {"rope_scaling": scaling}).get, self.family.revised))
        if changed or scaling.get("type") == "longrope" or scaling.get("attention_factor"):
            return " revision 2"
        return ""

    def count(self, *keys: str, or_: int | None = None) -> int:
        """The first of the config's `keys` that holds a count."""
        for key in keys:
            if isinstance(value := self.config.get(key), int) and value > 0:
                return value
        if or_ is None:
            raise PyriteError(f"config.json lacks {keys[0]}. Download the model again.")
        return or_

    def expert_name(self, path: str) -> names.ExpertName | None:
        return names.expert_name(path, self.family.layouts)

    def check_experts(self, tensor_names: Iterable[str]) -> None:
        paths = {names.split_name(name)[0] for name in tensor_names}
        found = {name.projection for path in paths if (name := self.expert_name(path))}
        if found not in names.EXPERT_SHAPES:
            raise PyriteError(
                f"Pyrite does not know how this {self.kind} checkpoint lays out its experts. "
                "Use an MLX conversion of it (from mlx-community, or made with mlx_lm.convert)."
            )

    def _check_kind(self) -> None:
        kind = self.kind
        if not isinstance(kind, str) or not kind.isidentifier():
            raise PyriteError("config.json names no model_type. Use a Hugging Face checkpoint.")
        if reason := REFUSED.get(kind):
            raise PyriteError(f"Pyrite cannot run {kind} models: {reason}. Choose another model.")
        if not any(map(self.config.get, _EXPERT_COUNTS)):
            raise PyriteError(
                f"This {kind} model is dense: it has no experts to stream. Choose a "
                "Mixture-of-Experts model, such as ibm-granite/granite-3.1-1b-a400m-instruct."
            )
        if kind not in FAMILIES:
            raise PyriteError(
                f"Neither Pyrite nor mlx-lm has the {kind} architecture. "
                "Choose a model of a family that docs/models.md lists."
            )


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
