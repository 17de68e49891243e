"""What each kind of layer that mixes tokens keeps for a sequence, and needs in prefill.

A kind is known by its tensors' names and measured by their shapes. Configs name the same facts
differently in every family, and often leave them to defaults in the model's code.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import BLOCK_QUERIES, BLOCK_SCORES
from pyrite.shared.spec import names

Shapes = dict[str, tuple[int, ...]]  # of one module's tensors, by their names within it

SCAN_STEP = 256  # the tokens that mlx-lm's Mamba-2 scan takes at once
ABSORBED_QUERIES = 128  # as in `worker/model/layers/latent.py`
_MEMBER = re.compile(r"(.*?\.\d+\.\w+(?:\.\d+)?)\.(.+?)(?:\.weight)?")


class Mixer(NamedTuple):
    """Counts of elements. All but `cached` are float32."""

    cached: float = 0  # for each token, in the KV cache's type
    state: int = 0  # whatever the length
    # Scratch in prefill, which lasts only while this layer runs:
    per_token: int = 0
    per_context: int = 0
    fixed: int = 0
    caches: int = 0  # that grow by token, where it has more than one


def _attention(shapes: Shapes, index: Index) -> Mixer:
    # Gemma 4's global layers make their values from the keys' projection, and cache both.
    return Mixer(cached=shapes["k_proj"][0] + shapes.get("v_proj", shapes["k_proj"])[0])


def _fused_attention(shapes: Shapes, index: Index) -> Mixer:
    return Mixer(cached=(shapes.get("Wqkv") or shapes["query_key_value"])[0] - _inner(shapes))


def _shared_attention(shapes: Shapes, index: Index) -> Mixer:
    """It has an earlier layer's keys and values. Hunyuan caches them again; Gemma 4 does not."""
    if not index.config.get("use_cla"):
        return Mixer()
    group = index.spec.count("num_attention_heads") // index.spec.count("num_key_value_heads")
    return Mixer(cached=2 * _inner(shapes) // group)


def _latent(shapes: Shapes, index: Index) -> Mixer:
    """For `worker/model/layers/latent.py`."""
    cached, heads = shapes["kv_a_proj_with_mqa"][0], index.spec.count("num_attention_heads")
    keys_and_values = index.spec.count("qk_nope_head_dim", "head_dim") + _inner(shapes) // heads
    # Prefill holds the latent in float32, and one head's keys and values in a few forms.
    # A short chunk instead has every head's queries and results in the latent's width.
    return Mixer(
        cached,
        per_context=2 * cached + 3 * keys_and_values,
        fixed=3 * ABSORBED_QUERIES * heads * cached,
    )


def _sparse_latent(shapes: Shapes, index: Index) -> Mixer:
    dense, width = _latent(shapes, index), shapes["indexer.wk"][0]
    chosen = index.spec.count("index_topk", or_=2048)
    return dense._replace(
        cached=dense.cached + width,
        caches=2,
        per_token=5 * shapes["q_b_proj"][0] + 4 * chosen,  # choices are 64 bits, and held twice
        per_context=dense.per_context + width,
        fixed=dense.fixed + _sparse_block(chosen, int(dense.cached)),
    )


def _compressed(shapes: Shapes, index: Index) -> Mixer:
    """For `worker/model/layers/deepseek_v4_attention.py`."""
    heads, width, window = map(
        index.spec.count, ("num_attention_heads", "head_dim", "sliding_window")
    )
    ratio, index_width = shapes.get("compressor.ape", [0])[0], index.spec.count("index_head_dim")
    # A tail has the values and gates of a group: two groups, twice as wide, where they overlap.
    entry, tail = (width + index_width, 8) if ratio == 4 else (width, 2)
    return Mixer(
        cached=entry / ratio if ratio else 0,
        caches=2 * (ratio == 4),
        state=window * width + ratio * tail * entry,
        # The queries or their results exist twice, and the allocator strands about as much again.
        per_token=3 * heads * width,
        per_context=index_width // 4 + (3 * width + 2 * BLOCK_QUERIES * heads) // 128,
        fixed=_sparse_block(window + index.spec.count("index_topk"), width),
    )


def _convolution(shapes: Shapes, index: Index) -> Mixer:
    return Mixer(state=_taps(shapes), per_token=9 * _inner(shapes))


def _mamba(shapes: Shapes, index: Index) -> Mixer:
    state = math.prod(shapes["A_log"])
    return Mixer(state=state + _taps(shapes), per_token=14 * _inner(shapes), fixed=_steps(state))


def _mamba2(shapes: Shapes, index: Index) -> Mixer:
    (heads,), size = shapes["A_log"], index.spec.count("ssm_state_size", "mamba_d_state")
    inner = _inner(shapes)
    # A step of the scan has several matrices of each token against each other, for every head.
    step = SCAN_STEP * (heads * (6 * SCAN_STEP + size) + 4 * inner)
    return Mixer(state=inner * size + _taps(shapes), per_token=6 * shapes["in_proj"][0], fixed=step)


def _gated_delta(shapes: Shapes, index: Index) -> Mixer:
    inner = _inner(shapes)
    state = inner * index.spec.count("linear_key_head_dim")
    return Mixer(state=state + _taps(shapes), per_token=6 * shapes["conv1d"][0] + 4 * inner)


def _kimi_delta(shapes: Shapes, index: Index) -> Mixer:
    inner, heads = _inner(shapes), shapes["b_proj"][0]
    state = inner**2 // heads
    return Mixer(state=state + _taps(shapes), per_token=20 * inner)


def _lightning(shapes: Shapes, index: Index) -> Mixer:
    inner, heads = _inner(shapes), index.spec.count("num_attention_heads")
    # It runs in steps of 128 tokens, each with its scores and the state that it carries on.
    state, step = inner**2 // heads, 128
    per_token = 14 * inner + 2 * heads * step + state // step
    return Mixer(state=state, per_token=per_token, fixed=step * per_token + _steps(state))


# A module is of the first kind whose tensors it has.
KINDS: list[tuple[set[str], Callable[[Shapes, Index], Mixer]]] = [
    ({"attn_sink", "wkv"}, _compressed),  # DeepSeek-V4
    ({"kv_a_proj_with_mqa", "indexer.wk"}, _sparse_latent),  # DeepSeek-V3.2, GLM-5
    ({"kv_a_proj_with_mqa"}, _latent),
    ({"A_log", "x_proj"}, _mamba),  # Jamba
    ({"A_log", "in_proj"}, _mamba2),  # Nemotron-H, Granite 4
    ({"A_log", "b_proj"}, _kimi_delta),  # Kimi-Linear, Ling 3
    ({"A_log", "conv1d"}, _gated_delta),  # Qwen3-Next, Qwen3.5
    ({"conv", "in_proj"}, _convolution),  # LFM2
    ({"query_key_value", "g_norm"}, _lightning),  # Ring-linear, Ling 2.5
    ({"query_key_value"}, _fused_attention),  # Ling
    ({"Wqkv"}, _fused_attention),  # Phixtral
    ({"k_proj"}, _attention),
    ({"q_proj"}, _shared_attention),
]


def mixers(index: Index) -> list[Mixer]:
    """One for each module that keeps something of a sequence."""
    shapes: Shapes = {name: tensor.shape for name, tensor in index.vectors.items()}
    shapes |= {path: (stored.rows, stored.cols) for path, stored in index.matrices.items()}
    modules: dict[str, Shapes] = defaultdict(dict)
    for name, shape in shapes.items():
        if names.layer_of(name) is not None and (match := _MEMBER.fullmatch(name)):
            modules[match[1]][match[2]] = shape
    found = []
    for path, members in modules.items():
        kind = next((kind for needed, kind in KINDS if needed <= members.keys()), None)
        try:
            if kind:
                found.append(kind(members, index))
            elif _inner(members):
                raise ValueError("an output projection, but no known kind")
        except (LookupError, ValueError, ArithmeticError) as error:
            raise PyriteError(
                f"Pyrite cannot work out the memory that {path} takes in this "
                f"{index.config['model_type']} model. Download it again, or choose another model."
            ) from error
    return found


def _inner(shapes: Shapes) -> int:
    """The width of all heads together, which the output projection takes."""
    return next((shapes[name][1] for name in ("o_proj", "out_proj", "dense") if name in shapes), 0)


def _taps(shapes: Shapes) -> int:
    """A short convolution keeps each channel's inputs for all its taps but the newest."""
    kernels = [shape for name, shape in shapes.items() if "conv" in name and len(shape) == 3]
    return sum(math.prod(shape) - shape[0] for shape in kernels)


def _steps(state: int) -> int:
    """The worker's `scans.py` takes 8 tokens at once, each with a few arrays like the state."""
    return 8 * 4 * state


def _sparse_block(keys: int, width: int) -> int:
    """A block of queries has its gathered keys in three forms, or its index scores in two."""
    return max(3 * BLOCK_QUERIES * keys * width, 2 * BLOCK_SCORES)
