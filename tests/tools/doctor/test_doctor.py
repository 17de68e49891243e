import json
import re
import shutil

import pytest
from click.testing import CliRunner

from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.sizes import MiB, parse_size
from pyrite.tools import bandwidth
from pyrite.tools.cli import main
from pyrite.tools.doctor import sketch
from pyrite.tools.doctor.forecast import Machine, forecast
from pyrite.tools.lab.checkpoints import DEEPSEEK_V2_LITE
from pyrite.tools.pack.packer import pack
from support import tiny
from support.running import planner_for

MACHINE = Machine("cpu", True, disk_bytes_s=4.5e9, memory_bytes_s=100e9)


def doctor(*arguments):
    return CliRunner().invoke(main, ["doctor", *map(str, arguments)])


def sizes(index):
    expert = sum(matrix.nbytes for matrix in index.first_expert.values())
    planner = Planner(index, "cpu")
    return expert, sum(m.nbytes for m in index.trunk.values()), planner.minimum(), planner.maximum()


def resident(index):
    """The routers and the like, which are much of the smallest budget in a large model."""
    names = r"\.(gate|router|hc_ffn_fn)$"
    return sum(m.rows * m.cols for path, m in index.trunk.items() if re.search(names, path))


@pytest.mark.parametrize("name", tiny.NAMES)
def test_a_config_alone_gives_the_sizes_of_its_checkpoint(tiny_model, tmp_path, name):
    real = Index(tiny_model(name))
    sketched = sketch.from_config(real.checkpoint.config, tmp_path / "sketch")
    assert sizes(sketched) == pytest.approx(sizes(real), rel=0.03)
    assert resident(sketched) == pytest.approx(resident(real), rel=0.03)


@pytest.mark.parametrize("form", ["lossless", "8-bit", "4-bit"])
def test_a_sketch_of_a_pack_has_the_sizes_of_the_pack(tiny_model, tmp_path, form):
    source = tiny_model("granite_bf16")
    pack(source, tmp_path / "pack", form)
    sketched = sketch.of_pack(Index(source), form, tmp_path / "sketch")
    assert sizes(sketched) == pytest.approx(sizes(Index(tmp_path / "pack")), rel=0.03)


def test_the_forecast_for_deepseek_v2_lite():
    plain, lossless, eight, four = forecast(DEEPSEEK_V2_LITE, None, MACHINE, 5 * 10**9)
    assert plain.disk == pytest.approx(31.4e9, rel=0.002)  # as published
    assert plain.tok_s < lossless.tok_s < eight.tok_s < four.tok_s
    # A token uses 156 experts of 17.3 MB, and this budget holds few of the 1,664.
    assert plain.tok_s == pytest.approx(4.5e9 / (156 * 17.3e6), rel=0.1)
    assert plain.smallest < 2e9 < 5e9 < plain.recommended < 8e9


def test_it_reports_on_the_machine_and_a_model_that_is_only_a_config(tmp_path, monkeypatch):
    monkeypatch.setattr(bandwidth, "SAMPLE_BYTES", 16 * MiB)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "not" / "yet"))
    model = tiny.build("granite_bf16", tmp_path / "model")
    shutil.move(model / "model.safetensors", model / "elsewhere")
    result = doctor(model, "--memory=1MB")
    assert result.exit_code == 0, result.output
    for label in ("Back end", "Zero-copy", "Disk", "Direct I/O", "pack --lossless", "too small"):
        assert label in result.stdout
    assert list(tmp_path.iterdir()) == [model]

    shutil.move(model / "elsewhere", model / "model.safetensors")
    (row,) = (line for line in doctor(model).stdout.splitlines() if line.startswith("as it is"))
    smallest, planner = parse_size(row.split()[4]), planner_for(model)
    assert planner.plan(smallest).memory < 1.02 * planner.minimum()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "llama", "num_experts": 0}, "dense"),
        ({"model_type": "dbrx"}, "cannot run"),
        ({"text_config": 3}, "text_config in config.json"),
        ({"quantization_config": "fp8"}, "quantization_config in config.json"),
        ({"quantization": None, "quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, change, cause):
    config = {"model_type": "olmoe", "num_experts": 8} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = doctor(tmp_path)
    assert result.exit_code == 1 and cause in result.stderr and not result.stdout
