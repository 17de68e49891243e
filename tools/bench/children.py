"""Run work in other processes, so that the one that measures stays small.

Whatever `bench` imports counts against the cap. Whatever `compare` imports escapes it: a
library's pages are charged to the process that first read them.
"""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyrite.shared.errors import PyriteError
from pyrite.shared.service import processes

Command = Sequence[str | Path]
TOOLS = (sys.executable, "-m", "pyrite.tools")


def run(command: Command, what: str, feed: str = "") -> str:
    """A command's output. If it fails, the error has its last words."""
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, errors="replace")
    except OSError as error:
        raise PyriteError(f"{what} failed: cannot run {command[0]}: {error.strerror}.") from error
    with child:
        try:
            output, errors = child.communicate(feed)
        except BaseException:
            processes.end(processes.family(child.pid))
            raise
    if child.returncode < 0:
        raise PyriteError(f"{what} was killed by signal {-child.returncode}.")
    if child.returncode:
        raise PyriteError(f"{what} failed: {errors.strip().rpartition(chr(10))[2]}")
    return output


def call(function: str, *arguments: Any, what: str) -> Any:
    """Call `module:function` in a process of its own. Paths and JSON go in, and JSON comes out."""
    feed = json.dumps(arguments, default=lambda path: {"path": str(path)})
    return json.loads(run([sys.executable, "-m", __name__, function], what, feed))


if __name__ == "__main__":
    given = json.load(sys.stdin, object_hook=lambda value: Path(value["path"]))
    try:
        json.dump(pkgutil.resolve_name(sys.argv[1])(*given), sys.stdout)
    except (PyriteError, OSError) as failure:
        sys.exit(str(failure))
