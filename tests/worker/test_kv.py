"""The masks of KV caches."""

import random
import tracemalloc

import numpy as np
import pytest

from pyrite.worker.engine.step import Step
from support.rounding import FLOAT32
from support.running import embedded

TOKENS = random.Random(0).choices(range(10, 250), k=400)


def test_a_window_gives_the_same_bits_in_chunks_of_any_size(tiny_model):
    with embedded(tiny_model("gpt_oss")) as (runtime, _):
        whole = runtime.forward(TOKENS, runtime.new_cache())
        for size in (110, 200, 399):
            cache = runtime.new_cache()
            for start in range(0, len(TOKENS), size):
                logits = runtime.forward(TOKENS[start : start + size], cache, phase="prefill")
            assert np.array_equal(logits, whole)


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
def test_a_mask_is_right_and_is_not_built_for_a_model_that_ignores_it(tiny_model, backend):
    with embedded(tiny_model("deepseek_v3"), backend) as (runtime, _):
        (mask,) = runtime.trunk.to_numpy(runtime.trunk.band(Step("decode"), 3, 5, 2))
        assert mask.tolist() == [[0, 1, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]]
        layer = runtime.new_cache().growing[0]
        tracemalloc.start()
        assert layer.make_mask(4096, return_array=True).shape == (4096, 4096)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4096 * 4096 // 8


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
@pytest.mark.parametrize("name", ["deepseek_v4", "deepseek_v3_fp8", "gpt_oss", "qwen3_5_moe"])
def test_a_float32_model_gives_the_same_logits_cached_and_cold(tiny_model, name, backend):
    """The cache of an earlier turn was filled partly by decode, which has kernels of its own."""
    with embedded(tiny_model(name), backend) as (runtime, _):
        cold = runtime.forward(TOKENS[:150], runtime.new_cache())
        cache = runtime.new_cache()
        runtime.forward(TOKENS[:101], cache)
        for token in TOKENS[101:133]:
            runtime.forward([token], cache)
        cached = runtime.forward(TOKENS[133:150], cache)
    assert abs(cached - cold).max() < (2e-5 if backend == "cpu" else FLOAT32)
