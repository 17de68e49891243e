import errno
import json
import os
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

from pyrite.shared.checkpoint.folder import Checkpoint
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import format_size, parse_size
from pyrite.shared.spec.model import ModelSpec
from support import tiny
from support.headers import rewrite_header
from support.tiny_others import config_of

WEIGHT = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny.build("granite", tmp_path)


def test_tensors_read_as_the_safetensors_library_reads_them(folder):
    expected, tensors = load_file(folder / "model.safetensors"), Checkpoint(folder).tensors
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.read(), expected[name])


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(folder, keep):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(PyriteError, match=r"model\.safetensors is truncated or damaged"):
        Index(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry.update(data_offsets=[n + 10**9 for n in entry["data_offsets"]]),
        lambda entry: entry.update(data_offsets=[-8, entry["data_offsets"][1]]),
        lambda entry: entry.update(shape=[10**6, 10**6]),
        lambda entry: entry.update(dtype="F4"),
        lambda entry: entry.update(dtype="I32"),
    ],
)
def test_a_header_that_lies_is_refused(folder, change):
    rewrite_header(folder / "model.safetensors", lambda header: change(header[WEIGHT]))
    with pytest.raises(PyriteError):
        Index(folder)


def test_random_damage_to_a_header_is_an_error_or_stays_inside_the_file(folder):
    file, rng = folder / "model.safetensors", random.Random(0)
    data = file.read_bytes()
    refused = 0
    for _ in range(300):
        with file.open("r+b") as stream:
            stream.seek(at := rng.randrange(8 + int.from_bytes(data[:8], "little")))
            stream.write(bytes([rng.choice(b'0123456789-",]x\xff')]))
            stream.flush()
            try:
                tensors = Index(folder).checkpoint.tensors.values()
                assert all(0 < t.offset <= t.offset + t.nbytes <= len(data) for t in tensors)
            except PyriteError:
                refused += 1
            stream.seek(at)
            stream.write(data[at : at + 1])
    assert refused > 150


def test_a_config_with_a_byte_order_mark_reads_the_same(folder):
    expected = Checkpoint(folder).config
    text = json.dumps(expected, indent=2).replace("\n", "\r\n")
    (folder / "config.json").write_text(text, encoding="utf-8-sig")
    assert Checkpoint(folder).config == expected


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux can refuse direct reads")
def test_a_file_system_without_direct_reads_still_works(folder, monkeypatch):
    real_open, (file,) = os.open, Checkpoint(folder).files

    def refuse_direct(path, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    monkeypatch.setattr(os, "open", refuse_direct)
    file.read_into(memoryview(data := bytearray(4096)), 0, direct=True)
    assert data == file.path.read_bytes()[:4096] and not file.direct


@pytest.mark.parametrize(
    "config, names, cause",
    [
        ({"model_type": "llama"}, None, "is dense"),
        ({"model_type": "../os", "num_experts": 8}, None, "names no model_type"),
        ({"model_type": "unheard_of", "num_experts": 8}, None, "Neither Pyrite nor mlx-lm"),
        (
            {
                "model_type": "olmoe",
                "num_experts": 8,
                "quantization_config": {"quant_method": "awq"},
            },
            None,
            "no kernels for awq",
        ),
        (config_of("llama4"), ["a.experts.gate_up_proj"], "MLX conversion"),
    ],
)
def test_unsupported_models_are_refused_with_what_is_missing(config, names, cause):
    with pytest.raises(PyriteError, match=cause):
        ModelSpec(config).check_experts(names)


def test_sizes():
    sizes = [parse_size(text) for text in ("5GB", "2560MiB", " 1.5 gb ", "123")]
    assert sizes == [5_000_000_000, 2560 << 20, 1_500_000_000, 123]
    for count in np.geomspace(1, 1e13, 200):
        assert parse_size(format_size(int(count))) == pytest.approx(int(count), rel=0.006)
    for text in ("", "-1GB", "1,5GB", "five", "5 apples"):
        with pytest.raises(PyriteError, match="is not a size"):
            parse_size(text)
