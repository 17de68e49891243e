"""The processes that the daemon starts."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

import msgspec

from pyrite.daemon.mailbox import Mailbox
from pyrite.shared.service.home import Home

log = logging.getLogger(__name__)


class Child:
    """It gets `setup` as a line of JSON on standard input, and exits when that pipe closes."""

    def __init__(
        self,
        command: Sequence[str],
        setup: msgspec.Struct,
        fd: int,
        home: Home,
        mailbox: Mailbox,
        exited: Callable[[], None],
        **environment: str,
    ) -> None:
        self.process = subprocess.Popen(
            # Without -P, a file in the user's current folder could stand in for a library.
            [sys.executable, "-P", "-m", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[fd],
            env=os.environ | environment | {"PYRITE_HOME": str(home.root)},
        )
        self.pid = self.process.pid
        self.last_words = ""
        arguments = (command[0], msgspec.json.encode(setup) + b"\n", mailbox, exited)
        threading.Thread(target=self._watch, args=arguments, name="child", daemon=True).start()

    def _watch(self, name: str, setup: bytes, mailbox: Mailbox, exited: Callable[[], None]) -> None:
        assert self.process.stdin and self.process.stdout
        try:
            with self.process:
                self.process.stdin.write(setup)
                self.process.stdin.flush()
                for line in self.process.stdout:
                    self.last_words = line.decode(errors="replace").rstrip()
                    log.info("%s %d: %s", name, self.pid, self.last_words)
        except BrokenPipeError:
            pass  # it died at once, which is reported like any other death
        mailbox.post(exited)
