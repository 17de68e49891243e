"""The pool's memory: segments that come and go as workers lease memory and give it back."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np

from pyrite.daemon.mailbox import Mailbox
from pyrite.daemon.pool.cache import Cache
from pyrite.daemon.pool.reader import Read, Reader
from pyrite.daemon.pool.segments import Segment
from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.protocol.pool_messages import SEGMENT_NUMBER


class Pool:
    def __init__(
        self, plan: Plan, blocks: Blocks, cache: Cache, mailbox: Mailbox, grown: Callable[[], None]
    ) -> None:
        self._plan, self._blocks, self._cache = plan, blocks, cache
        self._mailbox, self._grown = mailbox, grown
        self._segment_bytes = plan.segment_slots * plan.slot_bytes
        self._most = -(-len(blocks.pooled) // plan.segment_slots)
        self._segments: dict[int, Segment] = {}
        self._trunk: list[Segment] = []
        self.trunk_loaded = threading.Event()
        self._numbers = count()
        self._maker = ThreadPoolExecutor(1)  # new memory must be zeroed, which takes a while
        self.growing = False
        self.capacity = 0  # the bytes that slots may take now

    @property
    def nbytes(self) -> int:
        return (len(self._segments) + self.growing) * self._segment_bytes

    @property
    def fits(self) -> bool:
        return self.nbytes <= self.capacity

    def slot(self, number: int) -> np.ndarray:
        segment, place = divmod(number, self._plan.segment_slots)
        size = self._plan.slot_bytes
        return self._segments[segment].memory[place * size : (place + 1) * size]

    def load_trunk(self, reader: Reader, failed: Callable[[PyriteError], None]) -> None:
        """Read the pinned trunk in the background. Workers that ask for it wait until then."""

        def load() -> None:
            for block in self._blocks.pinned:
                layout = block.layout(self._blocks.alignment)
                self._trunk.append(segment := Segment(layout.size))
                done: Future[Read] = Future()
                reader.submit(Read(layout, segment.memory, done.set_result, urgent=True))
                if error := done.result().error:
                    return self._mailbox.post(failed, error)
                if done.result().cancelled:
                    return  # the service is stopping
            self.trunk_loaded.set()

        self._maker.submit(load).add_done_callback(lambda job: self._mailbox.post(job.result))

    def resize(self, capacity: int) -> list[int]:
        """Move towards `capacity` bytes as far as pins allow. Return the segments dropped."""
        self.capacity = capacity
        dropped = []
        if (excess := len(self._segments) - capacity // self._segment_bytes) > 0:
            worths = {number: self._cache.worth(self._slots(number)) for number in self._segments}
            idle = sorted((worth, number) for number, worth in worths.items() if worth is not None)
            dropped = [number for _, number in idle[:excess]]
        for number in dropped:
            self._cache.retire(self._slots(number))
            self._segments.pop(number).close()
        room = self.nbytes + self._segment_bytes <= capacity
        if room and not self.growing and len(self._segments) < self._most:
            self.growing = True
            job = self._maker.submit(Segment, self._segment_bytes)
            job.add_done_callback(lambda job: self._mailbox.post(self._add, job))
        return dropped

    def share(self, channel: socket.socket) -> None:
        """Answer a worker's requests for descriptors, until it closes its end."""

        def serve() -> None:
            with channel, suppress(OSError):
                while request := channel.recv(SEGMENT_NUMBER.size):
                    (number,) = SEGMENT_NUMBER.unpack(request)
                    self.trunk_loaded.wait()
                    segment = self._segments[number] if number >= 0 else self._trunk[-1 - number]
                    socket.send_fds(channel, [request], [segment.fd])

        threading.Thread(target=serve, name="segments", daemon=True).start()

    def close(self) -> None:
        self._maker.shutdown()
        for segment in (*self._segments.values(), *self._trunk):
            segment.close()

    def _add(self, job: Future[Segment]) -> None:
        self.growing = False
        self._segments[number := next(self._numbers)] = job.result()
        self._cache.add_slots(self._slots(number))
        self._grown()

    def _slots(self, segment: int) -> range:
        return range(segment * self._plan.segment_slots, (segment + 1) * self._plan.segment_slots)
