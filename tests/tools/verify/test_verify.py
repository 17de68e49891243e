"""verify passes what is right, and names the step of each fault that the tests put in."""

import importlib.util
import json

import numpy as np
import pytest
from click.testing import CliRunner

from pyrite.tools.cli import main
from pyrite.tools.pack.packer import pack
from pyrite.worker.model import loader
from pyrite.worker.model.moe import StreamingMoE
from pyrite.worker.pool_client import PoolClient
from support import tiny, tiny_mlx

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def verify(folder, *options):
    return CliRunner().invoke(main, ["verify", str(folder), "--tokens=40", *options])


def failures(result):
    """The steps that failed, each with its layer."""
    assert result.exit_code == 1 and "FAIL: " in result.stdout, result.output
    rows = [line for line in result.stdout.splitlines() if line.endswith("FAIL")]
    return {row[:26].strip(): row[26:31].strip() for row in rows}


def assert_passes(result):
    assert result.exit_code == 0 and "PASS" in result.stdout, result.output
    for step in ("embedding", "attention", "experts chosen", "routed experts", "end to end"):
        assert step in result.stdout


@needs_torch
@pytest.mark.parametrize("name", tiny.NAMES)
def test_the_reference_gives_what_from_pretrained_gave(tiny_model, name):
    import torch

    from pyrite.tools.verify.reference import Reference

    reference, expected = Reference(tiny_model(name)), tiny.reference(name)
    with torch.no_grad():
        logits = reference.model(torch.tensor([expected.tokens]), use_cache=False).logits[0]
    np.testing.assert_allclose(logits, expected.logits, atol=1e-4)
    assert all(weight.is_meta for layer in reference.layers for weight in layer.parameters())


@needs_torch
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("granite_bf16", "cpu"),
        ("granite_bf16", "mlx"),
        ("deepseek_v2", "cpu"),
        ("deepseek_v3_fp8", "cpu"),
        ("gpt_oss", "cpu"),
        ("mixtral", "mlx"),
        ("qwen3_5_moe", "cpu"),
    ],
)
def test_a_sound_model_passes(tiny_model, name, backend):
    assert_passes(verify(tiny_model(name), f"--backend={backend}"))


@needs_torch
def test_deepseek_v4_passes_through_both_compressions(tiny_model):
    assert_passes(verify(tiny_model("deepseek_v4"), "--backend=mlx", "--tokens=260"))


@needs_torch
@pytest.mark.parametrize("form", ["lossless", "4-bit"])
def test_a_pack_passes(tiny_model, tmp_path, form):
    pack(tiny_model("granite_bf16"), tmp_path / "pack", form)
    assert_passes(verify(tmp_path / "pack"))


@needs_torch
def test_mlx_conversions_pass(tmp_path):
    cases = [("deepseek_v3", "mixed"), ("qwen3_5_moe", "mxfp4"), ("gpt_oss", 8), ("olmoe", "mxfp8")]
    for conversion in tiny_mlx.convert(tmp_path, cases).values():
        assert_passes(verify(conversion.folder, "--backend=mlx"))


@needs_torch
@pytest.mark.parametrize("name", ["deepseek_v2", "granite_bf16"])
class TestFaults:
    def test_two_swapped_experts(self, tiny_model, monkeypatch, name):
        def run(self, step, x, indices, residual, original=StreamingMoE.run):
            if self.is_last:
                (chosen,) = self._trunk.to_numpy(indices)
                indices = self._trunk.array(np.where(chosen < 2, 1 - chosen.astype(int), chosen))
            return original(self, step, x, indices, residual)

        monkeypatch.setattr(StreamingMoE, "run", run)
        found = failures(verify(tiny_model(name)))
        assert found["routed experts"] == "2"
        assert not found.keys() & {"attention", "experts chosen"}

    def test_one_read_from_a_wrong_slot(self, tiny_model, monkeypatch, name):
        earlier = []

        def bind(self, device, block, original=PoolClient._bind):
            earlier.append(original(self, device, block))
            return earlier[-2 if len(earlier) == 5 else -1]

        monkeypatch.setattr(PoolClient, "_bind", bind)
        found = failures(verify(tiny_model(name)))
        assert found["routed experts"] == ("1" if name == "deepseek_v2" else "0")
        assert "attention" not in found

    def test_a_wrong_rope_scale(self, tiny_model, monkeypatch, name):
        def build_model(config, code, original=loader.build_model):
            scaling = config["rope_scaling"]
            model = original(config | {"rope_scaling": scaling and scaling | {"factor": 32}}, code)
            for layer in model.layers:
                layer.self_attn.rope.scale = 0.95  # which plain RoPE uses, and YaRN does not
            return model

        monkeypatch.setattr(loader, "build_model", build_model)
        result = verify(tiny_model(name))
        assert "routed experts" not in failures(result)
        assert "'attention' of layer 0" in result.stdout


@needs_torch
def test_code_that_a_checkpoint_names_is_never_run(tmp_path):
    folder = tiny.build("deepseek_v2", tmp_path)
    for file in ("configuration_deepseek.py", "modeling_deepseek.py"):
        (folder / file).write_text("raise SystemExit('ran')")
    assert_passes(verify(folder))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "kimi_vl"}))
    assert "has no kimi_vl model" in verify(folder).stderr


@needs_torch
def test_a_short_text_is_refused(tiny_model, tmp_path):
    (tmp_path / "text").write_text("Too short.")
    result = verify(tiny_model("granite"), f"--text={tmp_path / 'text'}")
    assert result.exit_code == 1 and "Use a longer --text" in result.stderr


def test_without_torch_it_says_what_to_install(tiny_model, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    result = verify(tiny_model("granite"))
    assert result.exit_code == 1 and "`verify` extra" in result.stderr
