"""The read threads: direct reads from the model's files straight into slots."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable

import numpy as np

from pyrite.shared.checkpoint.blocks import Layout
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import PAGE, MiB, round_up

THREADS = 8  # fewer leave the disk idle while they wait for a core that the worker has
# Large reads reach a disk's bandwidth. A block is read in halves, so that a wrong guess can stop.
LEAST_CHUNK, MOST_CHUNK = 2 * MiB, 8 * MiB


class Read:
    """One block on its way into memory."""

    def __init__(
        self, layout: Layout, memory: np.ndarray, done: Callable[["Read"], None], urgent: bool
    ) -> None:
        self.layout, self.memory, self.done, self.urgent = layout, memory, done, urgent
        chunk = min(max(round_up(layout.size // 2, PAGE), LEAST_CHUNK), MOST_CHUNK)
        self.chunks = deque(
            (run.file, run.offset + start, run.at + start, min(chunk, run.length - start))
            for run in layout.runs
            for start in range(0, run.length, chunk)
        )
        # A demand cannot overtake what the disk already has, so guesses queue only about a block.
        self.guess_depth = max(2, len(self.chunks))
        self.in_flight = 0
        self.bytes_read = 0
        self.cancelled = False
        self.error: PyriteError | None = None

    def finish(self) -> None:
        """Align and check the tensors, once no thread writes to them any more."""
        try:
            if not self.cancelled and not self.error:
                for run in self.layout.runs:
                    if run.shift:
                        start = self.memory.ctypes.data + run.at
                        ctypes.memmove(start, start + run.shift, run.length - run.shift)
                for tensor, place in self.layout.places.items():
                    tensor.check(self.memory.data[place : place + tensor.nbytes])
        except PyriteError as error:
            self.error = error
        self.done(self)


class Reader:
    """All threads work on the oldest urgent read, so that blocks arrive one by one, in order."""

    def __init__(self) -> None:
        self._queue: list[Read] = []  # those with chunks left to start
        self._changed = threading.Condition()
        self._closed = False
        self._in_flight = 0
        self.bytes_read = 0
        for _ in range(THREADS):
            threading.Thread(target=self._work, name="reader", daemon=True).start()

    def submit(self, read: Read) -> None:
        with self._changed:
            self._queue.append(read)
            if read.urgent or self._in_flight < read.guess_depth:
                self._changed.notify(len(read.chunks))
        if self._closed:
            self.cancel(read)

    def prioritise(self, read: Read, urgent: bool) -> None:
        with self._changed:
            if urgent and not read.urgent:
                self._changed.notify(len(read.chunks))
            read.urgent = urgent

    def cancel(self, read: Read) -> None:
        """Start no more of its chunks. It is still reported as done, when the slot is quiet."""
        with self._changed:
            if not read.chunks:
                return
            read.cancelled = True
            self._withdraw(read)
            idle = not read.in_flight
        if idle:
            read.finish()

    def close(self) -> None:
        """Reads that are waiting or still to come are cancelled, so that nothing waits for them."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            unfinished = list(self._queue)
        for read in unfinished:
            self.cancel(read)

    def _next(self) -> Read | None:
        urgent = next((read for read in self._queue if read.urgent), None)
        idle = self._queue and self._in_flight < self._queue[0].guess_depth
        return urgent or (self._queue[0] if idle else None)

    def _withdraw(self, read: Read) -> None:
        read.chunks.clear()
        if read in self._queue:
            self._queue.remove(read)

    def _work(self) -> None:
        while True:
            with self._changed:
                while not (read := self._next()):
                    if self._closed:
                        return
                    self._changed.wait()
                self._in_flight += 1
                file, offset, at, length = read.chunks.popleft()
                read.in_flight += 1
                if not read.chunks:
                    self._queue.remove(read)
            try:
                file.read_into(read.memory.data[at : at + length], offset, direct=True)
            except PyriteError as error:
                read.error, length = error, 0
            with self._changed:
                self._in_flight -= 1
                read.in_flight -= 1
                read.bytes_read += length
                self.bytes_read += length
                if read.error:
                    self._withdraw(read)
                last = not read.chunks and not read.in_flight
            if last:
                read.finish()
            read = None  # or an idle thread would keep a dropped segment mapped
