"""Stands in for launchctl and systemctl: `fake_manager.py FOLDER ARGUMENT...`.

It runs the installed definition for real, with nothing but that definition's environment.
If FOLDER/busy holds a number, that many `bootstrap`s fail after each `bootout`, as launchd's may.
"""

import os
import plistlib
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def start(command, environment, errors=os.devnull):
    null = subprocess.DEVNULL
    environment["HOME"] = os.environ["HOME"]
    if "PYTHONPATH" in os.environ:  # so that it runs the code under test, with the same choices
        environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
    with open(errors, "ab") as stderr:
        process = subprocess.Popen(
            command, env=environment, cwd="/", stdout=null, stderr=stderr, start_new_session=True
        )
    pid_file.write_text(str(process.pid))


def words(unit, key):
    [line] = re.findall(f"^{key}=:?(.*)", unit, re.MULTILINE)
    return [
        re.sub(r"\\x(..)", lambda match: chr(int(match[1], 16)), word).replace("%%", "%")
        for word in shlex.split(line)
    ]


folder, *arguments = sys.argv[1:]
verb, *rest = [argument for argument in arguments if argument != "--user"]
pid_file, busy, refusals = (Path(folder, name) for name in ("pid", "busy", "refusals"))

if verb == "bootstrap":
    left = int(refusals.read_text()) if refusals.exists() else 0
    if left or pid_file.exists():
        refusals.write_text(str(max(left - 1, 0)))
        print("Bootstrap failed: 5: Input/output error", file=sys.stderr)
        sys.exit(5)
    plist = plistlib.loads(Path(rest[1]).read_bytes())
    start(plist["ProgramArguments"], plist["EnvironmentVariables"], plist["StandardErrorPath"])
elif verb == "start":
    unit = Path(os.environ["XDG_CONFIG_HOME"], "systemd", "user", rest[0]).read_text()
    start(words(unit, "ExecStart"), dict(w.split("=", 1) for w in words(unit, "Environment")))
elif verb in ("kickstart", "show"):
    print(f"MainPID={pid_file.read_text()}")
elif verb in ("bootout", "stop", "disable"):
    if not pid_file.exists():
        sys.exit("No such process")
    with suppress(ProcessLookupError, PermissionError):
        os.kill(int(pid_file.read_text()), signal.SIGTERM)
    pid_file.unlink()
    if busy.exists():
        refusals.write_text(busy.read_text())
