import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pyrite.shared.checkpoint.hub import (
    canonical_name,
    downloaded_models,
    fetch_config,
    fetch_model,
)
from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.command import ModelName
from support import mock_hub, tiny

# The library reads its environment once, so each download gets a process of its own.
FETCH = """
import sys
from pyrite.shared import errors
from pyrite.shared.checkpoint import hub
for name in sys.argv[1:]:
    try:
        print(hub.fetch_model(name), "huggingface_hub" in sys.modules)
    except errors.PyriteError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    model = tiny.build("mixtral", tmp_path / "moe")
    (model / "original").mkdir()
    for extra in ("modeling.py", "pytorch_model.bin", "other.safetensors", "original/config.json"):
        (model / extra).write_text("unwanted")
    dense = tiny.build("mixtral", tmp_path / "dense")
    (dense / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (tmp_path / "gguf").mkdir()
    with mock_hub.serve({f"org/{n}": tmp_path / n for n in ("moe", "dense", "gguf")}) as server:
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGINGFACE"))}
        env |= {"HF_HOME": str(tmp_path / "cache"), "HF_ENDPOINT": server.url, "NO_PROXY": "*"}

        def fetch(*names, **more):
            command = [sys.executable, "-c", FETCH, *names]
            done = subprocess.run(command, env=env | more, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout.splitlines()

        server.fetch = fetch
        yield server


def test_downloads_only_what_is_needed_and_only_once(hub, tmp_path):
    folder = Path(hub.fetch("org/moe")[0].removesuffix(" True"))
    wanted = {
        p.name
        for p in (tmp_path / "moe").iterdir()
        if p.is_file() and p.read_bytes() != b"unwanted"
    }
    assert {path.name for path in folder.iterdir()} == wanted
    assert hub.fetch("org/moe") == [f"{folder} False"]

    shard = min(folder.glob("*.safetensors"))
    shard.resolve().unlink()
    shard.unlink()
    hub.downloads.clear()
    hub.fetch("org/moe")
    assert hub.downloads == [shard.name]


def test_only_whole_models_that_can_run_are_offered(hub, tmp_path, monkeypatch):
    folder = Path(hub.fetch("org/moe", "org/dense")[0].removesuffix(" True"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache" / "hub"))
    typed = ModelName().shell_complete
    assert [item.value for item in typed(None, None, "")] == ["org/moe"]
    assert [item.type for item in typed(None, None, "./")] == ["dir"]
    with pytest.raises(PyriteError, match="as in org/moe"):
        canonical_name("MoE")
    min(folder.glob("*.safetensors")).unlink()
    assert downloaded_models() == []


def test_refuses_before_downloading_weights(hub):
    hub.claimed_size = 10**18
    lines = hub.fetch("org/dense", "org/moe", "org/typo", "org/gated", "org/gguf")
    causes = ("dense", "of disk", "Check the spelling", "is gated", "no config.json")
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 5
    assert not [file for file in hub.downloads if file.endswith(".safetensors")]


def test_offline(hub):
    [line] = hub.fetch("org/moe", HF_HUB_OFFLINE="1")
    assert "offline" in line


def test_a_folder_has_one_name(tmp_path, monkeypatch):
    model = tiny.build("granite", tmp_path / "org" / "model").resolve()
    (tmp_path / "link").symlink_to(model)
    monkeypatch.chdir(tmp_path)
    assert {canonical_name(name) for name in ("org/model", "./org/model/", "link")} == {str(model)}
    assert canonical_name("org/other") == "org/other"
    assert fetch_model("link") == model
    assert fetch_config("link")["model_type"] == "granitemoe"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("./typo", "no folder"), ("", "no folder"), ("file", "is a file"), (".", "no config.json")],
)
def test_bad_paths(name, cause, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PyriteError, match=cause):
        fetch_model(name)
