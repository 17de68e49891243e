"""DeepSeek-V4, which mlx-lm lacks: four residual streams, and experts chosen by score or token."""

import re
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu
from mlx_lm.models.switch_layers import SwitchGLU

from pyrite.worker.backends.base import Array
from pyrite.worker.model.layers.deepseek_v4_args import ModelArgs
from pyrite.worker.model.layers.deepseek_v4_attention import Attention

# The published tensors that belong to a `Mixer`. All others keep their names.
_RENAMES = (
    (re.compile(r"hc_(attn|ffn|head)_(fn\.weight|base|scale)$"), r"\1_mixer.\2"),
    (re.compile(r"(attn|ffn)_(norm\.weight)$"), r"\1_mixer.\2"),
    (re.compile(r"^norm\.weight$"), "head_mixer.norm.weight"),
)


@mx.compile
def _sinkhorn(matrix: Array, rounds: int, eps: float) -> Array:
    """Scale columns and rows in turn, until each sums to about one."""
    for turn in range(2 * rounds - 1):
        matrix = matrix / (matrix.sum(axis=turn % 2 - 2, keepdims=True) + eps)
    return matrix


class Mixer(nn.Module):
    """A hyper-connection: it weighs the streams into a block's input, and adds its output back.

    The streams are float32, side by side on the last axis.
    """

    def __init__(self, args: ModelArgs, adds_back: bool = True) -> None:
        super().__init__()
        self.count, self.eps, self.rounds = args.hc_mult, args.hc_eps, args.hc_sinkhorn_iters
        outputs = self.count * (2 + self.count) if adds_back else self.count
        self.fn = nn.Linear(self.count * args.hidden_size, outputs, bias=False)
        self.base = mx.zeros(outputs)
        self.scale = mx.ones(3 if adds_back else 1)
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)

    def __call__(self, streams: Array) -> tuple[Array, Array]:
        """The block's input, and the logits for `add_back`."""
        logits = self.fn(mx.fast.rms_norm(streams, None, self.norm.eps))
        weights = mx.sigmoid(self._part(logits, 0, self.count)) + self.eps
        x = (weights[..., None, :] @ self._apart(streams))[..., 0, :]
        return self.norm(x).astype(self.norm.weight.dtype), logits

    def add_back(self, y: Array, streams: Array, logits: Array) -> Array:
        gains = 2 * mx.sigmoid(self._part(logits, 1, self.count))
        mixing = mx.softmax(self._apart(self._part(logits, 2, self.count**2)), axis=-1)
        mixing = _sinkhorn(mixing + self.eps, self.rounds, self.eps)
        mixed = mixing.swapaxes(-1, -2) @ self._apart(streams) + gains[..., None] * y[..., None, :]
        return mixed.reshape(streams.shape)

    def _part(self, logits: Array, number: int, size: int) -> Array:
        part = slice(number * self.count, number * self.count + size)
        return logits[..., part] * self.scale[number] + self.base[part]

    def _apart(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.count, -1)


def _clamped_swiglu(limit: float) -> Any:
    return lambda up, gate: swiglu(mx.minimum(gate, limit), mx.clip(up, -limit, limit))


class SharedExpert(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.w1 = nn.Linear(args.hidden_size, args.moe_intermediate_size, bias=False)
        self.w2 = nn.Linear(args.moe_intermediate_size, args.hidden_size, bias=False)
        self.w3 = nn.Linear(args.hidden_size, args.moe_intermediate_size, bias=False)
        self.activation = _clamped_swiglu(args.swiglu_limit)

    def __call__(self, x: Array) -> Array:
        return self.w2(self.activation(self.w3(x), self.w1(x)))


class Gate(nn.Module):
    def __init__(self, args: ModelArgs, hashed: bool) -> None:
        super().__init__()
        self.top_k, self.factor = args.num_experts_per_tok, args.routed_scaling_factor
        self.weight = mx.zeros((args.n_routed_experts, args.hidden_size))
        if hashed:
            self.tid2eid = mx.zeros((args.vocab_size, self.top_k), mx.int32)
        else:
            self.bias = mx.zeros(args.n_routed_experts)

    def __call__(self, x: Array, tokens: Array = None) -> tuple[Array, Array]:
        scores = mx.sqrt(mx.logaddexp(x @ self.weight.T, 0))
        if "tid2eid" in self:
            chosen = self.tid2eid[tokens]
        else:
            order = mx.argpartition(-(scores + self.bias), self.top_k - 1, axis=-1)
            chosen = order[..., : self.top_k]
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        return chosen, weights * self.factor / (weights.sum(axis=-1, keepdims=True) + 1e-20)


class MoE(nn.Module):
    def __init__(self, args: ModelArgs, hashed: bool) -> None:
        super().__init__()
        self.gate = Gate(args, hashed)
        sizes = args.hidden_size, args.moe_intermediate_size, args.n_routed_experts
        self.experts = SwitchGLU(*sizes, activation=_clamped_swiglu(args.swiglu_limit))
        self.shared_experts = SharedExpert(args)

    @property
    def experts_by_token(self) -> Array:
        """For prefetching: the table of a layer that routes by token."""
        return self.gate.get("tid2eid")

    def __call__(self, x: Array, tokens: Array) -> Array:
        chosen, weights = self.gate(x, tokens)
        y = (weights[..., None, :].astype(x.dtype) @ self.experts(x, chosen))[..., 0, :]
        return y + self.shared_experts(x)


class Layer(nn.Module):
    def __init__(self, args: ModelArgs, number: int) -> None:
        super().__init__()
        self.attn = Attention(args, args.compress_ratios[number])
        self.ffn = MoE(args, hashed=number < args.num_hash_layers)
        self.attn_mixer, self.ffn_mixer = Mixer(args), Mixer(args)

    def attend(self, streams: Array, cache: Any) -> Array:
        x, logits = self.attn_mixer(streams)
        return self.attn_mixer.add_back(self.attn(x, cache), streams, logits)

    def feed_forward(self, streams: Array, tokens: Array) -> Array:
        x, logits = self.ffn_mixer(streams)
        return self.ffn_mixer.add_back(self.ffn(x, tokens), streams, logits)


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.embed = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [Layer(args, number) for number in range(args.num_hidden_layers)]
        self.head_mixer = Mixer(args, adds_back=False)
        self.head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)

    def __call__(self, tokens: Array, cache: list[Any]) -> Array:
        streams = mx.concatenate([self.embed(tokens).astype(mx.float32)] * self.args.hc_mult, -1)
        # Half a layer at a time, so that the streams from before attention are freed.
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            streams = layer.attend(streams, layer_cache)
            streams = layer.feed_forward(streams, tokens)
        return self.head(self.head_mixer(streams)[0])

    def make_cache(self) -> list[Any]:
        return [layer.attn.make_cache() for layer in self.layers]

    def sanitize(self, weights: dict[str, Array]) -> dict[str, Array]:
        renamed = {}
        for name, array in weights.items():
            for pattern, replacement in () if ".experts." in name else _RENAMES:
                name = pattern.sub(replacement, name)
            renamed[name] = array.astype(mx.int32) if name.endswith(".tid2eid") else array
        return renamed
