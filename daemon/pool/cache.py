"""Which block is in which slot: a state machine with no sockets, files or clock.

The pin contract:

1. An owner may read a slot only while it holds a pin on the block in it.
2. A block is pinned for an owner when `need` or `loaded` hands it over, and only if it is whole.
3. A slot that is pinned or being read into is never reused or retired.
4. A pin ends with `release`, which a worker sends only after its back end has evaluated
   everything that reads the slot, or with `forget`, when the owner has given up or died.
5. An owner releases what it holds before it waits for more, unless all that it awaits has a
   slot. So one slot is enough for every request to end; more let reading overlap computing.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

Owner = bytes


class Policy(Protocol):
    def distance(self, blocks: np.ndarray) -> np.ndarray:
        """A score for each block. The highest is evicted first."""


@dataclass
class _Account:
    pins: set[int] = field(default_factory=set)
    waiting: dict[int, None] = field(default_factory=dict)  # in the order asked
    guesses: dict[int, None] = field(default_factory=dict)
    ahead: set[int] = field(default_factory=set)  # read for this owner and not yet released


class Cache:
    def __init__(self, blocks: int, policy: Policy, ring: int) -> None:
        """`ring` bounds the blocks that may be read ahead of an owner at others' expense, so
        that prefill, which scans every expert, turns over a few slots and not the whole cache."""
        self.policy = policy
        self.ring = ring
        self.slots: dict[int, int | None] = {}  # each slot's block
        self.slot_of: dict[int, int] = {}  # blocks that are resident or loading
        self.loading: set[int] = set()
        self.hits = self.misses = 0
        self.wrong_guesses: list[int] = []  # read whole and not used; the caller empties it
        self._free: list[int] = []
        self._pins = np.zeros(blocks, np.int32)
        self._resident = np.zeros(blocks, bool)
        self._guessed: set[int] = set()  # read on a guess that is still open
        self._accounts: dict[Owner, _Account] = defaultdict(_Account)

    @property
    def holds_everything(self) -> bool:
        return len(self.slots) >= len(self._pins)

    @property
    def pinned(self) -> int:
        return int(np.count_nonzero(self._pins))

    def is_resident(self, block: int) -> bool:
        return bool(self._resident[block])

    def awaiting(self, block: int) -> list[Owner]:
        return [owner for owner, account in self._accounts.items() if block in account.waiting]

    def awaited_by(self, owner: Owner) -> Iterable[int]:
        return self._accounts[owner].waiting

    def is_guessed(self, block: int) -> bool:
        return any(block in account.guesses for account in self._accounts.values())

    def need(self, owner: Owner, blocks: Iterable[int], guesses: Iterable[int] = ()) -> list[int]:
        """Pin and return the blocks that are resident. The others follow through `loaded`."""
        account, present = self._accounts[owner], []
        for block in blocks:
            if self._resident[block] and block not in self._guessed:
                self.hits += 1
            else:
                self.misses += 1
            self._guessed.discard(block)
            if self._resident[block]:
                self._pin(account, block)
                present.append(block)
            else:
                account.waiting[block] = None
        self._replace_guesses(account, guesses)
        return present

    def release(self, owner: Owner, blocks: Iterable[int]) -> None:
        account = self._accounts[owner]
        for block in blocks:
            account.pins.remove(block)
            account.ahead.discard(block)
            self._pins[block] -= 1

    def forget(self, owner: Owner) -> None:
        account = self._accounts[owner]
        self.release(owner, list(account.pins))
        self._replace_guesses(account, ())
        del self._accounts[owner]

    def next_demand(self) -> int | None:
        """Give a slot to an awaited block, which is then loading."""
        for owner, account in self._accounts.items():
            block = next((b for b in account.waiting if b not in self.slot_of), None)
            in_hand = sum(b in account.waiting or b in account.pins for b in account.ahead)
            may_evict = in_hand < self.ring
            if block is not None and self._place(block, may_evict, spare_guesses=False):
                account.ahead.add(block)
                self._accounts[owner] = self._accounts.pop(owner)  # owners take turns
                return block
        return None

    def next_guess(self) -> int | None:
        """The same for a guess, once every awaited block is on its way."""
        accounts = self._accounts.values()
        if any(block not in self.slot_of for account in accounts for block in account.waiting):
            return None
        for account in accounts:
            block = next((b for b in account.guesses if b not in self.slot_of), None)
            may_evict = len(account.ahead) < self.ring
            if block is not None and self._place(block, may_evict, spare_guesses=True):
                account.ahead.add(block)
                self._guessed.add(block)
                return block
        return None

    def warm(self, block: int) -> bool:
        """Start loading a block that nobody has asked for, if that evicts nothing."""
        return block not in self.slot_of and self._place(block, False, spare_guesses=True)

    def loaded(self, block: int) -> list[Owner]:
        """Pin a block that has arrived for those who await it, and return them."""
        self.loading.remove(block)
        self._resident[block] = True
        owners = self._end_wait(block)
        for owner in owners:
            self._pin(self._accounts[owner], block)
        return owners

    def failed(self, block: int) -> list[Owner]:
        """Free the slot of a read that failed, and return those who awaited it."""
        self.cancelled(block)
        for account in self._accounts.values():
            account.guesses.pop(block, None)
        return self._end_wait(block)

    def cancelled(self, block: int) -> None:
        """Free the slot of a read that was stopped. The block is read anew if it is wanted."""
        self.loading.remove(block)
        self._vacate(block)

    def add_slots(self, slots: Sequence[int]) -> None:
        self.slots |= dict.fromkeys(slots)
        self._free[:0] = reversed(slots)

    def worth(self, slots: Iterable[int]) -> float | None:
        """What retiring these slots would lose, or None while one of them is in use."""
        blocks = [block for slot in slots if (block := self.slots[slot]) is not None]
        if self._pins[blocks].any() or self.loading.intersection(blocks):
            return None
        return float((1 / (1 + self.policy.distance(np.array(blocks, int)))).sum())

    def retire(self, slots: Sequence[int]) -> None:
        assert self.worth(slots) is not None
        for slot in slots:
            if (block := self.slots[slot]) is not None:
                self._vacate(block)
            del self.slots[slot]
        self._free = [slot for slot in self._free if slot in self.slots]

    def check(self) -> None:
        """Assert the invariants."""
        resident = set(np.flatnonzero(self._resident).tolist())
        assert resident.isdisjoint(self.loading) and resident | self.loading == set(self.slot_of)
        assert sorted([*self._free, *self.slot_of.values()]) == sorted(self.slots)
        assert all(self.slots[slot] == block for block, slot in self.slot_of.items())
        pins = [block for account in self._accounts.values() for block in account.pins]
        assert resident.issuperset(pins)
        assert np.array_equal(
            np.bincount(np.array(pins, int), minlength=len(self._pins)), self._pins
        )

    def _pin(self, account: _Account, block: int) -> None:
        assert block not in account.pins
        account.pins.add(block)
        self._pins[block] += 1

    def _end_wait(self, block: int) -> list[Owner]:
        owners = self.awaiting(block)
        for owner in owners:
            del self._accounts[owner].waiting[block]
        return owners

    def _replace_guesses(self, account: _Account, guesses: Iterable[int]) -> None:
        old, account.guesses = account.guesses, dict.fromkeys(guesses)
        for block in old:
            if block in account.guesses or block in account.waiting or block in account.pins:
                continue
            account.ahead.discard(block)
            if block in self._guessed and not self.is_guessed(block):
                self._guessed.remove(block)
                if self._resident[block]:
                    self.wrong_guesses.append(block)

    def _place(self, block: int, may_evict: bool, spare_guesses: bool) -> bool:
        if not self._free and not (may_evict and self._evict(spare_guesses)):
            return False
        slot = self._free.pop()
        self.slots[slot], self.slot_of[block] = block, slot
        self.loading.add(block)
        return True

    def _evict(self, spare_guesses: bool) -> bool:
        unpinned = self._resident & (self._pins == 0)
        unwanted = unpinned.copy()
        for account in self._accounts.values():
            unwanted[list(account.guesses)] = False
        candidates = np.flatnonzero(unwanted if spare_guesses or unwanted.any() else unpinned)
        if len(candidates):
            self._vacate(int(candidates[self.policy.distance(candidates).argmax()]))
        return bool(len(candidates))

    def _vacate(self, block: int) -> None:
        slot = self.slot_of.pop(block)
        self.slots[slot] = None
        self._free.append(slot)
        self._resident[block] = False
        self._guessed.discard(block)
        for account in self._accounts.values():
            account.ahead.discard(block)
