"""Packs, run as models on both back ends."""

import json
import shutil

import numpy as np
import pytest

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Done
from pyrite.shared.requests import Generate, Raw
from pyrite.tools.pack.packer import pack
from support import tiny, tiny_mlx
from support.rounding import SIXTEEN_BIT, assert_same_logits
from support.running import embedded, service

TOKENS = tiny_mlx.TOKENS[:12]
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "mlx"])


def logits(folder, backend="cpu", tokens=TOKENS, **options):
    """Of a prefill and of one step after it."""
    with embedded(folder, backend, slots=6, **options) as (runtime, _):
        cache = runtime.new_cache()
        prefill = runtime.forward(tokens[:-1], cache, logits=len(tokens) - 1)
        return np.concatenate([prefill, runtime.forward(tokens[-1:], cache)])


def error(actual, expected):
    """Of the median token, as a rounding error can send a few to other experts."""
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@BACKENDS
@pytest.mark.parametrize("form", ["plain", "lossless"])
def test_exact_forms_give_the_same_logits(tiny_model, tiny_pack, form, backend):
    expected = logits(tiny_model("granite_bf16"), backend)
    actual = logits(tiny_pack("granite_bf16", form), backend)
    assert_same_logits(actual, expected, backend, SIXTEEN_BIT)


@BACKENDS
def test_lossless_latent_attention_with_a_streamed_trunk(tmp_path, backend):
    source = tiny.build("deepseek_v2", tmp_path / "source", torch_dtype="bfloat16")
    pack(source, tmp_path / "out", "lossless")
    actual, expected = (logits(f, backend, stream_trunk=True) for f in (tmp_path / "out", source))
    assert_same_logits(actual, expected, backend, SIXTEEN_BIT)


@BACKENDS
@pytest.mark.parametrize(("form", "tolerance"), [("8-bit", 0.07), ("4-bit", 0.45)])
def test_quantized_forms_stay_near_transformers(tiny_pack, form, tolerance, backend):
    """This random model magnifies rounding errors. Wrong weights would give more than 1."""
    reference = tiny.reference("granite_bf16")
    actual = logits(tiny_pack("granite_bf16", form), backend, reference.tokens[:12])
    assert error(actual, reference.logits[:12]) < tolerance


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", [name for name in tiny.NAMES if name != "granite_bf16"])
def test_every_family_packs_and_runs(tiny_pack, name):
    reference = tiny.reference(name)
    actual = logits(tiny_pack(name, "8-bit"), "cpu", reference.tokens[:12])
    assert error(actual, reference.logits[:12]) < 0.04


def test_fp8_goes_down_to_four_bits(tiny_pack):
    reference, out = tiny.reference("deepseek_v3_fp8"), tiny_pack("deepseek_v3_fp8", "4-bit")
    assert Index(out).first_expert["down"].format.bits == 4
    assert error(logits(out, "cpu", reference.tokens[:12]), reference.logits[:12]) < 0.25


@pytest.mark.cpu_only
def test_mlx_conversions_pack_unchanged(tmp_path):
    # mlx-lm shifts Qwen3-Next's norms if it sees experts stored one by one, as a pack has them.
    cases = [("qwen3_next", "mixed"), ("nemotron_h", "mxfp4")]
    for (name, _), converted in tiny_mlx.convert(tmp_path, cases).items():
        pack(converted.folder, tmp_path / name, "plain")
        np.testing.assert_array_equal(logits(tmp_path / name), logits(converted.folder))


def test_the_daemon_serves_a_pack_whose_source_is_gone(tmp_path):
    pack(tiny.build("granite_bf16", tmp_path / "source"), tmp_path / "out", "lossless")
    shutil.rmtree(tmp_path / "source")
    with service(tmp_path / "out") as running:
        done = running.ask(Generate(Raw("a pack"), feed=TOKENS[:4], max_tokens=4))[-1]
    assert isinstance(done, Done) and done.completion_tokens == 4


@pytest.mark.parametrize("stream_trunk", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.block_sparse_moe.experts.3.down_proj.escapes",
        "model.layers.1.self_attn.q_proj.codes",
        "model.embed_tokens.weight",
        "model.norm.weight",
    ],
)
@pytest.mark.cpu_only
def test_a_damaged_tensor_is_named(tiny_pack, tmp_path, name, stream_trunk):
    out = shutil.copytree(tiny_pack("granite_bf16", "lossless"), tmp_path / "out")
    tensor = Index(out).checkpoint.tensors[name]
    data = bytearray(tensor.file.path.read_bytes())
    data[tensor.offset + tensor.nbytes - 1] ^= 4
    tensor.file.path.write_bytes(data)
    with pytest.raises(PyriteError, match=f"{name} in .*{tensor.file.path.name} is damaged"):
        logits(out, tokens=tiny_mlx.TOKENS, stream_trunk=stream_trunk)


def test_a_later_version_is_refused(tiny_pack, tmp_path):
    out = shutil.copytree(tiny_pack("granite_bf16", "plain"), tmp_path / "out")
    (out / "pyrite-pack.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(PyriteError, match=r"version 99.*Upgrade Pyrite"):
        Index(out)
