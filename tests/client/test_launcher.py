"""The service's life, from the command line."""

import json
import os
import shutil
import signal
import socket
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from pyrite.client import Client, PyriteError, connection
from pyrite.shared.requests import Raw
from pyrite.shared.service import control
from pyrite.shared.service.home import Home
from support.terminal import client, processes_of, refused


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path.resolve() / "home")
    yield home
    control.stop(home)


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def status(home):
    return json.loads(client(home, "status", "--json").stdout)


def test_start_switch_stop_and_start_again(home, tiny_model, taken_port):
    first, second = tiny_model("granite_bf16"), tiny_model("granite")
    chat = ("chat", "--max-tokens=2", "hi")
    with ThreadPoolExecutor() as pool:
        both = [pool.submit(client, home, *chat, "--model", first, "--memory=700MB") for _ in "ab"]
    assert [done.result().returncode for done in both] == [0, 0]
    assert home.log.read_text().count("serving") == 1

    assert refused(client(home, *chat, "--model", second), f"switch --model {second}")
    assert refused(client(home, *chat, "--memory=800MB"), "switch --memory 800MB")
    pid = status(home)["daemon_pid"]
    assert refused(client(home, "switch", "--memory=1MB"), "below this model's minimum")
    assert status(home)["daemon_pid"] == pid
    busy = client(home, "switch", "--model", second, f"--port={taken_port}")
    assert refused(busy, "The old service is running again")
    assert status(home)["model"] == str(first)
    assert client(home, "switch", "--model", second).returncode == 0

    assert client(home, "stop").stderr == "Stopped.\n"
    assert not processes_of(home)
    assert refused(client(home, "status"), "not running")
    assert client(home, *chat).returncode == 0
    now = status(home)
    assert (now["model"], now["budget"]["total"]) == (str(second), 700_000_000)
    assert "Cannot listen" in client(home, "logs").stdout


def test_flags_come_back_and_what_has_no_effect_is_told(home, tiny_model, monkeypatch):
    client(home, "start", "--model", tiny_model("granite_bf16"), "--context=512")
    with monkeypatch.context() as shell:
        shell.setenv("PYRITE_API_KEY", "a-secret-key")
        assert "started without PYRITE_API_KEY" in client(home, "start").stderr
    home.settings.write_text('allowed_origins = ["*"]')
    assert refused(client(home, "switch"), "wildcard")
    assert status(home)["context"] == 512
    assert client(home, "stop").stderr == "Stopped.\n"
    assert refused(client(home, "start"), "wildcard")

    home.settings.unlink()
    assert refused(client(home, "start", "--memory=1MB"), "took --context 512 from the last")
    assert client(home, "start").returncode == 0
    assert status(home)["context"] == 512


def test_a_service_with_a_fault_is_never_called_ready(home, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("granite_bf16"), tmp_path / "model")
    Client(home).start(model=model, port=0)
    os.utime(model / "model.safetensors", (1, 1))
    assert refused(client(home, "start"), "truncated or replaced")
    for done in (client(home, "status"), client(home, "status", "--json")):
        assert done.returncode == 3 and "failing" in done.stdout
    assert Client(home).status().state == "failing"
    assert Client(home).switch().state == "ready"


def test_a_switch_that_cannot_go_back_gives_both_causes(home, tiny_model, tmp_path, taken_port):
    old = shutil.copytree(tiny_model("granite_bf16"), tmp_path / "old")
    Client(home).start(model=old, port=0)
    shutil.rmtree(old)
    with pytest.raises(PyriteError, match=r"Cannot listen .* did not start again .* no folder"):
        Client(home).switch(model=tiny_model("granite_bf16"), port=taken_port)


def test_an_interrupted_switch_says_that_nothing_runs(home, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(control, "_wait", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        Client(home).switch(model=tiny_model("granite_bf16"), port=0)
    assert "The service is stopped" in capsys.readouterr().err
    assert not processes_of(home)


def test_a_daemon_that_dies_before_it_logs_is_traced(home, tiny_model, monkeypatch):
    monkeypatch.setattr(control, "_command", lambda _: [sys.executable, "-c", "import absent"])
    with pytest.raises(PyriteError, match="ended while starting") as caught:
        Client(home).start(model=tiny_model("granite_bf16"))
    assert "absent" in Path(str(caught.value).partition("See ")[2][:-1]).read_text()


def test_bad_input_leaves_nothing_behind(home, tiny_model, tmp_path):
    model = tiny_model("granite_bf16")
    dense, cut = (shutil.copytree(model, tmp_path / name) for name in ("dense", "cut"))
    (dense / "config.json").write_text('{"model_type": "llama"}')
    os.truncate(cut / "model.safetensors", (cut / "model.safetensors").stat().st_size - 1)
    for arguments, cause in [
        ([], "Add --model"),
        (["--model", tmp_path / "typo"], "no folder"),
        (["--model", dense], "is dense"),
        (["--model", cut], "truncated"),
        (["--model", model, "--memory=1MB"], "minimum of"),
        (["--model", model, "--memory=lots"], "not a size"),
        (["--model", model, "--workers=0"], "--workers must be"),
    ]:
        assert refused(client(home, "chat", "hi", *arguments), cause)
    assert not processes_of(home)
    assert not home.last_start.exists()


def test_a_frozen_or_killed_daemon_never_hangs_a_client(home, tiny_model, monkeypatch):
    api = Client(home)
    pid = api.start(model=tiny_model("granite_bf16"), port=0).daemon_pid
    events = api.events(Raw("hi"), temperature=0)
    next(events)
    os.kill(pid, signal.SIGSTOP)
    monkeypatch.setattr(connection, "PATIENCE_SECONDS", 0.3)
    for call in (api.status, api.start):
        with pytest.raises(PyriteError, match="does not answer"):
            call()
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(PyriteError, match="went away"):
        list(events)


def test_a_start_for_a_prompt_that_is_too_long_leaves_nothing(home, tiny_model):
    options = "--model", tiny_model("granite_bf16"), "--context=64"
    assert refused(client(home, "chat", *options, "word " * 100), "too long")
    assert not processes_of(home)
    assert not home.last_start.exists()


def test_a_switch_from_another_shell_keeps_the_api_key(home, tiny_model, monkeypatch):
    with monkeypatch.context() as shell:
        shell.setenv("PYRITE_API_KEY", "a-secret-key")
        Client(home).start(model=tiny_model("granite_bf16"), port=0)
    url = Client(home).switch(memory="700MB").url
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{url}/v1/models")
    assert "PYRITE_API_KEY" not in os.environ
