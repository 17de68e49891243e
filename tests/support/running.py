"""Real services and in-process models for tests."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import msgspec

from pyrite.client.connection import get_status, stream
from pyrite.daemon.backends import choose_backend
from pyrite.daemon.planner import Planner
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Delta
from pyrite.shared.requests import Generate, Raw, Sampling
from pyrite.shared.service.home import Home
from support import as_mac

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


chosen = cache(choose_backend)  # a back end's name, and whether it is zero-copy here


def on_cpu():
    """Whether `auto` picks the CPU kernels, which alone give a row the same bits in any batch."""
    return chosen()[0] == "cpu"


def steady_case():
    """A tiny model whose greedy answer depends on neither batches nor chunks.

    Metal picks a kernel by shape, and in 16 bits its rounding could change a token.
    """
    return "granite_bf16" if on_cpu() else "granite"


def planner_for(folder, workers=1):
    """The planner of a service that names no back end."""
    return Planner(Index(folder), *chosen(), workers=workers)


def tight(folder, workers=1):
    """The smallest budget, at which the trunk streams too."""
    return f"--memory={planner_for(folder, workers).minimum()}"


def running_first(code, folder):
    """Variables under which each Python process starts with `code`, which is kept in `folder`."""
    if as_mac.pretending():  # Python runs only the first `sitecustomize` that it finds
        code = Path(as_mac.SITE, "sitecustomize.py").read_text() + code
    (folder / "sitecustomize.py").write_text(code)
    path = [str(folder), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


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
def embedded(folder, backend="cpu", slots=None, stream_trunk=False, context=None, zero_copy=None):
    """The model in this process. `slots` shrinks the pool; without it, everything fits.

    MLX is zero-copy on a Mac and under `--as-mac`, unless `zero_copy` says which.
    """
    from pyrite.tools.embedded import open_model
    from support.zero_copy import in_this_process

    if zero_copy is None:
        zero_copy = backend == "cpu" or (not on_cpu() and chosen()[1])
    index = Index(Path(folder))
    planner = Planner(index, backend, zero_copy=zero_copy)
    context = context or min(2048, planner.longest)
    plan = planner.plan((planner.minimum if stream_trunk else planner.maximum)(context), context)
    if slots:
        plan = msgspec.structs.replace(plan, pool=slots * plan.slot_bytes, segment_slots=1)
    sharing = in_this_process() if zero_copy and backend != "cpu" else nullcontext()
    with sharing, open_model(index, plan) as model:
        yield model
