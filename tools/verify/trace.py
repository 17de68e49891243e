"""Run Pyrite's own model on its real pool, and record what each step of it gives."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.plan import Plan
from pyrite.tools.embedded import open_model
from pyrite.tools.verify import steps
from pyrite.worker.backends.base import Array

DECODED = 8  # the last tokens go through one at a time, since decode has kernels of its own
MOST_LOGITS = 256  # rows, each of which can take a megabyte in several copies


def trace(index: Index, plan: Plan, tokens: list[int]) -> steps.Trace:
    # By step and layer. A later call replaces an earlier one, which was prefetch's.
    latest: dict[tuple[str, int], Array] = {}

    def record(step: str, layer: int, arguments: Any, result: Any) -> None:
        latest[step, layer] = result[0] if isinstance(result, tuple) else result

    def record_input(arguments: Any, result: Any) -> None:
        latest[steps.EMBEDDING, 0] = arguments[0]

    def record_experts(layer: int, arguments: Any, result: Array) -> None:
        chosen = arguments[1].reshape(1, -1, result.shape[-2])
        latest[steps.ROUTING, layer] = chosen
        sample = steps.sample_columns(result, chosen.shape[-1])
        latest[steps.EXPERTS, layer] = sample.reshape(*chosen.shape, -1)

    parts, logits = defaultdict(list), []
    kept = np.arange(len(tokens))[::-1] % -(-len(tokens) // MOST_LOGITS) == 0
    with open_model(index, plan) as (runtime, _):
        layers = runtime.model.layers
        halves = hasattr(layers[0], "attend")  # DeepSeek-V4 runs half a layer at a time
        first, last = ("attend", "feed_forward") if halves else ("__call__", "__call__")
        _watch(layers[0], record_input, first)
        for number, layer in enumerate(layers):
            _watch(layer, partial(record, steps.RESIDUAL, number), last)
            for step, module in steps.modules_of(layer).items():
                _watch(module, partial(record, step, number))
        for number, moe in zip(index.experts, runtime.moe_layers, strict=True):
            _watch(moe, partial(record_experts, number))
        cache = runtime.new_cache()
        for chunk in _chunks(tokens, plan.chunk):
            rows = kept[len(cache.tokens) :][: len(chunk)]
            logits.append(runtime.forward(chunk, cache, len(chunk))[rows])
            for key, array in zip(latest, runtime.trunk.to_numpy(*latest.values()), strict=True):
                parts[key].append(array[0])
    outputs = {key: np.concatenate(parts.pop(key)) for key in list(parts)}
    return steps.Trace(tokens, outputs, np.flatnonzero(kept).tolist(), np.concatenate(logits))


def _chunks(tokens: list[int], size: int) -> list[list[int]]:
    prompt, decoded = tokens[:-DECODED], tokens[-DECODED:]
    return [prompt[at : at + size] for at in range(0, len(prompt), size)] + [[t] for t in decoded]


def _watch(module: Any, seen: Callable[[Any, Any], None], method: str = "__call__") -> None:
    """MLX's modules have no hooks, so give this one a class of its own that reports its calls."""
    original = type(module)

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        result = getattr(original, method)(self, *arguments, **options)
        seen(arguments, result)
        return result

    object.__setattr__(module, "__class__", type(original.__name__, (original,), {method: call}))
