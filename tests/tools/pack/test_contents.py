"""What a pack holds, read back by the safetensors library and by the index."""

import json
import shutil

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import xxhash
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file

from pyrite.shared.checkpoint.blocks import expert_blocks
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.tools.pack import pieces
from pyrite.tools.pack.packer import pack
from pyrite.worker.backends.cpu.kernels import dequantize
from support import tiny

BF16 = ml_dtypes.bfloat16
FORMS = ("plain", "lossless", "8-bit", "4-bit")
EXPERT = "model.layers.1.block_sparse_moe.experts.5"
STACK = "model.layers.1.block_sparse_moe.input_linear.weight"


def matrices(folder):
    index = Index(folder)
    return index.matrices | {
        (layer, number, name): stored
        for layer, experts in index.experts.items()
        for number, expert in enumerate(experts)
        for name, stored in expert.items()
    }


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_bits(source, out):
    before, after = matrices(source), matrices(out)
    assert before.keys() == after.keys()
    for key, stored in before.items():
        assert dequantize(after[key].read()).tobytes() == dequantize(stored.read()).tobytes(), key


def changed_granite(folder, change, **config):
    file = tiny.build("granite_bf16", folder, num_hidden_layers=2, **config) / "model.safetensors"
    change(tensors := {name: array.copy() for name, array in load_file(file).items()})
    save_file(tensors, file)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_safetensors_reads_it_and_the_checksums_hold(tiny_pack, form):
    out = tiny_pack("granite_bf16", form)
    found, shard_of = {}, {}
    for shard in out.glob("*.safetensors"):
        for name, tensor in deserialize(shard.read_bytes()):
            if not name.startswith("padding."):
                found[name], shard_of[name] = xxhash.xxh3_64_intdigest(tensor["data"]), shard.name
    assert json.loads((out / "pyrite-pack.json").read_text())["checksums"] == found
    assert json.loads((out / "model.safetensors.index.json").read_text())["weight_map"] == shard_of
    assert {"tokenizer.json", "tokenizer_config.json", "config.json"} < contents(out).keys()


@pytest.mark.parametrize("form", FORMS)
def test_each_expert_is_one_aligned_read(tiny_pack, form):
    for block in expert_blocks(Index(tiny_pack("granite_bf16", form))):
        layout = block.layout(64)
        (run,) = layout.runs
        assert (run.offset % 16384, run.shift, min(layout.places.values())) == (0, 0, 0)


@pytest.mark.parametrize("bits", [4, 8])
def test_mlx_decodes_an_expert(tiny_model, tiny_pack, bits):
    out = tiny_pack("granite_bf16", f"{bits}-bit")
    settings = json.loads((out / "config.json").read_text())["quantization"]
    assert (settings["bits"], settings["group_size"], settings["mode"]) == (bits, 64, "affine")
    with safe_open(out / "model-experts-001.safetensors", "np") as file:
        roles = ("weight", "scales", "biases")
        arrays = [mx.array(file.get_tensor(f"{EXPERT}.gate_up_proj.{role}")) for role in roles]
    decoded = np.array(mx.dequantize(*arrays, bits=bits).astype(mx.float32))
    source = load_file(tiny_model("granite_bf16") / "model.safetensors")[STACK][5].astype("f4")
    assert np.linalg.norm(decoded - source) < 2 / 2**bits * np.linalg.norm(source)


@pytest.mark.parametrize("name", ["deepseek_v3_fp8", "deepseek_v4", "gpt_oss", "qwen3_5_moe"])
def test_a_plain_pack_keeps_every_format(tiny_model, tiny_pack, name):
    assert_same_bits(tiny_model(name), tiny_pack(name, "plain"))


def test_routers_vectors_and_a_separate_embedding_stay_exact(tiny_model, tiny_pack):
    source, out = Index(tiny_model("qwen3_5_moe")), Index(tiny_pack("qwen3_5_moe", "4-bit"))
    exact = {
        path.rpartition(".")[2] for path, m in out.matrices.items() if m.format.kind == "dense"
    }
    assert exact == {"gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "embed_tokens"}
    assert source.vectors.keys() == out.vectors.keys()
    for name, tensor in source.vectors.items():
        np.testing.assert_array_equal(out.vectors[name].read(), tensor.read(), strict=True)


def test_lossless_keeps_every_value_and_copies_what_does_not_compress(tmp_path, monkeypatch):
    def change(tensors):
        everything = np.random.default_rng(0).permutation(65536).astype(np.uint16).view(BF16)
        tensors[STACK][:, :32] = everything.reshape(16, 32, 128)
        tensors[STACK][5] = everything[:16384].reshape(128, 128)
        tensors[STACK][6, 32:] = 0
        tensors[STACK.replace("input", "output")][7] = 1  # no escapes at all

    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 5000)
    source = changed_granite(tmp_path / "source", change)
    pack(source, tmp_path / "out", "lossless")
    assert_same_bits(source, tmp_path / "out")
    kinds = [expert["gate_up"].format.kind for expert in Index(tmp_path / "out").experts[1]]
    assert kinds == ["lossless"] * 5 + ["dense"] + ["lossless"] * 10
    assert deserialize((tmp_path / "out/model-experts-001.safetensors").read_bytes())


@pytest.mark.parametrize("form", FORMS)
def test_the_size_of_pieces_changes_no_byte(tiny_model, tiny_pack, tmp_path, monkeypatch, form):
    expected = contents(tiny_pack("granite_bf16", form))
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 7001)
    pack(tiny_model("granite_bf16"), tmp_path, form)
    assert contents(tmp_path) == expected


@pytest.mark.parametrize(("form", "kind"), [("lossless", "lossless"), ("4-bit", "affine")])
def test_a_width_that_does_not_fit_stays_dense(tmp_path, form, kind):
    pack(changed_granite(tmp_path / "source", id, intermediate_size=40), tmp_path / "out", form)
    expert = Index(tmp_path / "out").first_expert
    assert (expert["gate_up"].format.kind, expert["down"].format.kind) == (kind, "dense")


def test_a_lossless_pack_can_stand_in_for_its_source(tiny_pack, tmp_path):
    source = shutil.copytree(tiny_pack("granite_bf16", "lossless"), tmp_path / "source")
    pack(source, tmp_path / "out", "4-bit")
    assert_same_bits(tiny_pack("granite_bf16", "4-bit"), tmp_path / "out")

    tensor = Index(source).experts[1][5]["down"].tensors["codes"]
    data = bytearray(tensor.file.path.read_bytes())
    data[tensor.offset] ^= 1
    tensor.file.path.write_bytes(data)
    with pytest.raises(PyriteError, match=f"{EXPERT}.down_proj.codes .* is damaged"):
        pack(source, tmp_path / "again", "4-bit")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_not_quantized(tmp_path, value):
    source = changed_granite(tmp_path / "source", lambda t: t[STACK][5, 3].fill(value))
    with pytest.raises(PyriteError, match=f"{EXPERT}.gate_up_proj .* not finite"):
        pack(source, tmp_path / "out", "8-bit")


def test_flags_that_cannot_help_are_refused(tiny_model, tiny_pack, tmp_path):
    with pytest.raises(PyriteError, match="are F16, which --lossless cannot"):
        pack(tiny_model("granite_f16"), tmp_path / "out", "lossless")
    with pytest.raises(PyriteError, match="are 8-bit, which --bits cannot"):
        pack(tiny_pack("granite_bf16", "8-bit"), tmp_path / "out", "4-bit")
    assert not (tmp_path / "out").exists()
