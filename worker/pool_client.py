"""The worker's side of the pool protocol: pin blocks, compute from them in place, release."""

import os
import socket
import time
from collections.abc import Callable
from typing import Any

import zmq

from pyrite.shared.checkpoint.blocks import Block, Blocks, Layout
from pyrite.shared.checkpoint.formats import Matrix
from pyrite.shared.checkpoint.tensors import DTYPES
from pyrite.shared.errors import PyriteError
from pyrite.shared.mapping import map_segment
from pyrite.shared.plan import COPIED_BLOCKS, Plan
from pyrite.shared.protocol import pool_messages as messages
from pyrite.shared.protocol import wire
from pyrite.shared.sizes import MiB, round_up
from pyrite.worker.backends.base import Device, Weights

Bound = dict[str, Weights]  # a block's matrices, by name
Compute = Callable[[dict[int, Bound]], None]
LEASE_STEP = 8 * MiB


class PoolClient:
    def __init__(
        self, address: str, name: str, segments: socket.socket, plan: Plan, blocks: Blocks
    ) -> None:
        self._channel, self._plan, self._blocks = segments, plan, blocks
        self.socket = wire.open_socket(zmq.DEALER)
        self.socket.setsockopt(zmq.ROUTING_ID, name.encode())
        self.socket.connect(address)
        self.waited = 0.0
        self.pressure = 0  # the bytes that the pool leaves to a system that is short of memory
        self._segments: dict[Device, dict[int, Any]] = {}  # as each device has mapped them
        self._pins: dict[int, int] = {}  # each pinned block's slot
        self._bound: dict[int, tuple[int, Bound]] = {}  # by slot, the block last seen in it
        self.may_keep = False  # its pins, which the daemon allows while the pool holds every block
        self._on_the_way = False
        self._used: list[int] = []
        self._leased = 0

    def trunk(self, device: Device) -> dict[str, Matrix]:
        """The matrices that stay in the daemon's memory."""
        matrices: dict[str, Matrix] = {}
        self._segments.setdefault(device, {})
        for number, block in enumerate(self._blocks.pinned):
            layout = block.layout(self._blocks.alignment)
            matrices |= self._matrices(device, block, layout, -1 - number, 0)
        return matrices

    def apply(
        self, need: messages.Need, device: Device, compute: Compute, overlap: bool = True
    ) -> None:
        """Call `compute` on the blocks of `need` as they arrive. It must `hold` its results.

        Without `overlap` it waits for them all.
        """
        try:
            self._apply(need, device, compute, overlap)
        except BaseException:
            self._send(messages.Abandon())
            while not isinstance(self._receive(), messages.Granted):
                pass
            self.may_keep, self._pins = False, {}
            raise

    def lease(self, nbytes: int) -> None:
        """Have the pool make room for this much private memory, before it is allocated."""
        nbytes = min(round_up(nbytes, LEASE_STEP), self._plan.lease_limit)
        if nbytes < self._leased:
            for device in self._segments:
                device.trim()
        if nbytes != self._leased:
            self._leased = nbytes
            self.rest()
            self._send(messages.Lease(nbytes))
            while not isinstance(self._receive(), messages.Granted):
                self.rest()

    def rest(self) -> None:
        """Release what need not be held, at the end of a pass or when the daemon has spoken."""
        if self._used:
            self._send(messages.Used(self._used))
            self._used = []
        self._release()

    def let_go(self) -> None:
        """Release the kept pins too, so that an idle worker holds none."""
        self.may_keep = False
        self.rest()

    def listen(self) -> None:
        """Act on what the daemon sent between requests."""
        while wire.has_input(self.socket):
            self._receive()
            self.rest()

    def _apply(self, need: messages.Need, device: Device, compute: Compute, overlap: bool) -> None:
        kept = {b: self._bind(device, b) for b in need.blocks if self.may_keep and b in self._pins}
        if kept:
            self._used += kept
            compute(kept)
            need = messages.Need([block for block in need.blocks if block not in kept])
        if not need.blocks:
            return
        need.release = self._releasable()
        self._send(need)
        waiting, self._on_the_way = set(need.blocks), False
        while waiting:
            arrived = self._arrivals(len(waiting), overlap)
            waiting.difference_update(arrived)
            step = len(need.blocks) if self._plan.zero_copy else COPIED_BLOCKS
            for start in range(0, len(arrived), step):
                if start:
                    device.settle()  # frees the last copies
                compute({b: self._bind(device, b) for b in arrived[start : start + step]})
            if waiting and not self._on_the_way:
                self._release()

    def _arrivals(self, most: int, overlap: bool) -> list[int]:
        """Wait for the daemon's next word, and take all that has come."""
        arrived: list[int] = []
        while True:
            message = self._receive()
            if isinstance(message, messages.ReadFailed):
                raise PyriteError(message.message, "storage")
            if isinstance(message, messages.Ready):
                arrived += [block for block, _ in message.slots]
            # The daemon reads only so far ahead, so even without overlap the wait must end.
            if len(arrived) == most or not (
                wire.has_input(self.socket) if overlap else self.socket.poll(50)
            ):
                return arrived

    def _receive(self) -> wire.Message:
        start = time.perf_counter()
        message = wire.decode(self.socket.recv(), messages.FromPool)
        self.waited += time.perf_counter() - start
        match message:
            case messages.Ready(slots, keep, on_the_way):
                self._pins |= slots
                self.may_keep, self._on_the_way = keep, on_the_way
            case messages.Recall():
                self.may_keep = False
            case messages.Pressure(nbytes):
                self.pressure = nbytes
            case messages.Dropped(segments):
                for number in segments:
                    for mapped in self._segments.values():
                        mapped.pop(number, None)
                    for place in range(size := self._plan.segment_slots):
                        self._bound.pop(number * size + place, None)
        return message

    def _releasable(self) -> list[int]:
        if self.may_keep or not self._pins:
            return []
        for device in self._segments:
            device.settle()
        blocks, self._pins = list(self._pins), {}
        return blocks

    def _release(self) -> None:
        if blocks := self._releasable():
            self._send(messages.Release(blocks))

    def _bind(self, device: Device, block: int) -> Bound:
        slot = self._pins[block]
        if (known := self._bound.get(slot)) and known[0] == block:
            return known[1]
        segment, place = divmod(slot, self._plan.segment_slots)
        stored, layout = self._blocks.pooled[block], self._blocks.layout(block)
        matrices = self._matrices(device, stored, layout, segment, place * self._plan.slot_bytes)
        bound = {name: device.bind(matrix) for name, matrix in matrices.items()}
        if self._plan.zero_copy:  # views, which hold no bytes of their own
            self._bound[slot] = block, bound
        return bound

    def _matrices(
        self, device: Device, block: Block, layout: Layout, number: int, start: int
    ) -> dict[str, Matrix]:
        segment, places = self._segment(device, number), layout.places
        matrices = {}
        for name, stored in block.matrices.items():
            arrays = {
                role: device.view(segment, start + places[t], DTYPES[t.dtype], t.shape)
                for role, t in stored.tensors.items()
            }
            matrices[name] = Matrix(stored.format, stored.rows, stored.cols, arrays)
        return matrices

    def _segment(self, device: Device, number: int) -> Any:
        mapped = self._segments.setdefault(device, {})
        if number not in mapped:
            self._channel.sendall(messages.SEGMENT_NUMBER.pack(number))
            _, (fd,), _, _ = socket.recv_fds(self._channel, messages.SEGMENT_NUMBER.size, 1)
            mapped[number] = device.adopt(map_segment(fd, device.writable_pool))
            os.close(fd)
        return mapped[number]

    def _send(self, message: wire.Message) -> None:
        self.socket.send(wire.encode(message))
