"""The threads that share a kernel's tasks.

Each thread starts on a share of consecutive tasks, so that it streams through memory, and then
takes what is left of the others' shares. The caller is one of them, and so never waits for a
thread that has not started. Between jobs the helpers spin briefly, and then sleep on a pipe.
Helpers that `share_cores` has given up get no share, and wait in Python until they are wanted.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from pyrite.worker.backends.cpu.jit.compiler import Int, kernel
from pyrite.worker.backends.cpu.jit.flow import loop, repeat, when
from pyrite.worker.backends.cpu.jit.memory import Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import TARGET, thread_count
from pyrite.worker.backends.cpu.jit.trace import POINTER, WORD, current, writing
from pyrite.worker.backends.cpu.jit.values import (
    ADDRESS,
    BOOL,
    I32,
    I64,
    Index,
    Value,
    call,
    ceil_div,
    constant,
    llvm_type,
    maximum,
    minimum,
)

# The int64 slots of the shared state. Those that different threads write are 128 bytes apart.
APART = 16
# Of all THREADS, WANTED may work now. SHARES is the number that the running job was divided among.
THREADS, WANTED, READ_END, WRITE_END, FUNCTION, CAPTURES, TASKS, SHARES = range(8)
BUSY, DONE, SLEEPERS, UNCLAIMED = range(APART, 5 * APART, APART)  # the last, once for each share

TASK = ir.FunctionType(ir.VoidType(), [POINTER, WORD])  # takes its captures and its index
TASK_ELEMENTS = 16384  # less is not worth handing to another thread
SPINS_TO_YIELD = 1024  # some 20 µs
SPINS_TO_SLEEP = 24 * SPINS_TO_YIELD


def threaded(function: Callable[..., None]) -> Callable[..., Any]:
    """`kernel`, for a function that uses `parallel`."""
    compiled = kernel(function)

    @functools.cache
    def specialise(*constants: Any) -> Any:
        with _control:
            _start()
        return compiled(*constants)

    return specialise


def share_cores(place: int, among: int) -> int:
    """Use only the `place`th of `among` parts of the cores, and return how many threads that is."""
    count = max(1, len(range(place, thread_count(), among)))
    with _control:
        _start()[WANTED] = count
        _control.notify_all()
    return count


def parallel(count: Value) -> Iterator[Value]:
    """A loop from 0 to `count` whose turns run in any order, on any thread."""
    module = current().function.module
    function = ir.Function(module, TASK, module.get_unique_name("task"))
    function.linkage = "internal"
    function.attributes.add("noinline")  # its stack is given back after each task
    with writing(function) as task:
        yield Value(function.args[1], I64)
    state, alone = _state(), Variable(constant(1, BOOL))
    # If another Python thread has the helpers, this one does without.
    with when(count > 1), when(_update("xchg", state + BUSY, 1).equals(0)):
        state.view(ADDRESS)[FUNCTION] = Value(function, ADDRESS)
        state.view(ADDRESS)[CAPTURES] = Value(task.captures, ADDRESS)
        _lead(state, count)
        _publish(state + BUSY, constant(0, I64))
        alone.value = constant(0, BOOL)
    with when(alone.value):
        for index in loop(0, count):
            current().body.call(function, [task.captures, index.ir])


def parallel_rows(count: Value, size: Value) -> Iterator[Value]:
    """A loop over rows of `size` elements, shared between threads if there are enough."""
    step = ceil_div(TASK_ELEMENTS, maximum(size, 1))
    for task in parallel(ceil_div(count, step)):
        yield from loop(task * step, minimum((task + 1) * step, count))


def _lead(state: Pointer, count: Value) -> None:
    state[TASKS], state[SHARES], state[DONE] = count, _read(state + WANTED), 0
    for share in loop(0, state[SHARES]):
        _publish(_unclaimed(state, share), _start_of(state, share + 1) - _start_of(state, share))
    with when(_read(state + SLEEPERS) > 0):
        sleepers = _update("xchg", state + SLEEPERS, 0)
        call("write", WORD, state[WRITE_END].cast(I32), state.address, sleepers)
    _work(state, constant(0, I64))
    spins = Variable(0)
    for _ in repeat(lambda: _read(state + DONE) < count):
        _spin(spins, 8 * SPINS_TO_YIELD)


@kernel
def _help(thread: Int) -> None:
    """Returns when it wakes to find that it is no longer wanted."""
    state, spins, wanted = _state(), Variable(0), Variable(constant(1, BOOL))
    for _ in repeat(lambda: wanted.value):
        _spin(spins, SPINS_TO_YIELD)
        with when(spins.value > SPINS_TO_SLEEP):
            _update("add", state + SLEEPERS, 1)
            unused = (state + SLEEPERS + 1).address
            call("read", WORD, state[READ_END].cast(I32), unused, constant(1, I64))
            spins.value, wanted.value = constant(0, I64), thread < _read(state + WANTED)
        with when(_read(_unclaimed(state, thread)) > 0):
            _work(state, thread)
            spins.value = constant(0, I64)


def _work(state: Pointer, thread: Value) -> None:
    for turn in loop(thread, thread + state[THREADS]):
        share = turn % state[THREADS]
        unclaimed, done = _unclaimed(state, share), Variable(0)
        with when(_read(unclaimed) > 0):
            left = Variable(_update("sub", unclaimed, 1))
            for _ in repeat(lambda left=left: left.value > 0):  # type: ignore[misc]
                # The job is read only after a claim, which keeps it from ending.
                function = current().body.load((state + FUNCTION).address.ir, typ=TASK.as_pointer())
                index = _start_of(state, share + 1) - left.value
                current().body.call(function, [state.view(ADDRESS)[CAPTURES].ir, index.ir])
                done.value += 1
                left.value = _update("sub", unclaimed, 1)
            _update("add", state + DONE, done.value)


def _spin(spins: Variable, yield_every: int) -> None:
    if TARGET.x86:
        call("llvm.x86.sse2.pause", None)
    else:
        call("llvm.aarch64.isb", None, constant(15, I32))
    spins.value += 1
    with when((spins.value % yield_every).equals(0)):
        call("sched_yield", llvm_type(I32))


def _start_of(state: Pointer, share: Value) -> Value:
    return state[TASKS] * share // state[SHARES]


def _unclaimed(state: Pointer, share: Value) -> Pointer:
    return state + UNCLAIMED + share * APART


def _read(slot: Pointer) -> Value:
    return Value(current().body.load_atomic(slot.address.ir, "acquire", 8, typ=WORD), I64)


def _publish(slot: Pointer, value: Value) -> None:
    address = (slot + 0).address.ir
    address.type = WORD.as_pointer()  # llvmlite's atomic store wants a typed pointer
    current().body.store_atomic(value.ir, address, "release", 8)


def _update(operation: str, slot: Pointer, value: Index) -> Value:
    """Changes a slot atomically, and gives what it held."""
    operand = value.ir if isinstance(value, Value) else WORD(value)
    return Value(current().body.atomic_rmw(operation, slot.address.ir, operand, "acq_rel"), I64)


def _state() -> Pointer:
    module = current().function.module
    if "pyrite_threads" not in module.globals:
        ir.GlobalVariable(module, WORD, "pyrite_threads")
    # Through an integer, or LLVM would take the state to be one word long.
    address = current().body.ptrtoint(module.globals["pyrite_threads"], WORD)
    return Pointer(Value(current().body.inttoptr(address, POINTER), ADDRESS), I64)


_control = threading.Condition()  # held to start the helpers, or to change how many are wanted


@functools.cache
def _start() -> Any:
    count = thread_count()
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    address = libc.calloc(UNCLAIMED + count * APART, 8)  # outlives Python, as the helpers do
    state = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    state[THREADS], state[WANTED], state[READ_END], state[WRITE_END] = count, count, *os.pipe()
    llvm.add_symbol("pyrite_threads", address)

    def serve(thread: int, work: Callable[[int], None]) -> None:
        while True:
            work(thread)
            with _control:
                _control.wait_for(lambda: thread < state[WANTED])

    for thread in range(1, count):
        threading.Thread(target=serve, args=(thread, _help()), name="kernels", daemon=True).start()
    return state
