import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pyrite.tools.cli import main


@pytest.mark.parametrize("name", ["pyrite-client", "pyrite-daemon", "pyrite-tools"])
def test_help_is_light_and_its_completion_line_works(name):
    folder = Path(sys.executable).parent
    env = os.environ | {"SHELL": "/bin/bash", "PATH": f"{folder}:{os.environ['PATH']}"}
    command = [sys.executable, "-X", "importtime", folder / name, "-h"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "click" in imported
    assert not imported & {"psutil", "zmq", "rich", "numpy"}

    script = f"{done.stdout.splitlines()[-1]}; declare -F"
    defined = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert f"_{name.replace('-', '_')}_completion" in defined.stdout


def test_each_tool_has_help_of_its_own():
    for command in main.commands.values():
        assert command.help == command.callback.__doc__
        assert not command.get_short_help_str(64).endswith("...")  # the room in 80 columns
