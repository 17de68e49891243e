"""Turns a traced Python function into machine code, and keeps that code on disk."""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from pyrite.worker.backends.cpu.jit.memory import Array, Pointer
from pyrite.worker.backends.cpu.jit.target import TARGET
from pyrite.worker.backends.cpu.jit.trace import writing
from pyrite.worker.backends.cpu.jit.values import ADDRESS, F32, I64, Value, llvm_type

Int = Annotated[Value, I64]
Float = Annotated[Value, F32]

# By annotation: how ctypes passes an argument, its kind, and what the kernel receives.
_ARGUMENTS: dict[Any, tuple[Any, str, Callable[[Value], Any]]] = {
    Array: (ctypes.py_object, ADDRESS, Array),
    Pointer: (ctypes.c_char_p, ADDRESS, Pointer),
    Int: (ctypes.c_int64, I64, lambda value: value),
    Float: (ctypes.c_float, F32, lambda value: value),
}
_lock = threading.Lock()


def kernel(function: Callable[..., None]) -> Callable[..., Any]:
    """Makes `function(*constants, /, *arguments)` callable as `function(*constants)(*arguments)`.

    Each set of constants is compiled on its first use. The code runs without the GIL and checks
    nothing: its caller vouches for the arrays' types and shapes.
    """
    parameters = inspect.signature(function).parameters.values()
    arguments = [_ARGUMENTS[p.annotation] for p in parameters if p.kind != p.POSITIONAL_ONLY]

    def trace(name: str, constants: tuple[Any, ...]) -> str:
        module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [llvm_type(kind) for _, kind, _ in arguments])
        with writing(ir.Function(module, signature, name)) as written:
            pairs = zip(written.function.args, arguments, strict=True)
            function(*constants, *(wrap(Value(value, kind)) for value, (_, kind, wrap) in pairs))
        return str(module)

    @functools.cache
    def specialise(*constants: Any) -> Any:
        key = repr((_version(), TARGET, function.__module__, constants)).encode()
        name = f"{function.__name__.strip('_')}_{hashlib.sha256(key).hexdigest()[:24]}"
        with _lock:
            address = load(name, lambda: compile_object(trace(name, constants)))
        return ctypes.CFUNCTYPE(None, *(passed for passed, _, _ in arguments))(address)

    return specialise


def compile_object(source: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = TARGET.triple, str(machine.target_data)
    module.verify()
    # The kernels are vectorised and unrolled as they should be.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def load(name: str, build: Callable[[], bytes]) -> int:
    """The address of a function, whose code is built unless the cache holds it intact."""
    engine = _engine()
    if not engine.get_function_address(name):
        path = platformdirs.user_cache_path("pyrite") / "kernels" / name
        engine.add_object_file(llvm.ObjectFileRef.from_data(cached(path, build)))
        engine.finalize_object()
    return engine.get_function_address(name)


def cached(path: Path, build: Callable[[], bytes]) -> bytes:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = build()
    # Without a cache, each start compiles. The digest catches a file that is half written.
    with contextlib.suppress(OSError):
        os.makedirs(path.parent, mode=0o700, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def _version() -> str:
    """Changes with any file of the compiler or the kernels, since tracing goes through many."""
    files = sorted(Path(__file__).parent.parent.glob("*/*.py"))
    sources = b"".join(path.read_bytes() for path in files)
    return f"{llvmlite.__version__} {object.__basicsize__} {hashlib.sha256(sources).hexdigest()}"


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TARGET.triple).create_target_machine(
        TARGET.cpu, TARGET.features, reloc="static" if TARGET.x86 else "default", jit=True
    )


@functools.cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    # Never freed, as helper threads are inside its code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
