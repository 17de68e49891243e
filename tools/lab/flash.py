"""DeepSeek-V4-Flash's tensors in their published names, shapes and formats, filled with noise."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4",
    "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43, "rms_norm_eps": 1e-6,
    "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "hidden_act": "silu",
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6,
    "num_hash_layers": 3, "moe_intermediate_size": 2048, "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "routed_scaling_factor": 1.5,
    "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64,
    "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "num_nextn_predict_layers": 1,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "max_position_embeddings": 1048576, "rope_theta": 10000, "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "quantization_config": {
        "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    },
    "expert_dtype": "fp4", "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    "bos_token_id": 0, "eos_token_id": 0,  # the tokenizer is Granite's
}  # fmt: skip
_FP8_RMS, _FP4_RMS = 64, 2.93
# What a block adds is small beside the embedding. Otherwise attention's average takes over the
# streams, every token picks the same experts, and any cache looks perfect.
_OUTPUT_GAIN = 0.25


class Spec(NamedTuple):
    dtype: str  # as in a safetensors header
    shape: tuple[int, ...]
    std: float = 0.0
    mean: float = 0.0


Specs = dict[str, Spec]


class Inventory:
    def __init__(self, config: dict[str, Any]) -> None:
        self._c = SimpleNamespace(**config)
        self._hidden = config["hidden_size"]

    def shards(self) -> Iterator[Specs]:
        c, hidden = self._c, self._hidden
        yield {"embed.weight": Spec("BF16", (c.vocab_size, hidden), 1)}
        for number in range(c.num_hidden_layers):
            yield _under(f"layers.{number}", self._layer(number))
        yield self._end() | _dense("head", c.vocab_size, hidden)
        if c.num_nextn_predict_layers:
            specs = self._layer(c.num_hidden_layers) | self._end()
            for part in "eh":
                specs |= _fp8(f"{part}_proj", hidden, hidden) | _norm(f"{part}norm", hidden)
            yield _under("mtp.0", specs)

    def _end(self) -> Specs:
        return _norm("norm", self._hidden) | self._mixer("head", self._c.hc_mult, 1)

    def _layer(self, number: int) -> Specs:
        c = self._c
        specs = _under("attn", self._attention(c.compress_ratios[number]))
        specs |= _under("ffn", self._moe(number < c.num_hash_layers))
        for block in ("attn", "ffn"):
            specs |= _norm(f"{block}_norm", self._hidden)
            specs |= self._mixer(block, c.hc_mult * (2 + c.hc_mult), 3)
        return specs

    def _mixer(self, name: str, rows: int, scales: int) -> Specs:
        cols = self._c.hc_mult * self._hidden
        return {
            f"hc_{name}_fn": Spec("F32", (rows, cols), cols**-0.5),
            f"hc_{name}_base": Spec("F32", (rows,), 0.5),
            f"hc_{name}_scale": Spec("F32", (scales,), mean=0.5),
        }

    def _attention(self, ratio: int) -> Specs:
        c, hidden = self._c, self._hidden
        heads, grouped = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
        specs = {"attn_sink": Spec("F32", (c.num_attention_heads,), 1)}
        specs |= _fp8("wq_a", c.q_lora_rank, hidden) | _norm("q_norm", c.q_lora_rank)
        specs |= _fp8("wq_b", heads, c.q_lora_rank)
        specs |= _fp8("wkv", c.head_dim, hidden) | _norm("kv_norm", c.head_dim)
        specs |= _fp8("wo_a", grouped, heads // c.o_groups)
        specs |= _fp8("wo_b", hidden, grouped, _OUTPUT_GAIN)
        if ratio:
            specs |= self._compressor(ratio, c.head_dim)
        if ratio == 4:
            indexer = _fp8("wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
            indexer |= _dense("weights_proj", c.index_n_heads, hidden)
            specs |= _under("indexer", indexer | self._compressor(ratio, c.index_head_dim))
        return specs

    def _compressor(self, ratio: int, width: int) -> Specs:
        rows = 2 * width if ratio == 4 else width
        specs = {"ape": Spec("F32", (ratio, rows), 1)} | _norm("norm", width)
        specs |= _dense("wkv", rows, self._hidden) | _dense("wgate", rows, self._hidden)
        return _under("compressor", specs)

    def _moe(self, hashed: bool) -> Specs:
        c, hidden, width = self._c, self._hidden, self._c.moe_intermediate_size
        specs = _dense("gate", c.n_routed_experts, hidden)
        if hashed:
            specs["gate.tid2eid"] = Spec("I64", (c.vocab_size, c.num_experts_per_tok))
        else:
            specs["gate.bias"] = Spec("F32", (c.n_routed_experts,))
        sizes = {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}
        for name, (rows, cols) in sizes.items():
            gain = _OUTPUT_GAIN if name == "w2" else 1
            specs |= _fp8(f"shared_experts.{name}", rows, cols, gain)
            scale = Spec("F8_E8M0", (rows, cols // 32), mean=gain / math.sqrt(cols) / _FP4_RMS)
            for expert in range(c.n_routed_experts):
                specs[f"experts.{expert}.{name}.weight"] = Spec("I8", (rows, cols // 2))
                specs[f"experts.{expert}.{name}.scale"] = scale
        return specs


def _under(prefix: str, specs: Specs) -> Specs:
    return {f"{prefix}.{name}": spec for name, spec in specs.items()}


def _norm(name: str, width: int) -> Specs:
    return {f"{name}.weight": Spec("BF16", (width,), mean=1)}


def _dense(name: str, rows: int, cols: int) -> Specs:
    return {f"{name}.weight": Spec("BF16", (rows, cols), cols**-0.5)}


def _fp8(name: str, rows: int, cols: int, gain: float = 1) -> Specs:
    scale = Spec("F8_E8M0", (rows // 128, cols // 128), mean=gain / math.sqrt(cols) / _FP8_RMS)
    return {f"{name}.weight": Spec("F8_E4M3", (rows, cols)), f"{name}.scale": scale}


class Noise:
    """Makes each tensor from a window on one stretch of noise: drawing all would take minutes."""

    def __init__(self, experts: int, length: int = 50_000_017) -> None:
        self._experts, self._rng = experts, np.random.default_rng(0)
        self._normal = self._rng.standard_normal(length, np.float32)
        self._codes = {
            "F8_E4M3": (self._normal * _FP8_RMS).clip(-448, 448).astype(float8_e4m3fn),
            "I8": self._rng.integers(-128, 128, length, np.int8),
        }

    def tensor(self, spec: Spec) -> np.ndarray:
        if spec.dtype == "F8_E8M0":
            return np.full(spec.shape, np.float32(spec.mean).astype(float8_e8m0fnu))
        if spec.dtype == "I64":
            order = self._rng.random((spec.shape[0], self._experts)).argsort()
            return order[:, : spec.shape[1]].copy()
        source, size = self._codes.get(spec.dtype, self._normal), math.prod(spec.shape)
        # Even a tensor that wraps round starts at random: a head that equals the embedding would
        # repeat one token for ever.
        start = self._rng.integers(len(source) - size if size < len(source) else len(source) // 2)
        values = source[start : start + size]
        if spec.dtype not in self._codes:
            kind = bfloat16 if spec.dtype == "BF16" else np.float32
            values = (values * spec.std + spec.mean).astype(kind)
        return values.reshape(spec.shape) if len(values) == size else np.resize(values, spec.shape)
