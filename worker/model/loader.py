"""Put Pyrite's leaves into mlx-lm's model."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.spec import families
from pyrite.worker.backends.base import Backend
from pyrite.worker.kv.cache import new_cache
from pyrite.worker.model.architecture import build_model
from pyrite.worker.model.layers.latent import GainedAttention, LatentAttention
from pyrite.worker.model.linear import Embedding, HeadLinear, Linear, ResidentLinear, StreamedLinear
from pyrite.worker.model.moe import StreamingMoE, Tap
from pyrite.worker.model.parameters import name_weights
from pyrite.worker.model.prefetch import DISTANCES, Predictor, Prefetcher, User
from pyrite.worker.pool_client import PoolClient

_MOE_NORMS = ("ffn_mixer", "post_attention_layernorm", "ffn_norm", "pre_ff_layernorm", "norm")
_LATENT_MATRICES = (".kv_b_proj", ".embed_q", ".unembed_out")
_WHOLE = slice(None)


class Loader:
    def __init__(
        self, index: Index, plan: Plan, blocks: Blocks, backend: Backend, pool: PoolClient
    ) -> None:
        self._index, self._blocks, self._backend, self._pool = index, blocks, backend, pool
        self.model = build_model(index.checkpoint.config)
        self.prefetcher = Prefetcher()
        self.moe_layers: list[StreamingMoE] = []
        self._weights = name_weights(self.model, index, backend, widen=plan.backend == "cpu")
        self._pinned = pool.trunk()
        self._modules = dict(self.model.named_modules())
        self._users: list[tuple[int, User]] = []

        switches = [path for path, module in self._modules.items() if _is_switch(module)]
        switches.sort(key=lambda path: families.layer_of(path) or 0)
        self._stream_experts(switches)
        for path, module in dict(self.model.named_modules()).items():
            if leaf := self._leaf(path, module):
                self._replace(path, leaf)
        self._fill_parameters()
        backend.prepare(self.model, self._samples())
        self._link(switches)
        if index.family.latent:
            self._use_latent_attention()
        new_cache(self.model, backend)  # which refuses a kind that the plan has not counted

    def _stream_experts(self, paths: list[str]) -> None:
        layers = [families.layer_of(path) or 0 for path in paths]
        if layers != list(self._blocks.experts):
            raise self._mismatch(f"experts in layers {layers}, not {list(self._blocks.experts)}")
        for path, layer in zip(paths, layers, strict=True):
            original, blocks = self._modules[path], self._blocks.experts[layer]
            down = self._index.experts[layer][0]["down"]
            expected = original.get("down_proj", original.get("fc2")).weight.shape
            if expected != (len(blocks), down.rows, down.cols):
                raise self._mismatch(f"experts of the shape {expected} in layer {layer}")
            parts = self._backend, self._pool, self.prefetcher, blocks
            moe = StreamingMoE(*parts, original.activation, self._index.family.interleaved)
            moe.is_last = layer == self._index.layers - 1
            self.moe_layers.append(moe)
            self._users.append((2 * layer + 1, moe))
            self._replace(path, moe)

    def _leaf(self, path: str, module: Any) -> Any:
        source = self._weights.get(f"{path}.weight")
        by_head = type(module).__name__ == "MultiLinear"
        is_linear = type(module) is nn.Linear or hasattr(module, "group_rows")
        is_embedding = isinstance(source, str) and source == self._index.embedding
        if type(module) is nn.Embedding and isinstance(source, str) and not is_embedding:
            raise PyriteError(
                f"Pyrite cannot hold a second table of embeddings, such as {path}, within its "
                "memory budget. Choose another model."
            )
        if source is None or not (by_head or is_embedding or is_linear):
            return None
        del self._weights[f"{path}.weight"]
        self._check_shape(path, source, module.weight.shape)
        if by_head:
            return HeadLinear.cut(self._backend, self._matrix(source), len(module.weight), _WHOLE)
        if is_embedding:
            stored = self._index.matrices[source]
            for tensor in stored.tensors.values():
                tensor.check_on_disk()
            head = self._linear(source, True) if source in self._index.trunk else None
            return Embedding(self._backend, stored, head)
        linear = self._linear(source, bool(families.HEAD.search(path)))
        linear.group_rows = getattr(module, "group_rows", 0)
        if (bias := self._weights.pop(f"{path}.bias", None)) is not None:
            linear.bias = self._backend.array(np.array(bias)) if bias.dtype == mx.float32 else bias
        return linear

    def _linear(self, source: Any, is_head: bool) -> Linear:
        linear: Linear
        if isinstance(source, str) and (pieces := self._blocks.pieces.get(source)):
            for tensor in self._index.matrices[source].tensors.values():
                if len(pieces) > 1:
                    tensor.check_on_disk()
            rows = {block: self._blocks.pooled[block].matrices[source].rows for block in pieces}
            linear = streamed = StreamedLinear(self._backend, self._pool, self.prefetcher, rows)
            self._users.append((self._blocks.pooled[pieces[0]].position, streamed))
        else:
            linear = ResidentLinear(self._backend, self._matrix(source))
        linear.is_head = is_head
        return linear

    def _matrix(self, source: Any) -> Matrix:
        """A matrix in memory, from its path in the index or from what `sanitize` derived."""
        if isinstance(source, str):
            return self._pinned.get(source) or self._backend.own(
                self._index.matrices[source].read()
            )
        weight = np.array(source.astype(mx.float32)).reshape(-1, source.shape[-1])
        weight = weight.astype(self._index.kv_dtype)
        return self._backend.own(Matrix(DENSE, *weight.shape, {"weight": weight}))

    def _fill_parameters(self) -> None:
        """Give the remaining modules their own small arrays."""
        for name, parameter in tree_flatten(self.model.parameters()):
            path, _, key = name.rpartition(".")
            source = self._weights.pop(name, None)
            if source is None:
                if self._index.family.latent and path.endswith(_LATENT_MATRICES):
                    del self._modules[path][key]
                    continue
                raise self._mismatch(name)
            self._check_shape(name, source, parameter.shape)
            if isinstance(source, str):
                source = self._backend.dense(self._matrix(source)).reshape(parameter.shape)
                # A router's near-ties flip in 16 bits, so its makers run it in float32.
                source = source.astype(mx.float32) if path.endswith(".gate") else source
            self._modules[path][key] = source
        if self._weights:
            raise self._mismatch(f"no {min(self._weights)}")

    def _link(self, paths: list[str]) -> None:
        """Let each MoE layer ask the routers of those that follow it."""
        for number, (path, moe) in enumerate(zip(paths, self.moe_layers, strict=True)):
            moe.followers = self.moe_layers[number + 1 : number + 1 + DISTANCES]
            block_path = path.rpartition(".")[0]
            layer_path = block_path.rpartition(".")[0]
            layer = self._modules.get(layer_path, {})
            if (table := getattr(self._modules[block_path], "experts_by_token", None)) is not None:
                (moe.table,) = self._backend.to_numpy(table)
            if name := next((name for name in _MOE_NORMS if callable(layer.get(name))), None):
                moe.predictor = Predictor(layer[name], self._modules[block_path], self._index.top_k)
                setattr(layer, name, Tap(layer[name]))
        self.prefetcher.expect([user for _, user in sorted(self._users, key=lambda pair: pair[0])])

    def _use_latent_attention(self) -> None:
        for path, module in self._modules.items():
            if not hasattr(module, "kv_a_proj_with_mqa"):
                continue
            kind = GainedAttention if "Mistral4" in type(module).__name__ else LatentAttention
            if f"{path}.kv_b_proj" not in self._index.matrices:
                attention = kind(module, module.embed_q, module.unembed_out, True)
            else:
                both, width = self._matrix(f"{path}.kv_b_proj"), module.qk_nope_head_dim
                heads = self._index.setting("num_attention_heads")
                shape = (heads * (width + module.v_head_dim), module.kv_lora_rank)
                self._check_shape(f"{path}.kv_b_proj", f"{path}.kv_b_proj", shape)
                keys, values = (
                    HeadLinear.cut(self._backend, both, heads, part)
                    for part in (slice(width), slice(width, None))
                )
                attention = kind(module, keys, values, False)
            self._replace(path, attention)

    def _samples(self) -> list[Matrix]:
        experts = [m for layer in self._index.experts.values() for m in layer[0].values()]
        kinds = {
            (stored.format, stored.cols, *(each.dtype for each in stored.tensors.values())): stored
            for stored in (*self._index.matrices.values(), *experts)
        }
        return [stored.cut(0, 1).read() for stored in kinds.values()]

    def _replace(self, path: str, leaf: Any) -> None:
        *parents, name = path.split(".")
        parent = self.model
        for step in parents:
            parent = parent[int(step)] if isinstance(parent, list) else getattr(parent, step)
        if isinstance(parent, list):
            parent[int(name)] = leaf
        else:
            setattr(parent, name, leaf)

    def _check_shape(self, name: str, source: Any, shape: tuple[int, ...]) -> None:
        if isinstance(source, str):
            stored = self._index.matrices[source]
            fits = (stored.rows, stored.cols) == (np.prod(shape[:-1]), shape[-1])
        else:
            fits = source.shape == shape
        if not fits:
            raise self._mismatch(f"{name} of the shape {shape}")

    def _mismatch(self, expected: str) -> PyriteError:
        return PyriteError(
            f"The weights in {self._index.checkpoint.folder} do not match its config.json, which "
            f"calls for {expected}. Download the model again."
        )


def _is_switch(module: Any) -> bool:
    return any(kind.__name__ in ("SwitchGLU", "SwitchMLP") for kind in type(module).__mro__)
