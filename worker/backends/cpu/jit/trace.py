"""The LLVM function that is being written while a kernel's Python runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

POINTER = ir.PointerType()
WORD = ir.IntType(64)
MAX_CAPTURES = 64


class Function:
    """A kernel, or a task: a function nested in a kernel, which may use the kernel's scalars."""

    def __init__(self, function: ir.Function, outer: "Function | None" = None) -> None:
        self.function, self.outer = function, outer
        self.entry = ir.IRBuilder(function.append_basic_block())
        self.body = ir.IRBuilder(function.append_basic_block())
        self.captures = outer.reserve(8 * MAX_CAPTURES) if outer else None
        self._captured: dict[int, Any] = {}

    def reserve(self, size: Any) -> Any:
        """Bytes on the stack. A size known only at run time must not be reserved in a loop."""
        builder = self.entry if isinstance(size, int) else self.body
        memory = builder.alloca(ir.IntType(8), size)
        memory.align, memory.type = 64, POINTER
        return memory

    def use(self, value: Any) -> Any:
        """`value` as this function sees it: one of the outer function's is passed in memory."""
        owner = value.function if isinstance(value, ir.Instruction) else getattr(value, "parent", 0)
        if self.outer is None or owner is not self.outer.function:
            return value
        if id(value) not in self._captured:
            assert len(self._captured) < MAX_CAPTURES and not isinstance(value.type, ir.VectorType)
            slot = [WORD(len(self._captured))]
            self.outer.body.store(
                value, self.outer.body.gep(self.captures, slot, source_etype=WORD)
            )
            address = self.entry.gep(self.function.args[0], slot, source_etype=WORD)
            self._captured[id(value)] = self.entry.load(address, typ=value.type)
        return self._captured[id(value)]


_open: list[Function] = []


def current() -> Function:
    return _open[-1]


@contextmanager
def writing(function: ir.Function) -> Iterator[Function]:
    """Sends all that is traced in the block to `function`."""
    function.attributes.add("nounwind")
    depth = len(_open)
    written = Function(function, current() if _open else None)
    _open.append(written)
    try:
        yield written
        written.entry.branch(function.blocks[1])
        written.body.ret_void()
    finally:
        del _open[depth:]
