import os
import plistlib
import shlex
import shutil
import subprocess

import pytest

from pyrite.shared.service.home import Home
from pyrite.shared.service.managers import Launchd, Systemd

AWKWARD = "/opt/my 模型/100%h $HOME ${X} 'a' \"b\" \\n <&> {c};"
COMMAND = [f"{AWKWARD}/python", "run", f"--model={AWKWARD}"]


def test_plist(tmp_path):
    manager = Launchd(Home(tmp_path))
    plist = plistlib.loads(manager.define(COMMAND, {"PYRITE_HOME": AWKWARD}))
    assert plist["ProgramArguments"] == COMMAND
    assert plist["EnvironmentVariables"] == {"PYRITE_HOME": AWKWARD}
    assert plist["Label"] == manager.path.stem
    assert plist["ProcessType"] == "Interactive"
    assert plist["KeepAlive"] == {"SuccessfulExit": False}


def test_each_home_has_its_own_service(tmp_path):
    assert Systemd(Home(tmp_path / "a")).path != Systemd(Home(tmp_path / "b")).path


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_reads_back_what_was_written(tmp_path):
    unit = tmp_path / "pyrite.service"
    unit.write_bytes(Systemd(Home(tmp_path)).define(COMMAND, {"PYRITE_HOME": AWKWARD}))

    def verify(level):
        env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": level}
        command = ["systemd-analyze", "--user", "verify", str(unit)]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    assert "pyrite.service" not in verify("info").stderr
    parsed = [line.strip().partition(": ") for line in verify("debug").stdout.splitlines()]
    fields = {name: value for name, _, value in parsed}
    assert fields["Environment"] == f"PYRITE_HOME={AWKWARD}"
    words = [word.replace("\\$", "$") for word in shlex.split(fields["Command Line"])]
    assert words == ["/bin/sh", "-c", 'exec "$@"', "pyrite", *COMMAND]
