"""How each weight format is read. Every product but that in `fixed` is built on these readers."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from pyrite.shared.checkpoint.formats import Format
from pyrite.worker.backends.cpu.jit.memory import Array, Pointer, Variable
from pyrite.worker.backends.cpu.jit.target import LANES, TARGET
from pyrite.worker.backends.cpu.jit.values import (
    ADDRESS,
    BF16,
    BITS,
    F16,
    F32,
    I32,
    I64,
    U8,
    U16,
    Index,
    Value,
    ceil_div,
    constant,
    fma,
    maximum,
    where,
)
from pyrite.worker.backends.cpu.jit.vectors import (
    apply_to_codes,
    bits_of,
    count_bits,
    expand,
    interleave,
    look_up,
    unpack,
    widen,
)

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]

# Gives a step of a row's weights, from a column and the number that are left, as vectors of any
# float. Steps must be taken in order. If a row can end within one, pass that number to `load`.
Row = Callable[[Index, Index], list[Value]]
# Adds such a step, times the same step of each token, to that token's total.
Adder = Callable[[Index, Index, list[Variable]], None]


class Encoding(NamedTuple):
    """All that the compiled code depends on."""

    format: Format
    kinds: tuple[tuple[str, str], ...]  # each array's role, and the kind of its elements
    ragged: bool  # whether rows end within a step
    exact: bool = False  # whether activations must stay in float32, however coarse the weights

    def kind(self, role: str) -> str | None:
        return dict(self.kinds).get(role)

    @property
    def paired(self) -> bool:
        """Whether bulk products multiply pairs of bfloat16. Finer weights stay in float32."""
        if self.exact or (self.format.kind == "dense" and self.kind("weight") != BF16):
            return False
        return TARGET.has("avx512bf16") and self.kind("biases") != F32


class Reader:
    """Reads one matrix, given its arrays' addresses. A subclass has its `Format`'s name."""

    by_kind: ClassVar[dict[str, type["Reader"]]] = {}
    step = 32  # columns

    def __init_subclass__(cls) -> None:
        Reader.by_kind[cls.__name__.lower()] = cls

    def __init__(self, encoding: Encoding, arrays: Pointer, cols: Value) -> None:
        self.encoding, self.format, self.cols = encoding, encoding.format, cols
        self.data = {
            role: Array(arrays[index]).at(kind=kind if kind in BITS else I32)
            for index, (role, kind) in enumerate(encoding.kinds)
        }

    def row(self, row: Value) -> Row:
        raise NotImplementedError

    def bits(self) -> dict[str, int]:
        """The bits that each weight takes in each of the large arrays."""
        return {"weight": 8}

    def start(self, role: str, row: Value) -> Pointer:
        return self.data[role].view(U8) + row * (self.cols * self.bits()[role] // 8)

    def prefetch(self, row: Value, offset: Index, count: int, ahead: int = 0) -> None:
        """Asks for `count` weights, `offset` weights and `ahead` bytes past the start of `row`."""
        for role, bits in self.bits().items():
            start = self.start(role, row) + ahead + offset * bits // 8
            start.prefetch(ceil_div(count * bits, 8))

    def scale(self, role: str, index: Value) -> Value:
        stored = self.data[role][index]
        if stored.kind == U8:  # E8M0, whose least value is a subnormal float32
            return maximum(stored.cast(I32) << 23, 1 << 22).view(F32)
        return widen(stored)


def reader(encoding: Encoding, matrices: Pointer, index: Index, cols: Value) -> Reader:
    arrays = matrices.view(ADDRESS) + index * len(encoding.kinds)
    return Reader.by_kind[encoding.format.kind](encoding, arrays, cols)


def floats(parts: list[Value]) -> list[Value]:
    """What a `Row` gives, as float32 vectors."""
    return [widen(vector) for part in parts for vector in part.split(LANES)]


class Dense(Reader):
    def bits(self) -> dict[str, int]:
        return {"weight": BITS[self.data["weight"].kind]}

    def row(self, row: Value) -> Row:
        weights = self.data["weight"] + row * self.cols
        return lambda col, count: [weights.load(col, self.step, count)]


class Affine(Reader):
    def __init__(self, encoding: Encoding, arrays: Pointer, cols: Value) -> None:
        super().__init__(encoding, arrays, cols)
        self.step = min(self.format.group, 64)

    def bits(self) -> dict[str, int]:
        return {"weight": self.format.bits}

    def row(self, row: Value) -> Row:
        bits, group = self.format.bits, self.format.group
        codes, first = self.start("weight", row), row * (self.cols // group)

        def read(col: Index, count: Index) -> list[Value]:
            scale, bias = (self.scale(role, first + col // group) for role in ("scales", "biases"))
            here = codes + col // 8 * bits
            return [
                apply_to_codes(
                    lambda q: fma(q.cast(F32), scale, bias), unpack(here + at, bits), bits
                )
                for at in range(0, self.step * bits // 8, 2 * bits)
            ]

        return read


class Mxfp4(Reader):
    def bits(self) -> dict[str, int]:
        return {"weight": 4}

    def row(self, row: Value) -> Row:
        codes, first = self.start("weight", row), row * (self.cols // 32)

        def read(col: Index, count: Index) -> list[Value]:
            scale = self.scale("scales", first + col // 32)
            if TARGET.wide:
                table = constant(E2M1 + [-value for value in E2M1], F32) * scale
                return [look_up(table, unpack(codes + col // 2 + at, 4)) for at in (0, 8)]
            # Moved into a float16's fields, E2M1 reads as 2 ** -14 of its value.
            pairs = codes.load(col // 2)
            nibbles = interleave((pairs.view(U16) << 4).view(U8), pairs)
            halves = nibbles.cast(F16, signed=True) << 5 & 0x8E00
            return [vector * (scale * 2.0**14) for vector in floats([halves])]

        return read


class Fp8(Reader):
    def row(self, row: Value) -> Row:
        codes, group = self.start("weight", row), self.format.group
        first = row // self.format.tile_rows * ceil_div(self.cols, group)

        def read(col: Index, count: Index) -> list[Value]:
            # Moved into a float16's fields, E4M3 reads as 1/256 of its value, subnormals too.
            halves = codes.load(col, self.step, count).cast(F16, signed=True) << 7 & 0xBFFF
            scale = self.scale("scales", first + col // group) * 256.0
            return [vector * scale for vector in floats([halves])]

        return read


class Lossless(Reader):
    step = 64

    def bits(self) -> dict[str, int]:
        return {"weight": 8, "codes": 3}

    def row(self, row: Value) -> Row:
        rests, codes = self.start("weight", row), self.start("codes", row).view(I64)
        base, starts = self.data["bases"][row], self.data["starts"]
        escaped = Variable((starts[row] - starts[0]).cast(I64))

        def read(col: Index, count: Index) -> list[Value]:
            planes = [codes[col // 64 * 3 + bit] for bit in range(3)]
            exponent = base.spread(64)
            for bit, plane in enumerate(planes):
                exponent = where(bits_of(plane), exponent + (1 << bit), exponent)
            sevens = planes[0] & planes[1] & planes[2]
            escapes = self.data["escapes"] + escaped.value
            exponent = expand(escapes, sevens, exponent).view(U16)
            escaped.value += count_bits(sevens)
            # x86 has no shifts of bytes, so these shift pairs and mask what crosses over.
            rest = rests.load(col, 64).view(U16)
            low = rest & 0x7F7F | exponent << 7 & 0x8080
            high = rest & 0x8080 | exponent >> 1 & 0x7F7F
            return interleave(low.view(U8), high.view(U8)).view(BF16).split(32)

        return read
