"""A model that is connected to the pool, and the passes that run through it."""

import socket
import time
from collections.abc import Sequence

import numpy as np

from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.plan import Plan
from pyrite.worker.backends.base import Array, Backend, Device
from pyrite.worker.backends.executor import PoolExecutor
from pyrite.worker.engine.lockstep import Pass
from pyrite.worker.engine.step import Feed, Phase, Step
from pyrite.worker.kv.cache import SequenceCache, new_cache
from pyrite.worker.model.loader import Loader
from pyrite.worker.pool_client import PoolClient


def open_backend(plan: Plan, kv_dtype: np.dtype, pool: PoolClient) -> Backend:
    device: Device
    if plan.backend == "cpu":
        from pyrite.worker.backends.cpu.device import CpuDevice

        device = CpuDevice(plan, kv_dtype)
    else:
        from pyrite.worker.backends.mlx.device import MlxDevice

        device = MlxDevice(plan, kv_dtype)
    return Backend(device, PoolExecutor(device, device, pool))


class Runtime:
    def __init__(
        self, index: Index, plan: Plan, address: str, name: str, segments: socket.socket
    ) -> None:
        self.plan = plan
        blocks = Blocks(index, plan)
        self.pool = PoolClient(address, name, segments, plan, blocks)
        backend = open_backend(plan, index.kv_dtype, self.pool)
        with backend.trunk.selected():
            loader = Loader(index, plan, blocks, backend, self.pool)
        self.trunk, self.model, self.moe_layers = backend.trunk, loader.model, loader.moe_layers
        self._prefetcher = loader.prefetcher
        self._current: Pass | None = None
        self._in_passes = self._waited = 0.0

    @property
    def seconds(self) -> dict[str, float]:
        experts = sum(layer.seconds for layer in self.moe_layers)
        trunk = self._in_passes - experts - self._waited
        return {"wait": self._waited, "experts": experts, "trunk": trunk}

    def new_cache(self) -> SequenceCache:
        return new_cache(self.model, self.trunk)

    def begin(self, step: Step) -> Pass:
        tokens = [token for feed in step.feeds for token in feed.tokens]
        for layer in self.moe_layers:
            layer.foresee(tokens)
        return Pass(step, self._call_model, self.trunk.ops.concatenate)

    def advance(self, run: Pass) -> list[np.ndarray] | None:
        """Run one layer. After the last, return each remaining lane's logits."""
        start, waited = time.perf_counter(), self.pool.waited
        if run is not self._current:
            self._prefetcher.restart()
        self._current = run
        try:
            with self.trunk.selected():
                if run.advance():
                    return None
                logits = self.trunk.to_numpy(*(lane.waiting for lane in run.lanes))
            self._current = None
            self.pool.rest()
            return logits
        finally:
            self._in_passes += time.perf_counter() - start
            self._waited += self.pool.waited - waited

    def forward(
        self,
        tokens: Sequence[int],
        cache: SequenceCache,
        logits: int = 1,
        phase: Phase | None = None,
    ) -> np.ndarray:
        """A whole pass for one sequence: the logits of its last `logits` tokens."""
        phase = phase or ("prefill" if len(tokens) > 1 else "decode")
        run = self.begin(Step(phase, (Feed(cache, tokens, logits),)))
        while (result := self.advance(run)) is None:
            pass
        cache.commit(tokens)
        return result[0]

    def _call_model(self, feed: Feed) -> Array:
        tokens = self.trunk.array(np.array([feed.tokens], np.int32))
        logits = self.model(tokens, cache=feed.cache.layers)
        # A state that stayed lazy would keep its whole graph, which reads slots long released.
        self.trunk.hold([layer.state for layer in feed.cache.layers if layer is not None])
        return logits[0, -feed.logits :]
