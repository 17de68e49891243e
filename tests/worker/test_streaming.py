"""The pool, the cache and prefetch must never change a result."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
import zmq

from pyrite.shared.errors import PyriteError
from pyrite.shared.protocol.pool_messages import Need
from pyrite.worker.backends.base import Backend
from pyrite.worker.backends.cpu.device import CpuDevice
from pyrite.worker.backends.executor import PoolExecutor
from pyrite.worker.backends.mlx.device import MlxDevice
from pyrite.worker.engine.step import Feed, Step
from support import tiny
from support.headers import rewrite_header
from support.rounding import assert_same_logits, tolerance_of
from support.running import embedded, wait_for

TOKENS = tiny.reference("granite").tokens[:24]


def logits(runtime, tokens=TOKENS):
    cache = runtime.new_cache()
    prefill = runtime.forward(tokens[:-4], cache, logits=3)
    return np.concatenate([prefill, *(runtime.forward([token], cache) for token in tokens[-4:])])


def without_overlap(begin, step):
    return begin(step._replace(overlap=False))


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
@pytest.mark.parametrize("name", ["granite_bf16", "deepseek_v2"])
def test_logits_are_bit_identical_whatever_the_pool(tiny_model, name, backend):
    with embedded(tiny_model(name), backend) as (runtime, _):
        expected = logits(runtime)
        np.testing.assert_array_equal(logits(runtime), expected)
    for options in ({"slots": 1}, {"slots": 7}, {"slots": 3, "stream_trunk": True}):
        with embedded(tiny_model(name), backend, **options) as (runtime, pool_server):
            assert bool(runtime.plan.streamed) == ("stream_trunk" in options)
            if runtime.plan.streamed:  # which multiplies a matrix in pieces
                assert_same_logits(logits(runtime), expected, backend, tolerance_of(name))
            else:
                np.testing.assert_array_equal(logits(runtime), expected)
            if options["slots"] == 7:
                runtime.begin = partial(without_overlap, runtime.begin)
                np.testing.assert_array_equal(logits(runtime), expected)
            wait_for(lambda: pool_server.cache.pinned == 0)


def test_without_overlap_nothing_is_awaited_after_the_last_block(tiny_model, monkeypatch):
    with embedded(tiny_model("granite_bf16"), slots=7) as (runtime, _), monkeypatch.context() as m:
        m.setattr(zmq.Socket, "poll", lambda *_: pytest.fail("It waited for more."))
        computed = []
        runtime.pool.apply(Need([0]), runtime.trunk, computed.extend, overlap=False)
        assert computed == [0]


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
def test_every_header_length_gives_the_same_logits(tmp_path, backend):
    folder, results = tiny.build("granite_bf16", tmp_path), []
    for remainder in range(16):
        rewrite_header(folder / "model.safetensors", remainder=remainder)
        with embedded(folder, backend, slots=4) as (runtime, _):
            results.append(runtime.forward(TOKENS[:6], runtime.new_cache()))
        np.testing.assert_array_equal(results[-1], results[0])


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
@pytest.mark.parametrize("name", ["granite_bf16", "qwen3_5_moe"])
def test_a_batch_gives_each_sequence_its_own_logits_for_fewer_reads(tiny_model, name, backend):
    prompts = [TOKENS[:9], TOKENS[3:20], TOKENS[7:12]]
    with embedded(tiny_model(name), backend, slots=2) as (runtime, pool_server):
        alone = []
        for prompt in prompts:
            cache = runtime.new_cache()
            alone.append([runtime.forward(prompt, cache), runtime.forward([5], cache)])
        misses_alone, caches = pool_server.cache.misses, [runtime.new_cache() for _ in prompts]
        for step, feeds in enumerate([prompts, [[5]] * 3]):
            run = runtime.begin(
                Step(
                    "decode" if step else "prefill",
                    tuple(Feed(*pair) for pair in zip(caches, feeds, strict=True)),
                )
            )
            while (results := runtime.advance(run)) is None:
                pass
            assert_same_logits(results, [each[step] for each in alone], backend, tolerance_of(name))
        assert pool_server.cache.misses - misses_alone < 0.8 * misses_alone


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
def test_the_pool_shrinks_and_grows_under_a_running_model(tiny_model, backend):
    with embedded(tiny_model("granite"), backend, slots=200) as (runtime, pool_server):
        expected = logits(runtime)
        slots = len(pool_server.cache.slots)
        runtime.pool.lease(runtime.plan.pool)  # it held pins, which must be recalled
        assert len(pool_server.cache.slots) < slots
        np.testing.assert_array_equal(logits(runtime), expected)
        runtime.pool.lease(0)
        wait_for(lambda: pool_server.cache.holds_everything)
        np.testing.assert_array_equal(logits(runtime), expected)


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
def test_a_failed_read_ends_the_pass_and_leaks_no_pin(tmp_path, backend):
    file = tiny.build("granite", tmp_path) / "model.safetensors"
    with embedded(tmp_path, backend, slots=3) as (runtime, pool_server):
        expected = logits(runtime)
        run = runtime.begin(Step("prefill", (Feed(runtime.new_cache(), TOKENS),)))
        runtime.advance(run)  # past the embedding, which the worker reads itself
        file.rename(tmp_path / "away")
        with pytest.raises(PyriteError, match=r"model\.safetensors"):
            runtime.advance(run)
        assert pool_server.cache.pinned == 0
        (tmp_path / "away").rename(file)
        wait_for(lambda: not pool_server.reading)
        np.testing.assert_array_equal(logits(runtime), expected)


def test_lazy_evaluation_never_reads_a_reused_slot(tiny_model):
    with embedded(tiny_model("granite"), "mlx", zero_copy=True) as (runtime, _):
        expected = logits(runtime)
    with embedded(tiny_model("granite"), "mlx", slots=2, zero_copy=True) as (runtime, _):
        np.testing.assert_array_equal(logits(runtime), expected)
        runtime.trunk.settle = lambda: None  # releasing before evaluating must show
        assert not np.array_equal(logits(runtime), expected)


def test_mlx_evaluates_at_most_twice_a_layer(tiny_model, monkeypatch):
    with embedded(tiny_model("deepseek_v2"), "mlx") as (runtime, _):
        logits(runtime)
        cache, calls, evaluate = runtime.new_cache(), [], mx.eval
        runtime.forward(TOKENS[:-4], cache)
        monkeypatch.setattr(mx, "eval", lambda *arrays: calls.append(evaluate(*arrays)))
        runtime.forward([TOKENS[-4]], cache)
        assert 0 < len(calls) <= 2 * len(runtime.moe_layers)


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
def test_a_16_bit_latent_cache_takes_what_the_plan_says(tmp_path, backend):
    folder = tiny.build("deepseek_v2", tmp_path, torch_dtype="bfloat16", dtype="bfloat16")
    with embedded(folder, backend) as (runtime, _):
        runtime.forward(TOKENS, cache := runtime.new_cache())
        taken = sum(array.nbytes for layer in cache.growing for array in layer.span(0, 1))
        assert taken == runtime.plan.footprint.kv_per_token


def test_code_that_a_checkpoint_names_is_never_run(tmp_path):
    names = {"model_file": "evil.py", "auto_map": {"AutoModelForCausalLM": "evil.Model"}}
    folder = tiny.build("granite", tmp_path, **names)
    (folder / "evil.py").write_text("raise SystemExit('it ran')")
    with embedded(folder) as (runtime, _):
        result = runtime.forward(TOKENS, runtime.new_cache())
    np.testing.assert_allclose(result[0], tiny.reference("granite").logits[23], atol=1e-4)


def test_weights_that_do_not_match_the_config_are_refused(tmp_path):
    folder = tiny.build("granite", tmp_path)
    rewrite_header(folder / "model.safetensors", lambda header: header.pop("model.norm.weight"))
    with pytest.raises(PyriteError, match=r"calls for model\.norm\.weight"), embedded(folder):
        pass


@pytest.mark.parametrize("name", ["granite", "gpt_oss"])
def test_the_trunk_and_the_experts_can_be_on_different_devices(tiny_model, name, monkeypatch):
    def split(plan, kv_dtype, pool):
        trunk = MlxDevice(plan, kv_dtype)
        return Backend(trunk, PoolExecutor(CpuDevice(plan, kv_dtype), trunk, pool))

    monkeypatch.setattr("pyrite.worker.engine.runtime.open_backend", split)
    expected = tiny.reference(name)
    with embedded(tiny_model(name), "mlx", slots=3) as (runtime, _):
        found = logits(runtime, expected.tokens)
    np.testing.assert_allclose(found, expected.logits[-7:], atol=1e-4)
