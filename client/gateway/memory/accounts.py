"""The gateway's memory. Each connection and request books what it needs before it uses it.

1. The accounts together stay within `FREE_BYTES` and what the pool has granted.
2. A large account must leave some of that unused, so that small requests keep passing.
3. Bodies of like size share a lane. All but the largest in it stop receiving once they hold
   `LANE_BYTES` together, so that one of them can always finish.
4. A client that is too slow loses its memory, but only when somebody else is waiting for it.
5. Freed memory goes to the newest waiter, since those before it may be clients that have stalled.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pyrite.client.gateway.memory.allocator import trim
from pyrite.client.gateway.memory.lease import Lease
from pyrite.shared.errors import PyriteError
from pyrite.shared.sizes import MiB

FREE_BYTES = 4 * MiB  # the planner counts this as part of the gateway's runtime
LANE_BYTES = 2 * MiB
FIRST_BYTES = 16 << 10  # of a body, which are in no lane
# An answer leaves less unused than a body does, because the model's work on it would be lost.
BODY_HEADROOM, ANSWER_HEADROOM = 5 * MiB, 3 * MiB
PATIENCE_SECONDS = 10.0
MAX_WAITING = 64  # small bodies. Each lane of large ones takes half as many.
WAITING_BYTES = 208 << 10  # what the kernel and uvicorn buffer of a body that waits
SLOW_BYTES_PER_SECOND, SLOW_SECONDS = MiB, 1.0  # a client is slow once it is this far behind
UNTRIMMED_BYTES = 2 * MiB  # the next request may be unable to reuse the blocks that were freed
SETTLE_SECONDS = 1.0  # a lease outlasts its use by this, to save the next request from asking


class Account:
    def __init__(self, ledger: "Ledger") -> None:
        self.ledger = ledger
        self.nbytes = 0
        self.lane = 0  # 0 for none, then 1 for small bodies and higher for large ones
        self.receiving = False
        self.waited = 0.0  # for memory, since the body began
        self.drop: Callable[[], None] | None = None  # set while we wait for the client
        self._behind = self._since = 0.0

    async def hold(self, nbytes: int) -> None:
        """Book this much in all. Raises `busy` if it cannot be had soon."""
        if not self.try_hold(nbytes):
            await self.ledger.wait(self, nbytes)

    def try_hold(self, nbytes: int) -> bool:
        self.shrink(nbytes)
        return nbytes == self.nbytes or self.ledger.book(self, nbytes)

    def shrink(self, nbytes: int) -> None:
        if (freed := self.nbytes - nbytes) > 0:
            self.nbytes = nbytes
            self.ledger.released(self, freed)

    def close(self) -> None:
        self.ledger.waiting.pop(self, None)  # a task that was cancelled may not have run yet
        self.shrink(0)

    def headroom(self, nbytes: int) -> int:
        if self.lane:
            return BODY_HEADROOM if self.lane > 1 or nbytes > 4 * MiB else 0
        return ANSWER_HEADROOM if nbytes > MiB else 0

    @contextmanager
    def awaiting_client(self, drop: Callable[[], None]) -> Iterator[None]:
        self.drop, self._since = drop, time.monotonic()
        try:
            yield
        finally:
            self.drop = None
            self._behind += time.monotonic() - self._since

    def moved(self, nbytes: int) -> None:
        self._behind = max(0.0, self._behind - nbytes / SLOW_BYTES_PER_SECOND)

    @property
    def is_slow(self) -> bool:
        return bool(self.drop) and self._behind + time.monotonic() - self._since > SLOW_SECONDS


class Ledger:
    def __init__(self, lease: Lease) -> None:
        self._lease, lease.on_grant = lease, self._wake
        # The most for one account. The rest is for its lane, and for connections.
        self.most = FREE_BYTES + lease.limit - BODY_HEADROOM - 2 * LANE_BYTES
        self.waiting: dict[Account, tuple[int, asyncio.Event]] = {}
        self._accounts: set[Account] = set()
        self._untrimmed = 0
        self._waking = False
        self._settling: asyncio.TimerHandle | None = None

    def book(self, account: Account, nbytes: int) -> bool:
        rivals = self._ahead_in_lane(account, nbytes)
        if rivals or self._need(account, nbytes) > self._lease.granted:
            return False
        account.nbytes = nbytes
        self._accounts.add(account)
        return True

    async def wait(self, account: Account, nbytes: int) -> None:
        began, booked = time.monotonic(), asyncio.Event()
        self.waiting[account] = nbytes, booked
        try:
            while not (booked.is_set() or self.book(account, nbytes)):
                waited = time.monotonic() - began
                if self._is_crowded_out(account) or account.waited + waited > PATIENCE_SECONDS:
                    message = "Other requests are using the memory for this. Try again shortly."
                    raise PyriteError(message, "busy")
                self._make_room(account, nbytes, waited)
                with suppress(TimeoutError):
                    async with asyncio.timeout(SLOW_SECONDS / 4):
                        await booked.wait()
        finally:
            self.waiting.pop(account, None)
            account.waited = account.waited + time.monotonic() - began if account.lane else 0.0
            self._settle_later()

    def released(self, account: Account, nbytes: int) -> None:
        if not account.nbytes:
            self._accounts.discard(account)
        self._untrimmed += nbytes
        self._wake()
        self._settle_later()

    def _is_crowded_out(self, account: Account) -> bool:
        lane = [each for each in self.waiting if each.lane == account.lane and each.receiving]
        most = MAX_WAITING if account.lane == 1 else MAX_WAITING // 2
        return bool(account.lane) and account in lane[:-most]

    def _make_room(self, account: Account, nbytes: int, waited: float) -> None:
        if not (rivals := self._ahead_in_lane(account, nbytes)):
            if (need := self._need(account, nbytes)) <= self._lease.limit:
                return self._lease.want(max(need, self._lease.wanted))
            # Memory is mostly short for a moment only, while some large body is being decoded.
            rivals = list(self._accounts) if waited > SLOW_SECONDS else []
        slow = [each for each in rivals if each.is_slow]
        largest = max((each.nbytes for each in slow), default=0)
        for each in slow:
            if each.drop and 2 * each.nbytes > largest:
                drop, each.drop = each.drop, None
                drop()

    def _need(self, account: Account, nbytes: int) -> int:
        """The lease at which `account` could hold `nbytes`."""
        return self._used() - account.nbytes + nbytes + account.headroom(nbytes) - FREE_BYTES

    def _used(self) -> int:
        buffers = WAITING_BYTES * sum(each.receiving for each in self.waiting)
        return buffers + sum(each.nbytes for each in self._accounts)

    def _ahead_in_lane(self, account: Account, nbytes: int) -> list[Account]:
        """The accounts for which this one must wait."""
        if not (account.lane and account.receiving):
            return []
        lane = (each for each in self._accounts if each.lane == account.lane)
        others = [each for each in lane if each.nbytes > FIRST_BYTES and each is not account]
        sizes = [each.nbytes for each in others]
        leads = account.nbytes >= max(sizes, default=0)
        return [] if leads or sum(sizes) + nbytes - max(nbytes, *sizes) <= LANE_BYTES else others

    def _wake(self) -> None:
        if not self._waking:
            self._waking = True
            asyncio.get_running_loop().call_soon(self._share_out)

    def _share_out(self) -> None:
        self._waking = False
        if self._untrimmed > UNTRIMMED_BYTES:
            self._untrimmed = 0
            trim()
        for account, (nbytes, booked) in reversed(list(self.waiting.items())):
            if self.book(account, nbytes):
                del self.waiting[account]
                booked.set()

    def _settle_later(self) -> None:
        if self._lease.wanted and not self._settling:
            self._settling = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._settle)

    def _settle(self) -> None:
        """Give the pool what is no longer needed."""
        self._settling = None
        headroom = max((each.headroom(each.nbytes) for each in self._accounts), default=0)
        need = self._used() + headroom - FREE_BYTES
        if not self.waiting and need < self._lease.wanted:
            trim()
            self._lease.want(need)
