"""A real daemon under stand-ins for launchd and systemd."""

import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

import pytest

import support.terminal
from pyrite.client import Client, PyriteError
from pyrite.shared.service import control, managers
from pyrite.shared.service.home import Home
from pyrite.shared.service.managers import Launchd, Systemd

FAKE = Path(support.terminal.__file__).with_name("fake_manager.py")
AWKWARD = "my 模型 100%h $HOME 'a' \"b\""
launchd_only = pytest.mark.parametrize("home", [Launchd], indirect=True)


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


@launchd_only
def test_a_busy_launchd_is_tried_again_for_a_switch_and_its_rollback(home, tiny_model, tmp_path):
    control.install(home, model=str(tiny_model("granite_bf16")), port=0)
    (tmp_path / "busy").write_text("2")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(PyriteError) as caught:
        Client(home).switch(port=taken.getsockname()[1])
    assert "Cannot listen" in str(caught.value) and "running again" in str(caught.value)
    assert (tmp_path / "refusals").read_text() == "0"
    assert Client(home).status().daemon_pid == int((tmp_path / "pid").read_text())


@launchd_only
def test_a_launchd_that_stays_busy_is_given_up_on(home, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(managers, "BUSY_SECONDS", 0.5)
    (tmp_path / "refusals").write_text("1000")
    with pytest.raises(PyriteError, match="Bootstrap failed: 5"):
        control.install(home, model=str(tiny_model("granite_bf16")))
    assert control.installed(home) is None


@launchd_only
def test_an_agent_that_dies_before_it_logs_is_traced(home, tiny_model, monkeypatch):
    monkeypatch.setattr(control, "_command", lambda *_: [sys.executable, "-c", "import absent"])
    home.stderr.write_text("Error: An earlier start's.\n")
    with pytest.raises(PyriteError, match=r"ended while starting.*stderr\.log"):
        control.install(home, model=str(tiny_model("granite_bf16")))
    assert "absent" in home.stderr.read_text()


@launchd_only
@pytest.mark.parametrize(
    "owner, name, place, fix",
    [
        (sys, "prefix", "Downloads/pyrite/.venv", "uv tool install"),
        (sys, "prefix", "link/.venv", "uv tool install"),
        (sys, "base_prefix", "desktop/python", "a Python that is outside"),
        (managers, "__file__", "Documents/pyrite/shared/service/managers.py", "--editable"),
    ],
)
def test_an_install_from_a_guarded_folder_is_refused_before_anything_stops(
    home, tmp_path, monkeypatch, owner, name, place, fix
):
    (tmp_path / "link").symlink_to(tmp_path / "Documents")
    with monkeypatch.context() as patch, pytest.raises(PyriteError, match=fix):
        patch.setattr(owner, name, str(tmp_path / place))
        patch.setattr(control, "stop", lambda _: pytest.fail("It stopped the service."))
        control.install(home, model="never/fetched")
    assert control.installed(home) is None


@launchd_only
def test_a_home_is_refused_only_inside_a_guarded_folder(home, tmp_path):
    Launchd(Home(tmp_path / "Documents 2" / "Desktop")).check()
    with pytest.raises(PyriteError, match="Set PYRITE_HOME"):
        Launchd(Home(tmp_path / "Documents" / "pyrite")).check()
