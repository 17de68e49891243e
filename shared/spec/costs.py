"""What a sequence costs in memory, worked out from the config and the tensors' shapes."""

import math

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.plan import BackendName, Footprint
from pyrite.shared.spec import names
from pyrite.shared.spec.mixers import Mixer, mixers

FLOAT = 4  # activations are float32 on the CPU, and no wider anywhere
# A sequence holds each state as it is now, as it was before the pass, and in three snapshots.
STATE_COPIES = 5
# Updating a layer's state, or saving it, makes this many more of that one layer's for a moment.
WORKING_COPIES = 4
LONGEST_CHUNK = 4096  # tokens of prefill, for which masks are counted
# Outside its fused kernel, MLX's attention builds blocks of scores.
# Each exists in up to four forms: as it is, masked, beside the sinks, and after the softmax.
MLX_SCORES = 4 * (8 << 20)


def footprint(index: Index, backend: BackendName = "cpu") -> Footprint:
    layers = mixers(index)
    most = Mixer(*map(max, zip(Mixer(), *layers, strict=True)))  # layers run one at a time
    state = STATE_COPIES * sum(layer.state for layer in layers) + WORKING_COPIES * most.state
    if backend == "mlx":  # which allocates some results before it frees earlier ones
        most = most._replace(per_token=most.per_token * 5 // 4, fixed=most.fixed + MLX_SCORES)
    per_token = max(most.per_token, _common(index)) + _residuals(index) + _masks(index, backend)
    return Footprint(
        kv_per_token=math.ceil(sum(layer.cached for layer in layers) * index.kv_dtype.itemsize),
        kv_fixed=FLOAT * state,
        scratch_per_token=FLOAT * per_token,
        scratch_per_context=FLOAT * most.per_context,
        scratch_fixed=FLOAT * most.fixed,
    )


def _common(index: Index) -> int:
    """The floats that a token takes in a layer's experts, its dense MLP or its plain attention."""
    down = index.first_expert["down"]
    outputs = index.spec.top_k * down.rows
    if index.spec.family.compressed:  # whose own code frees each projection as soon as it can
        return 3 * outputs
    in_layers = [m for path, m in index.trunk.items() if names.layer_of(path) is not None]
    # SwiGLU is one kernel, but an ungated expert's activation takes several steps.
    inside = (7 if index.first_expert.keys() == {"up", "down"} else 4) * down.cols
    # Each chosen expert's output exists before and after it is weighted.
    in_experts = outputs + max(outputs, inside + 3 * down.rows)
    return max(in_experts, 5 * max(stored.rows for stored in in_layers))


def _residuals(index: Index) -> int:
    """The floats that a token keeps from layer to layer, with their normalised copies."""
    hidden = index.matrices[index.embedding].cols
    if (streams := index.spec.streams) > 1:
        return (2 * streams + 4) * hidden
    return 8 * hidden


def _masks(index: Index, backend: BackendName) -> int:
    """The floats' worth that a token's row of a mask takes, where the mask is really built."""
    if span := index.spec.count(
        "attention_chunk_size", or_=0
    ):  # Llama 4 builds its own of integers
        return 3 * (span + LONGEST_CHUNK)
    windowed = index.spec.family.windowed or "sliding_attention" in (
        index.config.get("layer_types") or ()
    )
    span = index.spec.count("sliding_window" if windowed else "sliding_window_size", or_=0)
    return span + LONGEST_CHUNK if span and backend == "mlx" else 0
