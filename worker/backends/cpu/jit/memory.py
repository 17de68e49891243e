"""Pointers, variables and NumPy arrays, as a kernel sees them."""

from typing import Any

from pyrite.worker.backends.cpu.jit.target import LANES
from pyrite.worker.backends.cpu.jit.trace import current
from pyrite.worker.backends.cpu.jit.values import (
    ADDRESS,
    BITS,
    BOOL,
    F32,
    I32,
    I64,
    U8,
    Index,
    Value,
    alike,
    call,
    constant,
    intrinsic,
    llvm_type,
    minimum,
)

LINE = 64  # bytes in a cache line


class Pointer:
    """An address of elements of one kind. It assumes no alignment."""

    def __init__(self, address: Value, kind: str = U8) -> None:
        self.address, self.kind = address, kind

    def view(self, kind: str) -> "Pointer":
        return Pointer(self.address, kind)

    def __add__(self, index: Index) -> "Pointer":
        offset, element = [alike(index)[0].ir], llvm_type(self.kind)
        moved = current().body.gep(self.address.ir, offset, source_etype=element)
        return Pointer(Value(moved, ADDRESS), self.kind)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Value | float) -> None:
        self.store(index, value if isinstance(value, Value) else constant(value, self.kind))

    def load(self, index: Index = 0, lanes: int = LANES, count: Index | None = None) -> Value:
        """A vector. Lanes from `count` on are zero, and their memory is not touched."""
        address, vector = (self + index).address, llvm_type(self.kind, lanes)
        if (mask := first_lanes(count, lanes)) is None:
            return Value(current().body.load(address.ir, align=1, typ=vector), self.kind)
        zero = Value(vector(None), self.kind)
        return intrinsic("masked.load.{}.p0", zero, address, constant(1, I32), mask, zero)

    def store(self, index: Index, value: Value, count: Index | None = None) -> None:
        assert value.kind == self.kind, (value.kind, self.kind)
        address = (self + index).address
        if (mask := first_lanes(count, value.lanes)) is None:
            current().body.store(value.ir, address.ir, align=1)
        else:
            name = f"llvm.masked.store.v{value.lanes}{llvm_type(self.kind).intrinsic_name}.p0"
            call(name, None, value, address, constant(1, I32), mask)

    def prefetch(self, size: int) -> None:
        """Asks for `size` bytes in the L2 cache. Any address is harmless.

        Asking for them in L1 streams weights a fifth more slowly on Zen 4.
        """
        read, locality, data = (constant(number, I32) for number in (0, 2, 1))
        for offset in range(0, size, LINE):
            call("llvm.prefetch.p0", None, (self.view(U8) + offset).address, read, locality, data)


def first_lanes(count: Index | None, lanes: int = LANES) -> Value | None:
    """A mask of the first `count` lanes, or None if that is known to be all."""
    if isinstance(count, Value):
        return constant(range(lanes), I32) < minimum(count, lanes).cast(I32)
    if count is None or count >= lanes:
        return None
    return constant([int(lane < count) for lane in range(lanes)], BOOL)


def scratch(kind: str, count: Index) -> Pointer:
    """Memory on this thread's stack, until the kernel or task returns."""
    size = count * (BITS[kind] // 8)
    return Pointer(Value(current().reserve(getattr(size, "ir", size)), ADDRESS), kind)


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value | int) -> None:
        (value,) = alike(initial)
        self._kind, self._slot = value.kind, current().entry.alloca(value.ir.type)
        self.value = value

    @property
    def value(self) -> Value:
        return Value(current().body.load(self._slot), self._kind)

    @value.setter
    def value(self, value: Value) -> None:
        current().body.store(value.ir, self._slot)


class Array:
    """A NumPy array, read through the fields that NumPy's C interface fixes.

    Passing the object costs a tenth of what asking Python for its address does.
    """

    def __init__(self, address: Value) -> None:
        fields = (Pointer(address) + object.__basicsize__).view(ADDRESS)
        self._data = fields[0]
        self.shape, self.strides = Pointer(fields[2], I64), Pointer(fields[3], I64)

    def at(self, *indices: Any, kind: str = F32) -> Pointer:
        """Where the element is whose leading indices these are."""
        start = Pointer(self._data)
        for axis, index in enumerate(indices):
            start += self.strides[axis] * index
        return start.view(kind)
