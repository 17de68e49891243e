"""What `timings` works with: the states that a case starts from, and the ways to time a step."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tokenizers import Tokenizer

from pyrite.client.api import Client
from pyrite.client.terminal.saved import SavedChat
from pyrite.shared.checkpoint.hub import fetch_model
from pyrite.shared.requests import Turn
from pyrite.shared.service import control
from pyrite.shared.service.lock import daemon_pid
from pyrite.tools.bench import children, memory
from pyrite.tools.bench.session import Gateway, Session, temporary_session
from pyrite.tools.passages import first_tokens, passages

CONTEXT = 4096
ANSWER_TOKENS = 8
POOL_SAMPLE_SECONDS = 0.2
# Isolated and without site-packages, it takes less memory than any command that it measures.
_METER = (sys.executable, "-I", "-S", Path(__file__).with_name("meter.py"))


class Reading(NamedTuple):
    seconds: float
    process_bytes: int


class Rig:
    def __init__(self, session: Session) -> None:
        self._session, self._home, self._client = session, session.home, Client(session.home)
        self._tokenizer = Tokenizer.from_file(f"{session.flags['model']}/tokenizer.json")
        self._serials = count(1000)
        self._warmed: tuple[int | None, int] | None = None  # by `up`: the daemon, and its workers
        self._caches: list[str] = []
        self.size, self.prompt = 0, ""

    def begin(self, size: int, unit: str, fresh: bool) -> None:
        """Set up a row. If it is `fresh`, its commands start with no bytecode and no kernels."""
        self.size = size
        self.prompt = self._new_prompt(size) if unit == "tokens" else "Hello"
        self._caches = []
        if fresh:
            folder = tempfile.mkdtemp(dir=self._home.root)
            self._caches = ["env", f"PYTHONPYCACHEPREFIX={folder}", f"XDG_CACHE_HOME={folder}"]

    def service_memory(self) -> int:
        pid = daemon_pid(self._home)
        return memory.process_memory(pid) if pid else 0

    # The states that a case may start from.

    def down(self) -> None:
        control.stop(self._home)

    def up(self, workers: int = 1) -> None:
        """A service that has answered before, on every side, so that it has loaded all its code."""
        if self._warmed != (daemon_pid(self._home), workers):
            self.down()
            self._session.start(workers=workers)
            self._client.chat(self._new_prompt(100), max_tokens=2)
            list(Gateway(self._home).events("/health"))
            self._warmed = daemon_pid(self._home), workers

    def just_started(self) -> None:
        if not self._warmed:  # for the kernels
            self.up()
        self.down()
        self._session.start()

    def with_chats(self) -> None:
        self.down()
        shutil.rmtree(self._home.folder("chats"))
        chat, [text] = SavedChat(self._home), passages(None, 1, 0)
        chat.turns = [Turn("user", text), Turn("assistant", text)] * 4
        chat.save()
        for number in range(1, self.size):
            shutil.copyfile(chat.path, chat.path.with_stem(f"{number:08x}"))

    def without_output(self) -> None:
        self.down()
        shutil.rmtree(self._home.root / "out", ignore_errors=True)

    # The steps that can be timed.

    def command(self, template: str, piped: bool = False) -> Reading:
        """Run a command line. The names in braces are filled in after it is split into words."""
        names = {"model": self._session.flags["model"], "out": self._home.root / "out"}
        names |= {"python": sys.executable, "prompt": self.prompt, "size": self.size}
        words = [word.format_map(names) for word in shlex.split(template)]
        output = children.run([*self._caches, *_METER, *words], words[0], self.prompt * piped)
        seconds, peak = output.split()
        return Reading(float(seconds), int(peak))

    def command_with_pool(self, template: str) -> Reading:
        """A command that is both pool server and client maps the pool twice, which doubles RSS."""

        def held() -> int:
            return sum(memory.process_memory(child.pid) for child in psutil.Process().children())

        with memory.Peak(held, POOL_SAMPLE_SECONDS) as peak:
            seconds, _ = self.command(template)
        return Reading(seconds, peak.bytes)

    def http(self, route: str, body: Callable[[str], dict[str, Any]] | None = None) -> Reading:
        gateway, start = Gateway(self._home), time.perf_counter()
        list(gateway.events(route, body(self.prompt) if body else None))
        seconds = time.perf_counter() - start
        return Reading(seconds, psutil.Process(self._client.status().gateway_pid).memory_info().rss)

    def kill_worker(self) -> Reading:
        return Reading(self._session.kill_worker(), self._last_worker_bytes())

    def ask_twice_at_once(self) -> Reading:
        prompts, start = [f"{n}{self.prompt}" for n in range(2)], time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda text: self._client.chat(text, max_tokens=ANSWER_TOKENS), prompts))
        return Reading(time.perf_counter() - start, self._last_worker_bytes())

    def _last_worker_bytes(self) -> int:
        """The pages that no other process has, which are what it adds to the service's PSS."""
        return psutil.Process(self._client.status().workers[-1].pid).memory_full_info().uss

    def _new_prompt(self, tokens: int) -> str:
        """Always the same text, after a number that no cache has seen."""
        [passage] = passages(None, 1, tokens)
        encoding = self._tokenizer.encode(text := f"{next(self._serials)}\n{passage}")
        return text[: encoding.offsets[len(first_tokens(encoding.ids, tokens)) - 1][1]]


@contextmanager
def open_rig(model: str, budget: int | None) -> Iterator[Rig]:
    """This points the process's own environment at the temporary home, for all that it starts."""
    flags = {"model": str(fetch_model(model)), "memory": budget, "context": CONTEXT}
    with temporary_session(control.canonical_flags(flags)) as session:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.update({f"PYRITE_{key.upper()}": str(v) for key, v in session.flags.items()})
        os.environ.update(
            PYRITE_HOME=str(session.home.root),
            XDG_CACHE_HOME=str(session.home.root / "cache"),
            PATH=f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
        )
        control.prepare(session.home, session.flags)
        yield Rig(session)
