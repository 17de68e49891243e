"""The ways to put a service through a text, each of which returns its figures."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import psutil

from pyrite.client.connection import astream, get_status
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta, Done
from pyrite.shared.protocol.status import Status
from pyrite.shared.requests import Generate, Raw, Sampling
from pyrite.shared.service import processes
from pyrite.shared.service.home import Home
from pyrite.tools.bench.session import Gateway, Session

Figures = dict[str, Any]


class Moment(NamedTuple):
    """The service's counters at one time."""

    time: float
    status: Status
    system_bytes: int
    seconds: Counter[Any]  # by activity, over all the workers

    @classmethod
    def now(cls, home: Home) -> "Moment":
        status = get_status(home)
        seconds: Counter[Any] = sum((Counter(w.seconds) for w in status.workers), Counter())
        return cls(time.perf_counter(), status, _system_bytes_read(status.daemon_pid), seconds)


class Stopwatch:
    """Times answers that run together, and notes the stretch in which all of them decode."""

    def __init__(self, home: Home, count: int) -> None:
        self._home = home
        self.stamps: list[list[float]] = [[] for _ in range(count)]
        self.began = Moment.now(home)
        self.decoding: Moment | None = None
        self.ended: Moment | None = None

    def token(self, answer: int) -> None:
        self.stamps[answer].append(time.perf_counter())
        if self.decoding is None and all(self.stamps):
            self.decoding = Moment.now(self._home)

    def done(self, answer: int, tokens: int) -> None:
        del self.stamps[answer][tokens:]  # held-back text may follow the last token
        self.ended = self.ended or Moment.now(self._home)

    def prefill(self, tokens: int) -> Figures:
        end = self.decoding or self.ended
        assert end
        seconds = end.time - self.began.time
        return {
            "prefill_tok_s": tokens / seconds,
            "first_token_s": seconds,
            "prefill_bytes": end.status.pool.bytes_read - self.began.status.pool.bytes_read,
            "prefill_seconds": _spent(self.began, end),
        }

    def decode(self) -> Figures:
        start, end = self.decoding, self.ended
        first = max((stamps[0] for stamps in self.stamps if stamps), default=0)
        together = [[t for t in stamps if end and first <= t <= end.time] for stamps in self.stamps]
        if not start or not end or any(len(stamps) < 2 for stamps in together):
            raise PyriteError("An answer ended too soon to time. Try another --decode or --text.")
        rate = sum((len(stamps) - 1) / (stamps[-1] - stamps[0]) for stamps in together)
        tokens = rate * (end.time - start.time)
        before, after = start.status.pool, end.status.pool
        hits, misses = after.hits - before.hits, after.misses - before.misses
        return {
            "decode_tok_s": rate,
            "hit_rate": hits / (hits + misses) if misses else 1.0,
            "decode_bytes_per_token": (after.bytes_read - before.bytes_read) / tokens,
            "system_bytes_per_token": (end.system_bytes - start.system_bytes) / tokens,
            "guess_bytes_per_token": (after.guess_bytes - before.guess_bytes) / tokens,
            "wasted_bytes_per_token": (after.wasted_bytes - before.wasted_bytes) / tokens,
            "decode_seconds": _spent(start, end),
        }


def _system_bytes_read(pid: int) -> int:
    """What the kernel has read from storage for a process and its descendants. 0 on macOS."""
    total = 0
    for process in processes.family(pid):
        with suppress(psutil.Error, AttributeError):
            total += process.io_counters().read_bytes
    return total


def _spent(start: Moment, end: Moment) -> dict[str, float]:
    spent: dict[str, float] = dict(end.seconds - start.seconds)
    return spent | {"other": max(0.0, end.time - start.time - sum(spent.values()))}


def together(home: Home, requests: list[Generate]) -> Stopwatch:
    watch = Stopwatch(home, len(requests))

    async def follow(number: int, request: Generate) -> None:
        async with aclosing(astream(request, home)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    watch.token(number)
                elif isinstance(event, Done):
                    watch.done(number, event.completion_tokens)

    async def follow_all() -> None:
        await asyncio.gather(*map(follow, range(len(requests)), requests))

    asyncio.run(follow_all())
    return watch


def feed(session: Session, texts: list[list[int]], prefill: int, overlap: bool) -> Figures:
    """Prefill each text, then take its own next tokens in place of sampled ones."""

    def run(reuse: bool, stop: int | None) -> Stopwatch:
        fed = [(Raw(text[:prefill]), text[prefill:stop]) for text in texts]
        requests = [Generate(p, len(f), feed=f, overlap=overlap, reuse=reuse) for p, f in fed]
        return together(session.home, requests)

    if len(texts) == 1:
        watch = run(False, None)
        return watch.prefill(prefill) | (watch.decode() if len(texts[0]) > prefill + 1 else {})
    # Prefilled apart, or the first answer would be over before the last had begun.
    return run(True, prefill + 1).prefill(prefill * len(texts)) | run(True, None).decode()


def generate(session: Session, texts: list[list[int]], prefill: int, overlap: bool) -> Figures:
    """Let the model continue the text greedily, which is all that can be asked over HTTP."""
    [text] = texts
    greedy = Sampling(temperature=0)
    request = Generate(Raw(text[:prefill]), len(text) - prefill, sampling=greedy, overlap=overlap)
    watch = together(session.home, [request])
    return watch.prefill(prefill) | watch.decode()


def http(session: Session, texts: list[list[int]], prefill: int, overlap: bool) -> Figures:
    """The same as `generate`, through the gateway."""
    [text] = texts
    # With logprobs, every token has a chunk of its own, even half a character.
    body = {"prompt": text[:prefill], "max_tokens": len(text) - prefill, "logprobs": 0}
    body |= {"temperature": 0, "stream": True}
    gateway, watch = Gateway(session.home), Stopwatch(session.home, 1)
    for chunk in gateway.events("/v1/completions", body):
        for _ in (chunk["choices"][0].get("logprobs") or {}).get("tokens", ()):
            watch.token(0)
    watch.done(0, len(text) - prefill)
    return watch.prefill(prefill) | watch.decode()


def prefix(session: Session, texts: list[list[int]], prefill: int, overlap: bool) -> Figures:
    """The first token of a new prompt, of the same again, of a longer one, and after a restart."""
    [text] = texts

    def ask(length: int) -> Figures:
        request = Generate(Raw(text[:length]), 1, overlap=overlap)
        return together(session.home, [request]).prefill(length)

    figures = ask(prefill)
    figures["repeated_first_token_s"] = ask(prefill)["first_token_s"]
    figures["extended_first_token_s"] = ask(len(text) - 1)["first_token_s"]
    session.restart()
    figures["restarted_first_token_s"] = ask(prefill)["first_token_s"]
    return figures


MODES: dict[str, Callable[[Session, list[list[int]], int, bool], Figures]] = {
    mode.__name__: mode for mode in (feed, generate, http, prefix)
}
