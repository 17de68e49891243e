"""A real daemon under stand-ins for launchd and systemd."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import support.terminal
from pyrite.client import Client, PyriteError
from pyrite.shared.service import control
from pyrite.shared.service.home import Home
from pyrite.shared.service.managers import Launchd, Systemd

FAKE = Path(support.terminal.__file__).with_name("fake_manager.py")
AWKWARD = "my 模型 100%h $HOME 'a' \"b\""


@pytest.fixture(params=[Launchd, Systemd])
def home(request, tmp_path, monkeypatch):
    for program in ("launchctl", "systemctl"):
        command = shlex.join([sys.executable, "-IS", str(FAKE), str(tmp_path)])
        (tmp_path / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tmp_path / program).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(control, "manager_for", request.param)
    home = Home(tmp_path.resolve() / AWKWARD)
    yield home
    control.stop(home)


def test_an_installed_service_goes_through_its_manager(home, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("granite_bf16"), tmp_path / f"{AWKWARD} model")
    client, managed_pid = Client(home), tmp_path / "pid"
    definition = control.install(home, model=str(model), memory=None, port=0, host="127.0.0.1")
    assert client.status().daemon_pid == int(managed_pid.read_text())
    assert client.status().model == str(model.resolve())
    assert client.stop()
    assert not managed_pid.exists()

    before = definition.read_bytes()
    with pytest.raises(PyriteError, match="below this model's minimum"):
        client.start(memory="1MB")
    assert definition.read_bytes() == before

    assert client.switch(memory="700MB").daemon_pid == int(managed_pid.read_text())
    assert b"--memory=700000000" in definition.read_bytes()

    assert control.uninstall(home)
    assert not definition.exists()
    assert not support.terminal.processes_of(home)
    assert not control.uninstall(home)


def test_a_manager_that_refuses_leaves_nothing_installed(home, tiny_model, tmp_path):
    for program in ("launchctl", "systemctl"):
        (tmp_path / program).write_text("#!/bin/sh\necho No session >&2\nexit 1\n")
    with pytest.raises(PyriteError, match="No session"):
        control.install(home, model=str(tiny_model("granite_bf16")))
    assert control.installed(home) is None
