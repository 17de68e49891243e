"""Put Pyrite's layers into mlx-lm's model, and check the model against its spec."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.checkpoint.formats import DENSE, Matrix
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.spec import names
from pyrite.shared.spec.families import Router
from pyrite.shared.spec.mixers import mixers
from pyrite.worker.backends.base import Backend, Experts
from pyrite.worker.backends.model_code import LAYERS
from pyrite.worker.kv.cache import new_cache
from pyrite.worker.model.architecture import build_model
from pyrite.worker.model.linear import Embedding, HeadLinear, Linear, ResidentLinear, StreamedLinear
from pyrite.worker.model.moe import StreamingMoE
from pyrite.worker.model.parameters import name_weights
from pyrite.worker.model.prefetch import DISTANCES, Predictor, Prefetcher, User
from pyrite.worker.pool_client import PoolClient

_LATENT_MATRICES = (".kv_b_proj", ".embed_q", ".unembed_out")


class Loader:
    def __init__(
        self, index: Index, plan: Plan, blocks: Blocks, backend: Backend, pool: PoolClient
    ) -> None:
        self._index, self._spec, self._blocks, self._pool = index, index.spec, blocks, pool
        self._backend, self._trunk = backend, backend.trunk
        self.model = build_model(index.checkpoint.config, self._trunk.code)
        self.prefetcher = Prefetcher()
        self.moe_layers: list[StreamingMoE] = []
        self._weights = name_weights(self.model, index, self._trunk, widen=plan.backend == "cpu")
        self._pinned = pool.trunk(self._trunk)
        self._modules = dict(self.model.named_modules())
        self._users: list[tuple[int, User]] = []

        switches = [path for path, module in self._modules.items() if _is_switch(module)]
        switches.sort(key=lambda path: names.layer_of(path) or 0)
        self._stream_experts(switches)
        for path, module in dict(self.model.named_modules()).items():
            if leaf := self._leaf(path, module):
                self._replace(path, leaf)
        self._fill_parameters()
        self._trunk.prepare(self.model, self._samples())
        self._link(switches)
        if index.spec.family.latent:
            self._use_latent_attention()
        self._check_caches()

    def _stream_experts(self, paths: list[str]) -> None:
        layers = [names.layer_of(path) or 0 for path in paths]
        if layers != list(self._blocks.experts):
            raise self._mismatch(f"experts in layers {layers}, not {list(self._blocks.experts)}")
        for path, layer in zip(paths, layers, strict=True):
            original, blocks = self._modules[path], self._blocks.experts[layer]
            down = self._index.experts[layer][0]["down"]
            expected = original.get("down_proj", original.get("fc2")).weight.shape
            if expected != (len(blocks), down.rows, down.cols):
                raise self._mismatch(f"experts of the shape {expected} in layer {layer}")
            experts = Experts(blocks, original.activation, self._spec.family.interleaved)
            moe = StreamingMoE(self._backend, self._pool, self.prefetcher, experts)
            moe.is_last = layer == self._spec.layers - 1
            self.moe_layers.append(moe)
            self._users.append((2 * layer + 1, moe))
            self._replace(path, moe)

    def _leaf(self, path: str, module: Any) -> Any:
        source, nn = self._weights.get(f"{path}.weight"), self._trunk.code.load("mlx.nn")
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
            return HeadLinear.cut(self._trunk, self._matrix(source), len(module.weight), np.s_[:])
        if is_embedding:
            stored = self._index.matrices[source]
            for tensor in stored.tensors.values():
                tensor.check_on_disk()
            head = self._linear(source, True) if source in self._index.trunk else None
            return Embedding(self._trunk, stored, head)
        linear = self._linear(source, bool(names.HEAD.search(path)))
        linear.group_rows = getattr(module, "group_rows", 0)
        if (bias := self._weights.pop(f"{path}.bias", None)) is not None:
            linear.bias = self._trunk.array(np.array(bias)) if bias.dtype == mx.float32 else bias
        return linear

    def _linear(self, source: Any, is_head: bool) -> Linear:
        linear: Linear
        if isinstance(source, str) and (pieces := self._blocks.pieces.get(source)):
            for tensor in self._index.matrices[source].tensors.values():
                if len(pieces) > 1:
                    tensor.check_on_disk()
            rows = {block: self._blocks.pooled[block].matrices[source].rows for block in pieces}
            linear = streamed = StreamedLinear(self._trunk, self._pool, self.prefetcher, rows)
            self._users.append((self._blocks.pooled[pieces[0]].position, streamed))
        else:
            linear = ResidentLinear(self._trunk, self._matrix(source))
        linear.is_head = is_head
        return linear

    def _matrix(self, source: Any) -> Matrix:
        """A matrix in memory, from its path in the index or from what `sanitize` derived."""
        if isinstance(source, str):
            return self._pinned.get(source) or self._trunk.own(self._index.matrices[source].read())
        weight = np.array(source.astype(mx.float32)).reshape(-1, source.shape[-1])
        weight = weight.astype(self._index.kv_dtype)
        return self._trunk.own(Matrix(DENSE, *weight.shape, {"weight": weight}))

    def _fill_parameters(self) -> None:
        """Give the remaining modules their own small arrays."""
        for name, parameter in tree_flatten(self.model.parameters()):
            path, _, key = name.rpartition(".")
            source = self._weights.pop(name, None)
            if source is None:
                if self._spec.family.latent and path.endswith(_LATENT_MATRICES):
                    del self._modules[path][key]
                    continue
                raise self._mismatch(name)
            self._check_shape(name, source, parameter.shape)
            if isinstance(source, str):
                source = self._trunk.dense(self._matrix(source)).reshape(parameter.shape)
                # A router's near-ties flip in 16 bits, so its makers run it in float32.
                source = source.astype(mx.float32) if path.endswith(".gate") else source
            self._modules[path][key] = source
        if self._weights:
            raise self._mismatch(f"no {min(self._weights)}")

    def _link(self, paths: list[str]) -> None:
        """Let each MoE layer ask the routers of those that follow it."""
        for number, (path, moe) in enumerate(zip(paths, self.moe_layers, strict=True)):
            moe.followers = self.moe_layers[number + 1 : number + 1 + DISTANCES]
            if router := self._spec.family.router:
                try:
                    self._attach(moe, router, path.rpartition(".")[0])
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    raise self._misdescribed(f"{router} at {path} ({error!r})") from error
        self.prefetcher.expect([user for _, user in sorted(self._users, key=lambda pair: pair[0])])

    def _attach(self, moe: StreamingMoE, router: Router, path: str) -> None:
        block, layer, top_k = self._modules[path], path.rpartition(".")[0], self._spec.top_k
        moe.predictor = Predictor(router, self._modules[layer], block, top_k, self._trunk)
        if router.table and (table := getattr(block, router.table)) is not None:
            (moe.table,) = self._trunk.to_numpy(table)
        elif moe is self.moe_layers[-1]:  # one trial stands for every layer
            width = self._index.matrices[self._index.embedding].cols * self._spec.streams
            answer = moe.predictor.ask(self._trunk.array(np.ones((1, width), np.float32)))
            count = answer[0].shape[1]
            if count > top_k if router.chooses else count != len(moe.blocks):
                raise ValueError(f"it gives {count} numbers for a token")

    def _check_caches(self) -> None:
        """The plan's memory was counted by the spec, so the model may keep nothing besides."""
        cache, counted = new_cache(self.model, self._trunk), mixers(self._index)
        found = len(cache.growing), len(cache.recurrent_layers())
        growing = sum(each.caches or bool(each.cached) for each in counted)
        expected = growing, sum(bool(each.state) for each in counted)
        if found != expected:
            raise self._misdescribed(f"{expected} growing and recurrent caches, and not {found}")

    def _use_latent_attention(self) -> None:
        latent = self._trunk.code.load(f"{LAYERS}.latent")
        kind = latent.GainedAttention if self._spec.family.gained else latent.LatentAttention
        for path, module in self._modules.items():
            if not hasattr(module, "kv_a_proj_with_mqa"):
                continue
            if f"{path}.kv_b_proj" not in self._index.matrices:
                attention = kind(module, module.embed_q, module.unembed_out, True)
            else:
                both, width = self._matrix(f"{path}.kv_b_proj"), module.qk_nope_head_dim
                heads = self._spec.count("num_attention_heads")
                shape = (heads * (width + module.v_head_dim), module.kv_lora_rank)
                self._check_shape(f"{path}.kv_b_proj", f"{path}.kv_b_proj", shape)
                keys = HeadLinear.cut(self._trunk, both, heads, np.s_[:width])
                values = HeadLinear.cut(self._trunk, both, heads, np.s_[width:])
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

    def _misdescribed(self, expected: str) -> PyriteError:
        message = f"Pyrite's entry for {self._spec.kind} models expects {expected}."
        return PyriteError(f"{message} Choose another model, and please report this one.")

    def _mismatch(self, expected: str) -> PyriteError:
        return PyriteError(
            f"The weights in {self._index.checkpoint.folder} do not match its config.json, which "
            f"calls for {expected}. Check the config, or download the model again."
        )


def _is_switch(module: Any) -> bool:
    return any(kind.__name__ in ("SwitchGLU", "SwitchMLP") for kind in type(module).__mro__)
