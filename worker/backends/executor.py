"""Computes experts where they lie in the pool, each as soon as it is there."""

from collections.abc import Iterator

import numpy as np

from pyrite.shared.protocol.pool_messages import Need
from pyrite.worker.backends.base import Array, Device, Experts
from pyrite.worker.engine.step import Step
from pyrite.worker.pool_client import Bound, PoolClient

RECENT_TOKENS = 512  # of a prefill chunk, whose routing tells the cache what decode will want
GROUP_ROWS = 128  # experts are computed together up to this many rows, or a chunk's


class PoolExecutor:
    def __init__(self, device: Device, trunk: Device, pool: PoolClient) -> None:
        """The products run on `device`. The activation is the model's code, and runs on `trunk`."""
        self._device, self._trunk, self._pool = device, trunk, pool

    def run(
        self, step: Step, experts: Experts, x: Array, chosen: np.ndarray, guesses: list[int]
    ) -> Array:
        device, pairs = self._device, chosen.ravel()  # a row of the result for each pair
        order = pairs.argsort(kind="stable")
        rows: dict[int, np.ndarray] = {}
        end = 0
        for block, count in zip(experts.blocks, np.bincount(pairs).tolist(), strict=False):
            if count:
                rows[block] = order[end : (end := end + count)]
        need, parts = Need(list(rows), guesses=guesses), []
        if step.prefill:
            need.routes = (chosen[-RECENT_TOKENS:].astype(int) + experts.blocks.start).tolist()
        x = _move(x, self._trunk, device)

        def compute(arrived: dict[int, Bound]) -> None:
            for group in _groups(arrived, rows, max(len(x), GROUP_ROWS)):
                numbers = np.concatenate([rows[block] for block in group])
                inputs = x[device.array(numbers // chosen.shape[1])]
                bound, sizes = [arrived[b] for b in group], [len(rows[b]) for b in group]
                parts.append((numbers, self._feed_forward(step, experts, inputs, bound, sizes)))
                device.hold(parts[-1][1])

        self._pool.apply(need, device, compute, step.overlap)
        y = device.scatter(parts, len(pairs)).reshape(*chosen.shape, -1)
        return _move(y, device, self._trunk)

    def _feed_forward(
        self, step: Step, experts: Experts, x: Array, bound: list[Bound], counts: list[int]
    ) -> Array:
        def project(name: str, rows: Array) -> Array:
            return self._device.matmul(step, rows, [expert[name] for expert in bound], counts)

        def activate(*halves: Array) -> Array:
            moved = [_move(half, self._device, self._trunk) for half in halves]
            return _move(experts.activation(*moved), self._trunk, self._device)

        if "gate_up" not in bound[0]:
            names = ("up", "gate") if "gate" in bound[0] else ("up",)
            return project("down", activate(*[project(name, x) for name in names]))
        both = project("gate_up", x)
        if experts.interleaved:
            return project("down", activate(both[:, 1::2], both[:, ::2]))
        half = both.shape[-1] // 2
        return project("down", activate(both[:, half:], both[:, :half]))


def _move(array: Array, source: Device, target: Device) -> Array:
    return array if source is target else target.array(*source.to_numpy(array))


def _groups(
    experts: dict[int, Bound], rows: dict[int, np.ndarray], most: int
) -> Iterator[list[int]]:
    group: list[int] = []
    size = 0
    for block in experts:
        if group and size + len(rows[block]) > most:
            yield group
            group, size = [], 0
        group.append(block)
        size += len(rows[block])
    yield group
