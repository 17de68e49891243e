"""Real services and in-process models for tests."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec

from pyrite.client.connection import get_status, stream
from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta
from pyrite.shared.requests import Generate, Raw, Sampling
from pyrite.shared.service.home import Home

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def wait_for(condition, seconds=120):
    """Poll until `condition()` is true, and return it. A PyriteError counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except PyriteError:
            pass
        time.sleep(0.03)
    raise TimeoutError(f"{condition} did not come true in {seconds} s")


def greedy(tokens, max_tokens=12, **options):
    sampling = Sampling(temperature=0, logit_bias=[(1, -100.0)])  # a tiny model never stops early
    return Generate(Raw(list(tokens)), max_tokens, sampling=sampling, logprobs=0, **options)


def answer(events):
    """The tokens that a `greedy` request chose."""
    deltas = [event for event in events if isinstance(event, Delta)]
    return [entry.chosen.token for delta in deltas for entry in delta.logprobs]


def tight(folder, workers=1):
    """The smallest budget, at which the trunk streams too."""
    return f"--memory={Planner(Index(folder), 'cpu', workers=workers).minimum()}"


class Running:
    def __init__(self, home, process):
        self.home, self.process = home, process
        self.env = os.environ | {"PYRITE_HOME": str(home.root)}

    def status(self, heat=False):
        return get_status(self.home, heat)

    @property
    def url(self):
        return self.status().url

    def ask(self, request):
        """Every event of one request."""
        return list(stream(request, self.home))

    def is_ready(self):
        assert self.process.poll() is None, self.process.stderr.read()
        status = self.status()
        return bool(status.workers) and all(worker.ready for worker in status.workers)


@contextmanager
def service(model, *options, root=None, env=None):
    """`pyrite-daemon run` on a free port, in a home of its own unless `root` names one."""
    with tempfile.TemporaryDirectory(prefix="pyrite-") as scratch:
        home = Home(Path(root or scratch).resolve())
        command = [sys.executable, "-m", "pyrite.daemon", "run", f"--model={model}", "--port=0"]
        with subprocess.Popen(
            [*command, *map(str, options)],
            env=os.environ | {"PYRITE_HOME": str(home.root)} | (env or {}),
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                running = Running(home, process)
                wait_for(running.is_ready, 280)
                yield running
            finally:
                process.terminate()


@contextmanager
def embedded(folder, backend="cpu", slots=None, stream_trunk=False, context=None):
    """The model in this process. `slots` shrinks the pool; without it, everything fits."""
    from pyrite.tools.embedded import open_model

    index = Index(Path(folder))
    planner = Planner(index, backend, zero_copy=backend == "cpu")
    context = context or min(2048, planner.longest)
    plan = planner.plan((planner.minimum if stream_trunk else planner.maximum)(context), context)
    if slots:
        plan = msgspec.structs.replace(plan, pool=slots * plan.slot_bytes, segment_slots=1)
    with open_model(index, plan) as model:
        yield model
