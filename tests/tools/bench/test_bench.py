import json
import os
import subprocess

import psutil
import pytest

from pyrite.shared.errors import PyriteError
from pyrite.tools.bench.children import TOOLS
from pyrite.tools.bench.cli import describe
from pyrite.tools.passages import passages


@pytest.fixture
def bench(tiny_model, tmp_path):
    """Runs the command, and checks that it leaves no file and no process behind."""

    def run(*options):
        command = [*TOOLS, "bench", tiny_model("granite_bf16"), "--json", "--prefill=80", *options]
        env = os.environ | {"TMPDIR": str(tmp_path)}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        homes = [
            (p.info["environ"] or {}).get("PYRITE_HOME") for p in psutil.process_iter(["environ"])
        ]
        assert not list(tmp_path.glob("pyrite-*"))
        assert not any(str(tmp_path) in home for home in homes if home)
        return result

    return run


@pytest.mark.parametrize("option", ["--mode=feed", "--mode=http", "--clients=3"])
def test_decode_is_measured(bench, option):
    result = bench(option, "--decode=100")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    assert min(figures[key] for key in ("prefill_tok_s", "decode_tok_s", "disk_bytes_s")) > 0
    assert (figures["hit_rate"], figures["decode_bytes_per_token"]) == (1, 0)  # it all fits
    assert figures["peak_bytes"] > 10**7
    assert "Decode" in describe(figures)


def test_a_prefix_is_timed_across_a_restart(bench):
    result = bench("--mode=prefix")
    assert result.returncode == 0, result.stderr
    assert "After a restart" in describe(json.loads(result.stdout))


def test_a_short_text_is_one_line(bench, tmp_path):
    (tmp_path / "text").write_text("too short")
    result = bench("--text", tmp_path / "text")
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "longer --text" in result.stderr


def test_text_is_read_as_users_save_it(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("\ufeffone\r\ntwo\r\n".encode())
    assert passages(path, 2, 10) == ["one\n", "two\n"]
    path.write_text("one", encoding="utf-16")
    with pytest.raises(PyriteError, match="UTF-8"):
        passages(path, 1, 10)


def test_the_default_text_is_long_enough(granite):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(granite / "tokenizer.json"))
    texts = passages(None, 8, 8192 + 128)
    assert len(set(texts)) == 8
    assert len(tokenizer.encode(passages(None, 1, 8192 + 128)[0])) > 8192 + 128
