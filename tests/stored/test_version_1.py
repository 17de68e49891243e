"""What users stored with format version 1 (commit c9cc6f8) opens whole.

The archives hold what that code wrote. Never remake them: a new format gets archives of its own.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pyrite.client.terminal.saved import SavedChat
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.events import Delta
from pyrite.shared.requests import ToolCall, Turn
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import load_settings
from pyrite.tools.cli import main
from pyrite.worker.kv.prefix_files import PrefixFiles
from support import tiny
from support.running import GRANITE, embedded, greedy, running_first, service
from support.tiny_cases import QWEN3_5_TEXT

TOKENS = [6 + n * n % 311 for n in range(270)]
# Hot lists and KV caches are named for the inodes and times of the model's files, which no
# archive can keep. So they were written, and are read here, with this in every process.
SAME_STAMPS = """
from pyrite.shared.checkpoint import tensors
tensors._stamp = lambda stat: (1, stat.st_size, 2)
"""


@pytest.fixture
def stored(tmp_path):
    for name in ("packs-1.tar.gz", "state-1.tar.gz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
            archive.extractall(tmp_path)
    return tmp_path


def answers(stored):
    return json.loads((stored / "answers.json").read_text())


@pytest.mark.parametrize("backend", ["cpu", "mlx"])
@pytest.mark.parametrize("form", ["lossless", "4-bit"])
def test_a_pack(stored, form, backend):
    with embedded(stored / form, backend) as (runtime, _):
        logits = runtime.forward(list(range(6, 18)), runtime.new_cache(), logits=12)
    expected = np.load(stored / f"{form}.npy")
    # Processors and back ends round activations differently.
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


def test_a_chat(stored):
    assert SavedChat.load(Home(stored / "home"), "0a1b2c3d").turns == [
        Turn("system", "Be brief."),
        Turn("user", "Ça va? 日本"),
        Turn("assistant", "", "Look first.", [ToolCall("call_1", "ls", '{"path": "."}')]),
        Turn("tool", "a.py", tool_call_id="call_1"),
        Turn("assistant", "Oui."),
    ]


def test_every_setting_and_the_last_start(stored):
    home = Home(stored / "home")
    expected = dict(
        model=str(home.root / "lossless"), memory=900_000_000, context=512, workers=1,
        backend="cpu", host="127.0.0.1", port=0, api_key="sample", prefix_cache=50_000_000,
        allowed_hosts=("pyrite.test",), allowed_origins=("https://editor.test",),
    )  # fmt: skip
    settings = load_settings(home)
    assert {key: getattr(settings, key) for key in expected} == expected
    home.settings.unlink()
    settings = load_settings(home)
    assert (settings.model, settings.memory) == (GRANITE, 1_500_000_000)


def test_a_service_takes_up_the_hot_list_and_the_kv_cache(stored):
    file = Index(stored / "lossless").checkpoint.files[0]
    stat = file.path.stat()
    assert file.stamp == (stat.st_ino, stat.st_size, stat.st_mtime_ns)  # which the patch hides
    env = running_first(SAME_STAMPS, stored)
    with service(stored / "lossless", root=stored / "home", env=env) as running:
        assert np.abs(running.status(heat=True).heat).tolist() == [[1, 1]]
        *events, done = running.ask(greedy(TOKENS, 4))
    assert done.cached_tokens == len(TOKENS) - 1
    chosen = [each.chosen for e in events if isinstance(e, Delta) for each in e.logprobs]
    expected = answers(stored)
    assert [each.token for each in chosen] == expected["tokens"]
    assert [each.logprob for each in chosen] == pytest.approx(expected["logprobs"], abs=0.03)


def test_a_kv_cache_with_recurrent_state(stored):
    small = QWEN3_5_TEXT | dict(
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
        full_attention_interval=2, num_key_value_heads=1, linear_num_value_heads=2,
    )  # fmt: skip
    with embedded(tiny.build("qwen3_5_moe", stored / "model", text_config=small)) as (runtime, _):
        cache = runtime.new_cache()
        PrefixFiles(stored / "recurrent", "sample", 10**9, runtime.trunk).extend(cache, TOKENS)
        assert cache.tokens == TOKENS[:64]
        cold = runtime.forward(TOKENS[:65], runtime.new_cache(), phase="decode")
        np.testing.assert_allclose(runtime.forward(TOKENS[64:65], cache), cold, atol=1e-4)


def test_a_routing_trace(stored):
    options = ["--trace", stored / "trace.npz", "--disk=1MB", "--memory=900MB", "--json"]
    result = CliRunner().invoke(main, map(str, ["simulate", stored / "lossless", *options]))
    (now,), (then,) = (
        each["budgets"] for each in (json.loads(result.stdout), answers(stored)["simulate"])
    )
    assert now["pyrite"] == pytest.approx(then["pyrite"])
