"""Keep a capped service under mixed load while killing its worker, and check that it holds.

Every request is greedy and has been answered once before, alone, so a wrong answer shows.
One more client sends the costly requests of `loads.py`, in turn.
"""

import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import Any

import psutil

from pyrite.client.connection import get_status, stream
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta
from pyrite.shared.protocol.status import Status
from pyrite.shared.requests import Chat, Generate, Sampling, Turn
from pyrite.shared.service import processes
from pyrite.shared.service.home import Home
from pyrite.tools.bench.session import Gateway, Session, child_pids, is_ready, temporary_session
from pyrite.tools.lab import cap, loads
from pyrite.tools.passages import passages

TOKENS = 12
QUESTIONS = 8
HANG_SECONDS = 120  # a request is hung after this long with no event
DISCONNECTS = 0.2  # the share of requests whose client disconnects
LOAD_GAP_SECONDS = 5

Pieces = Generator[str, None, None]  # of an answer; closing it disconnects


def _over_zeromq(home: Home, question: str) -> Pieces:
    request = Generate(Chat([Turn("user", question)]), TOKENS, sampling=Sampling(temperature=0))
    with closing(stream(request, home)) as events:
        yield from (event.text if isinstance(event, Delta) else "" for event in events)


def _over_http(route: str, text_of: Callable[[Any], str], home: Home, question: str) -> Pieces:
    body = {"model": "any", "max_tokens": TOKENS, "temperature": 0, "stream": True}
    body |= {"prompt": question} if route == "completions" else {}
    body |= {} if "prompt" in body else {"messages": [{"role": "user", "content": question}]}
    with closing(Gateway(home, HANG_SECONDS).events(f"/v1/{route}", body)) as events:
        yield from map(text_of, events)


CLIENTS: list[Callable[[Home, str], Pieces]] = [
    _over_zeromq,
    partial(
        _over_http, "chat/completions", lambda e: e["choices"][0]["delta"].get("content") or ""
    ),
    partial(_over_http, "completions", lambda e: e["choices"][0]["text"]),
    partial(_over_http, "messages", lambda e: e.get("delta", {}).get("text", "")),
]


class Soak:
    def __init__(self, session: Session, seconds: float) -> None:
        self._session, self._home = session, session.home
        texts = passages(None, QUESTIONS, 200)
        questions = [f"Explain this:\n{text[: 100 + 150 * n]}" for n, text in enumerate(texts)]
        self._expected = {
            (client, question): "".join(client(self._home, question))
            for question in questions
            for client in CLIENTS
        }
        self._end = time.monotonic() + seconds
        self._heard: dict[int, float] = {}  # when each client last had an event
        self._pids = child_pids(get_status(self._home))
        self._outcomes: list[str] = []  # which every client's thread appends to

    def run(self, clients: int, kill_every: float) -> dict[str, Any]:
        samples: list[dict[str, int]] = []
        restarts: list[float] = []
        with ThreadPoolExecutor(clients + 1) as pool:
            running = [pool.submit(self._client, seed) for seed in range(clients)]
            running.append(pool.submit(self._costly_client))
            while time.monotonic() + kill_every < self._end:
                time.sleep(kill_every - (restarts[-1] if restarts else 0))
                samples.append(_resources(status := get_status(self._home)))
                if child_pids(status) != self._pids:
                    self._fail("A process died that the soak did not kill")
                restarts.append(self._session.kill_worker())
                self._pids = child_pids(get_status(self._home))
                if time.monotonic() - min(self._heard.values()) > HANG_SECONDS:
                    self._outcomes.append("hung")
                    os.kill(status.daemon_pid, signal.SIGTERM)  # frees the clients
                    break
            for client in running:
                client.result()
        self._session.wait(lambda status: not status.requests, HANG_SECONDS)
        with suppress(PyriteError):
            self._session.wait(lambda status: not status.pool.pinned, 10)
        third = max(len(samples) // 3, 1)
        return {
            **dict.fromkeys(("right", "disconnected", "interrupted", "wrong", "hung", "failed"), 0),
            **Counter(self._outcomes),
            "workers_killed": len(restarts),
            "median_restart_s": statistics.median(restarts),
            "longest_restart_s": max(restarts),
            "leaked_pins": get_status(self._home).pool.pinned,
            "first_third": _medians(samples[:third]),
            "last_third": _medians(samples[-third:]),
        }

    def _client(self, seed: int) -> None:
        choices = random.Random(seed)
        while time.monotonic() < self._end:
            (client, question), expected = choices.choice(list(self._expected.items()))
            patience = choices.randrange(2 * TOKENS) if choices.random() < DISCONNECTS else None
            self._heard[seed], text = time.monotonic(), ""
            try:
                with closing(client(self._home, question)) as pieces:
                    for count, piece in enumerate(pieces):
                        self._heard[seed], text = time.monotonic(), text + piece
                        if count == patience:
                            right = expected.startswith(text)
                            self._outcomes.append("disconnected" if right else "wrong")
                            break
                    else:
                        self._outcomes.append("right" if text == expected else "wrong")
            except (PyriteError, OSError, LookupError) as error:
                if "worker stopped" in str(error):  # which the service must say when one is killed
                    self._outcomes.append("interrupted" if expected.startswith(text) else "wrong")
                else:
                    self._fail(f"A request failed: {error!r}")
                    time.sleep(1)

    def _costly_client(self) -> None:
        for name, load in cycle(loads.LOADS.items()):
            if time.monotonic() + LOAD_GAP_SECONDS > self._end:
                return
            time.sleep(LOAD_GAP_SECONDS)
            for outcome in loads.apply(load, self._home):
                if loads.is_harmless(outcome) or outcome == "unavailable":  # by a worker's death
                    self._outcomes.append("costly")
                else:
                    self._fail(f"The load {name} failed: {outcome}")

    def _fail(self, message: str) -> None:
        print(message, file=sys.stderr)
        self._outcomes.append("failed")


@contextmanager
def capped_service(model: str, memory: int) -> Iterator[Session]:
    """The clients stay outside the cap: they stand for editors."""
    run = [sys.executable, "-m", "pyrite.daemon", "run", f"--model={model}", f"--memory={memory}"]
    with temporary_session({}) as session, cap.limited(memory, cap.check_possible()) as prefix:
        env = os.environ | {"PYRITE_HOME": str(session.home.root)}
        daemon = subprocess.Popen([*prefix, *run, "--port=0"], env=env)
        try:
            session.wait(is_ready, HANG_SECONDS)
            yield session
        finally:
            processes.end(processes.family(daemon.pid))
            daemon.wait()


def _resources(status: Status) -> dict[str, int]:
    """Of the processes that live through the whole soak. The pool's size follows the load."""
    daemon, gateway = psutil.Process(status.daemon_pid), psutil.Process(status.gateway_pid)
    segments = sum("memfd" in m.path for m in daemon.memory_maps(False))
    sample = {"daemon_fds": daemon.num_fds() - segments, "gateway_fds": gateway.num_fds()}
    for name, process in (("daemon", daemon), ("gateway", gateway)):
        sample[f"{name}_bytes"] = process.memory_info().rss - process.memory_info().shared
    return sample


def _medians(samples: list[dict[str, int]]) -> dict[str, float]:
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}
