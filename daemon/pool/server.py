"""The daemon's side of the pool protocol: it joins the cache to the reader and to the workers."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import zmq

from pyrite.daemon.mailbox import Mailbox
from pyrite.daemon.pool.cache import Cache, Owner
from pyrite.daemon.pool.eviction import NextUse
from pyrite.daemon.pool.memory import Pool
from pyrite.daemon.pool.reader import Read, Reader
from pyrite.shared.checkpoint.blocks import Blocks
from pyrite.shared.checkpoint.index import Index
from pyrite.shared.errors import PyriteError
from pyrite.shared.plan import Plan
from pyrite.shared.protocol import pool_messages as messages
from pyrite.shared.protocol import wire
from pyrite.shared.protocol.status import PoolStatus
from pyrite.shared.sizes import MiB

# Handed to the reader at once, so that the disk never waits for this loop.
QUEUED_BYTES = 64 * MiB
PATIENCE_TICKS = 30


class PoolServer:
    def __init__(self, index: Index, plan: Plan, address: str, mailbox: Mailbox) -> None:
        self._files, self._plan, self._mailbox = index.checkpoint.files, plan, mailbox
        self.blocks = Blocks(index, plan)
        self.policy = NextUse([block.position for block in self.blocks.pooled], index.spec.top_k)
        # Enough to keep the disk busy through a layer's attention, and little of a small pool.
        ring = max(2, min(192 * MiB, plan.pool // 8) // plan.slot_bytes)
        self.cache = Cache(len(self.blocks.pooled), self.policy, ring)
        self.pool = Pool(plan, self.blocks, self.cache, mailbox, self._settle)
        self.socket = wire.open_socket(zmq.ROUTER)
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.bind(address)
        self.leases: dict[Owner, int] = {}  # has every worker that is alive
        self.yielded = 0
        self._error: str | None = None  # of the last read
        self._quiet_ticks = self._bytes_at_tick = 0
        self._reader = Reader()
        self._reads: dict[int, Read] = {}
        self._guess_reads: set[int] = set()
        self._depth = max(2, QUEUED_BYTES // plan.slot_bytes)
        self._ungranted: list[Owner] = []
        self._keepers: set[Owner] = set()  # those who were told that they may keep pins
        self._cold: deque[int] = deque()
        self._guess_bytes = self._wasted_bytes = 0

    @property
    def reading(self) -> bool:
        return bool(self._reads)

    @property
    def fault(self) -> str | None:
        """Why requests that need the disk would fail now."""
        return next(filter(None, (file.fault() for file in self._files)), self._error)

    def tick(self) -> None:
        """Give up on reads that hang, as on a disk that was pulled, and forget an old error."""
        quiet = self._reader.bytes_read == self._bytes_at_tick and (self._reads or self._error)
        self._quiet_ticks = self._quiet_ticks + 1 if quiet else 0
        self._bytes_at_tick = self._reader.bytes_read
        if self._quiet_ticks >= PATIENCE_TICKS:
            self._quiet_ticks, self._error = 0, None
            for number, read in self._reads.items():
                # The slot stays taken, since the read may yet write to it.
                self._error = read.layout.runs[0].file.unreadable("The disk does not answer")
                for worker in self.cache.awaiting(number):
                    self._send(worker, messages.ReadFailed(self._error))

    def start(self, warm: Iterable[int], failed: Callable[[PyriteError], None]) -> None:
        """Load the trunk, and then `warm` into free slots whenever the disk is idle."""
        self._cold.extend(warm)
        self.pool.load_trunk(self._reader, failed)
        self._settle()

    def admit(self, worker: Owner) -> None:
        self.leases[worker] = 0

    def dismiss(self, worker: Owner) -> None:
        """Free all that a worker held. Only for one that has exited: it may be reading a slot."""
        del self.leases[worker]
        self._keepers.discard(worker)
        self.cache.forget(worker)
        self._settle()

    def give_back(self, nbytes: int) -> None:
        """Leave this much of the pool's memory to the system."""
        self.yielded = nbytes
        for worker in self.leases:
            self._send(worker, messages.Pressure(nbytes))
        self._settle()

    def receive(self) -> None:
        worker, frame = self.socket.recv_multipart()
        if worker not in self.leases:
            return  # a dead worker's last words
        match wire.decode(frame, messages.ToPool):
            case messages.Need() as need:
                self.cache.release(worker, need.release)
                self.policy.observe(need.blocks, need.routes)
                present = self.cache.need(worker, need.blocks, need.guesses)
                self._read_demands()  # the disk first, since it is what everyone waits for
                if present:
                    self._hand_over(worker, present)
            case messages.Release(blocks):
                self.cache.release(worker, blocks)
            case messages.Used(blocks):
                self.cache.hits += len(blocks)
                self.policy.observe_token(blocks)
            case messages.Abandon():
                self.cache.forget(worker)
                self._send(worker, messages.Granted())
            case messages.Lease(nbytes):
                self.leases[worker] = nbytes
                self._ungranted.append(worker)
                if self.yielded:  # a new worker has not heard of it
                    self._send(worker, messages.Pressure(self.yielded))
        self._settle()

    def status(self) -> PoolStatus:
        cache = self.cache
        return PoolStatus(
            slots=len(cache.slots),
            slot_bytes=self._plan.slot_bytes,
            resident=len(cache.slot_of) - len(cache.loading),
            pinned=cache.pinned,
            hits=cache.hits,
            misses=cache.misses,
            bytes_read=self._reader.bytes_read,
            guess_bytes=self._guess_bytes,
            wasted_bytes=self._wasted_bytes,
            warming=self.pool.growing or bool(self._cold and self._reads),
            direct_io=all(file.direct for file in self._files),
        )

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
        self.pool.close()

    def _settle(self) -> None:
        """Bring the pool's size and the reads in line with what is wanted now."""
        least = self._plan.segment_slots * self._plan.slot_bytes
        capacity = max(self._plan.pool - sum(self.leases.values()) - self.yielded, least)
        if dropped := self.pool.resize(capacity):
            for worker in self.leases:
                self._send(worker, messages.Dropped(dropped))
        while self._keepers and not self._may_keep:
            self._send(self._keepers.pop(), messages.Recall())
        while self._ungranted and self.pool.fits:
            self._send(self._ungranted.pop(), messages.Granted())
        self._read_demands()
        if self.pool.fits:  # a slot that is being read into cannot be dropped
            self._read_ahead()

    @property
    def _may_keep(self) -> bool:
        # A worker that must copy what it uses would keep a second pool.
        return self._plan.zero_copy and self.cache.holds_everything and self.pool.fits

    def _read_demands(self) -> None:
        cache = self.cache
        while cache.wrong_guesses:
            block = self.blocks.pooled[cache.wrong_guesses.pop()]
            self._wasted_bytes += sum(stored.nbytes for stored in block.matrices.values())
        for number, read in self._reads.items():
            self._reader.prioritise(read, bool(cache.awaiting(number)))
            if number in self._guess_reads and not (read.urgent or cache.is_guessed(number)):
                self._reader.cancel(read)
        urgent = sum(read.urgent for read in self._reads.values())
        while urgent < self._depth and (demand := cache.next_demand()) is not None:
            self._read(demand, urgent=True)
            urgent += 1

    def _read_ahead(self) -> None:
        cache = self.cache
        while len(self._reads) < self._depth and (guess := cache.next_guess()) is not None:
            self._guess_reads.add(guess)
            self._read(guess, urgent=False)
        while self._cold and len(self._reads) < 2:
            if self._cold[0] not in cache.slot_of:
                if not cache.warm(self._cold[0]):
                    break
                self._read(self._cold[0], urgent=False)
            self._cold.popleft()
        if not self._reads and not self.pool.growing:
            self._cold.clear()  # the pool is full

    def _read(self, number: int, urgent: bool) -> None:
        done = partial(self._mailbox.post, self._arrived, number)
        memory = self.pool.slot(self.cache.slot_of[number])
        self._reads[number] = read = Read(self.blocks.layout(number), memory, done, urgent)
        self._reader.submit(read)

    def _arrived(self, number: int, read: Read) -> None:
        del self._reads[number]
        if number in self._guess_reads:
            self._guess_reads.remove(number)
            self._guess_bytes += read.bytes_read
            if read.cancelled or not (read.urgent or self.cache.is_guessed(number)):
                self._wasted_bytes += read.bytes_read
        if read.error:
            self._error, self._quiet_ticks = str(read.error), 0
            for worker in self.cache.failed(number):
                self._send(worker, messages.ReadFailed(self._error))
        elif read.cancelled:
            self.cache.cancelled(number)
        else:
            self._error = None
            for worker in self.cache.loaded(number):
                self._hand_over(worker, [number])
        self._settle()

    def _hand_over(self, worker: Owner, blocks: list[int]) -> None:
        if self._may_keep:
            self._keepers.add(worker)
        slots = [(block, self.cache.slot_of[block]) for block in blocks]
        reads = map(self._reads.get, self.cache.awaited_by(worker))
        on_the_way = all(read and not read.cancelled for read in reads)
        self._send(worker, messages.Ready(slots, self._may_keep, on_the_way))

    def _send(self, worker: Owner, message: wire.Message) -> None:
        self.socket.send_multipart((worker, wire.encode(message)))
