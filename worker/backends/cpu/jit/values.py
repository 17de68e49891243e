"""Scalars and vectors whose operators write LLVM instructions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir

from pyrite.worker.backends.cpu.jit.trace import POINTER, current

# Kinds of element have NumPy's names. The 16-bit floats are only stored, so they travel as bits.
BOOL, U8, U16, I32, I64 = "bool", "uint8", "uint16", "int32", "int64"
BF16, F16, F32, F64, ADDRESS = "bfloat16", "float16", "float32", "float64", "address"
BITS = {BOOL: 1, U8: 8, U16: 16, BF16: 16, F16: 16, I32: 32, F32: 32, I64: 64, F64: 64, ADDRESS: 64}
_SPECIAL = {F32: ir.FloatType(), F64: ir.DoubleType(), ADDRESS: POINTER}


def llvm_type(kind: str, lanes: int = 1) -> Any:
    element = _SPECIAL[kind] if kind in _SPECIAL else ir.IntType(BITS[kind])
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _arithmetic(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[..., "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        a, b = alike(other, self) if swap else alike(self, other)
        write = getattr(current().body, on_floats if a.floating else on_ints)
        return Value(write(a.ir, b.ir), a.kind)

    return operator


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        a, b = alike(self, other)
        ints = "icmp_signed" if a.kind in (I32, I64) else "icmp_unsigned"
        write = getattr(current().body, "fcmp_ordered" if a.floating else ints)
        return Value(write(symbol, a.ir, b.ir), BOOL)

    return operator


class Value:
    """What a kernel computes at run time. Numbers and scalars spread over a vector's lanes."""

    def __init__(self, value: Any, kind: str) -> None:
        self._value, self.kind = value, kind
        self.lanes: int = getattr(value.type, "count", 1)
        self.floating = kind in (F32, F64)

    @property
    def ir(self) -> Any:
        return current().use(self._value)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of what is not negative
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("This is known only at run time: use `when` or `where`.")

    def __getitem__(self, lane: int) -> "Value":
        return Value(current().body.extract_element(self.ir, constant(lane, I32).ir), self.kind)

    def cast(self, kind: str, signed: bool = False) -> "Value":
        """The same number as another kind."""
        wider, to_float = BITS[kind] > BITS[self.kind], kind in (F32, F64)
        if self.floating:
            name = "fpext" if wider else "fptrunc"
        else:
            name = "sitofp" if to_float else ("sext" if signed else "zext") if wider else "trunc"
        return Value(getattr(current().body, name)(self.ir, llvm_type(kind, self.lanes)), kind)

    def view(self, kind: str) -> "Value":
        """The same bits as another kind."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return Value(current().body.bitcast(self.ir, llvm_type(kind, lanes)), kind)

    def spread(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        empty = llvm_type(self.kind, lanes)(None)
        first = current().body.insert_element(empty, self.ir, constant(0, I32).ir)
        return Value(first, self.kind).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """The given lanes, where those of `other` are numbered after this vector's."""
        order = constant(list(lanes), I32).ir
        second = self if other is None else other
        return Value(current().body.shuffle_vector(self.ir, second.ir, order), self.kind)

    def split(self, lanes: int) -> list["Value"]:
        if lanes == 1:
            return [self[lane] for lane in range(self.lanes)]
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def join(self, other: "Value") -> "Value":
        return self.pick(range(2 * self.lanes), other)


Index = Value | int


def constant(number: float | Sequence[float], kind: str) -> Value:
    if isinstance(number, Sequence):
        return Value(llvm_type(kind, len(number))(list(number)), kind)
    return Value(llvm_type(kind)(number), kind)


def alike(*operands: Value | float) -> list[Value]:
    """The operands with one kind and one number of lanes. Numbers alone are int64."""
    kinds = {operand.kind for operand in operands if isinstance(operand, Value)} or {I64}
    assert len(kinds) == 1, kinds
    kind = kinds.pop()
    values = [each if isinstance(each, Value) else constant(each, kind) for each in operands]
    return [value.spread(max(each.lanes for each in values)) for value in values]


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    a, b = (value.spread(max(condition.lanes, value.lanes)) for value in alike(yes, no))
    return Value(current().body.select(condition.ir, a.ir, b.ir), a.kind)


def minimum(a: Value, b: Value | float) -> Value:
    """The lesser, or `a` if either is NaN."""
    return where(a > b, b, a)


def maximum(a: Value, b: Value | float) -> Value:
    """The greater, or `a` if either is NaN."""
    return where(a < b, b, a)


def ceil_div(a: Any, b: Index) -> Any:
    return (a + b - 1) // b


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a C library function. `{}` in a name stands for `result`."""
    if "{}" in name:
        vector = isinstance(result, ir.VectorType)
        code = (
            f"v{result.count}{result.element.intrinsic_name}" if vector else result.intrinsic_name
        )
        name = name.format(code)
    operands = [getattr(argument, "ir", argument) for argument in arguments]
    module = current().function.module
    if name not in module.globals:
        signature = ir.FunctionType(result or ir.VoidType(), [each.type for each in operands])
        ir.Function(module, signature, name)
    return current().body.call(module.globals[name], operands)


def intrinsic(name: str, like: Value, *arguments: Any) -> Value:
    """Calls an intrinsic whose result has the type of `like`."""
    return Value(call(f"llvm.{name}", llvm_type(like.kind, like.lanes), *arguments), like.kind)


def fma(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """a * b + c."""
    operands = alike(a, b, c)
    return intrinsic("fmuladd.{}", operands[0], *operands)
