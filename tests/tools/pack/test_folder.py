"""The command: interrupted, repeated, and pointed at the wrong place."""

import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.tools.cli import main
from pyrite.tools.pack.packer import pack

KILL_MIDWAY = """
import os, signal, sys
from pathlib import Path
from pyrite.tools.pack.packer import pack

def report(done, total):
    if done > 0.6 * total:
        os.kill(os.getpid(), signal.SIGKILL)

pack(Path(sys.argv[1]), Path(sys.argv[2]), "lossless", report)
"""


@pytest.fixture
def source(tiny_model):
    return tiny_model("granite_bf16")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def run(*arguments):
    return CliRunner().invoke(main, ["pack", *map(str, arguments)])


def assert_refused(result, message):
    assert result.exit_code == 1 and message in result.stderr.splitlines()[-1]


def interrupt(source, out):
    def report(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack(source, out, "plain", report)


def test_the_command_leaves_its_source_alone(source, tmp_path):
    def state():
        return contents(source), [p.stat().st_mtime_ns for p in (source, *source.iterdir())]

    before, result = state(), run(source, tmp_path / "new" / "my pack", "--bits", "4")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "100%" in result.stderr and "switch" in result.stderr
    assert f"--model '{tmp_path}/new/my pack'" in result.stderr
    assert Index(tmp_path / "new" / "my pack").first_expert["down"].format.bits == 4
    assert state() == before


def test_resuming_after_sigkill_gives_the_same_bytes(source, tiny_pack, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILL_MIDWAY, source, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("*.safetensors"))
    with pytest.raises(PyriteError, match="unfinished pack"):
        Index(tmp_path)
    written = (tmp_path / "model-experts-000.safetensors.part").stat().st_mtime_ns
    assert run(source, tmp_path, "--lossless").exit_code == 0
    assert contents(tmp_path) == contents(tiny_pack("granite_bf16", "lossless"))
    assert (tmp_path / "model-experts-000.safetensors").stat().st_mtime_ns == written


def test_resuming_mends_lost_shards_and_half_done_renames(source, tiny_pack, tmp_path):
    interrupt(source, tmp_path)
    (tmp_path / "model-base.safetensors.part").rename(tmp_path / "model-base.safetensors")
    (tmp_path / "model-experts-000.safetensors.part").unlink()
    os.truncate(tmp_path / "model-experts-001.safetensors.part", 20000)
    assert run(source, tmp_path).exit_code == 0
    assert contents(tmp_path) == contents(tiny_pack("granite_bf16", "plain"))


def test_only_the_same_job_resumes(source, tmp_path):
    source, out = shutil.copytree(source, tmp_path / "source"), tmp_path / "out"
    interrupt(source, out)
    before = contents(out)
    assert_refused(run(source, out, "--bits", "8"), "unfinished plain pack")
    os.utime(source / "model.safetensors", (0, 0))
    assert_refused(run(source, out), "unfinished plain pack")
    assert contents(out) == before


def test_nothing_is_overwritten(source, tiny_pack, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    assert_refused(run(source, tmp_path), "is not empty")
    assert_refused(run(source, tmp_path / "config.json"), "is a file")
    assert_refused(run(source, source), "within the model's own folder")
    assert_refused(run(source, tmp_path / "link" / "pack"), "within the model's own folder")
    assert_refused(run(source, tiny_pack("granite_bf16", "plain")), "already holds a pack")
    assert (tmp_path / "config.json").read_text() == "mine"


def test_one_run_at_a_time(source, tmp_path):
    fcntl.flock(fd := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    assert_refused(run(source, tmp_path), "Another run")
    os.close(fd)


def test_free_disk_is_checked_first(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    assert_refused(run(source, tmp_path), "has 1MB free")
    assert contents(tmp_path) == {}


def test_a_failed_write_is_explained_and_can_be_resumed(source, tiny_pack, tmp_path):
    expected = contents(tiny_pack("granite_bf16", "plain"))
    limit = resource.RLIMIT_FSIZE, (700_000, 700_000)
    command = [sys.executable, "-c", "from pyrite.tools.cli import main; main()", "pack"]
    failed = subprocess.run(
        [*command, source, tmp_path],
        preexec_fn=lambda: resource.setrlimit(*limit),
        capture_output=True,
        text=True,
    )
    assert failed.returncode == 1 and "File too large. Fix that, then repeat" in failed.stderr
    assert run(source, tmp_path).exit_code == 0
    assert contents(tmp_path) == expected


@pytest.mark.parametrize("options", [["--bits", "4", "--lossless"], ["--bits", "3"]])
def test_wrong_options(source, tmp_path, options):
    assert run(source, tmp_path, *options).exit_code == 2
    assert contents(tmp_path) == {}


def test_ctrl_c_says_how_to_go_on_and_ends_a_loop_of_the_shell(source, tmp_path):
    script = (
        "import shutil, signal; from pyrite.tools.cli import main; "
        "shutil.disk_usage = lambda _: signal.default_int_handler(0, None); main()"
    )
    command = [sys.executable, "-c", script, "pack", source, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == -signal.SIGINT and "Repeat the command" in done.stderr
