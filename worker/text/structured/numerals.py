"""Regular expressions for the spellings of the numbers in a range."""

import math
import sys
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from functools import cache

from pyrite.worker.text.schemas import Conjunction
from pyrite.worker.text.structured.rules import SHORT_ENUM, Rules, either, quoted

# On each side of the point. Without a limit, a model can write zeros to the end of the context.
DIGITS = 40
LARGEST = Decimal(repr(sys.float_info.max))
SMALLEST = Decimal(repr(math.ulp(0)))
EXACT = Context(prec=1000)
ZERO, ONE, TEN = Decimal(0), Decimal(1), Decimal(10)
ZEROS = rf"/(\.0{{1,{DIGITS}}})?/"
FRACTION = rf"/(\.[0-9]{{1,{DIGITS}}})?/"
# The automaton for `multipleOf` has a state for each remainder at each digit.
MAX_DIVISOR = 256
MULTIPLE_DIGITS = 20


@dataclass(frozen=True)
class Number:
    whole: bool
    low: Decimal
    high: Decimal
    step: Decimal | None = None


def read_number(keywords: Conjunction, whole: bool, lax: bool) -> Number:
    """The range, narrowed to the first and last numbers that fit."""

    def bounds(keyword: str, inward: int) -> list[Decimal]:
        found = keywords.each(keyword, int, float)
        for bound in keywords.each(f"exclusive{keyword.title()}", int, float):
            if whole:
                found.append(math.floor(bound) + 1 if inward > 0 else math.ceil(bound) - 1)
            elif abs(bound) < LARGEST:
                found.append(math.nextafter(bound, inward * math.inf))
        return [Decimal(repr(bound)) for bound in found]

    low = max([LARGEST.copy_negate(), *bounds("minimum", 1)])
    high = min([LARGEST, *bounds("maximum", -1)])
    steps = [] if lax else [step for step in keywords.each("multipleOf", int, float) if step > 0]
    ratios = [Decimal(repr(step)).as_integer_ratio() for step in steps + [1] * whole]
    if not ratios or low > high:
        return Number(whole, low, high)
    tops, bottoms = zip(*ratios, strict=True)
    step = EXACT.divide(math.lcm(*tops), math.gcd(*bottoms))
    low = EXACT.multiply(step, math.ceil(EXACT.divide(low, step)))
    high = EXACT.multiply(step, math.floor(EXACT.divide(high, step)))
    return Number(whole, low, high, step if steps else None)


def numbers(rules: Rules, number: Number) -> str:
    options = []
    if number.high >= 0:
        options.append(_unsigned(rules, number, max(number.low, ZERO), number.high))
    if number.low <= 0:
        low, high = min(number.high, ZERO).copy_abs(), number.low.copy_abs()
        options.append(f'"-" {_unsigned(rules, number, low, high)}')
    return rules.terminal(*options)


def constants(rules: Rules, values: list[int | float]) -> list[str]:
    """Expressions for the numbers of an enum. A long one gets fewer spellings, to stay cheap."""
    exact = [Decimal(repr(value)) for value in values]
    if len(values) <= SHORT_ENUM:
        return [numbers(rules, Number(False, value, value)) for value in exact]
    zeros = {False: rules.terminal(ZEROS), True: rules.terminal(f"/0{{0,{DIGITS}}}/")}
    plain = [f"{quoted(text)} {zeros['.' in text]}" for text in map(_plain, exact)]
    return plain + [quoted(repr(value)) for value in values if "e" in repr(value)]


def _unsigned(rules: Rules, number: Number, low: Decimal, high: Decimal) -> str:
    tail = ZEROS if number.whole else FRACTION
    # A model that was denied "4.5" would go on with all the zeros that it may, and an exponent.
    terse = number.whole and rules.leeway.tidy
    plain = _between(low, high, r"/(\.0)?/" if terse else tail)
    tail = "" if terse else tail
    if number.step and (multiples := _multiples(rules, number.step)):
        return rules.terminal(f"{plain} & {multiples}")
    options = [plain]
    if low == 0 and high == LARGEST:
        exponent = _exponents(0 if number.whole else -99, 99)
        options.append(f"{_between(low, high, tail)} {exponent}")
    # In a range, only one digit comes before the point. Otherwise any digits at all would be
    # the start of a number that fits. For that reason too, an integer cannot start with "4.5".
    low = max(low, ONE if number.whole else SMALLEST)
    first, last = low.adjusted(), high.adjusted()
    decades = [(first, first), (first + 1, last - 1), (last, last)] if low <= high else []
    for start, end in dict.fromkeys(decades):
        least, most = max(low.scaleb(-start, EXACT), ONE), min(high.scaleb(-end, EXACT), TEN)
        if start <= end:
            mantissa = f"({_between(least, most, tail)} & /[1-9](\\..*)?/)"
            options.append(f"{mantissa} {_exponents(start, end)}")
    return rules.terminal(*options)


def _exponents(low: int, high: int) -> str:
    options = []
    if high >= 0:
        options.append(rf"/\+?0?0?/ {_between(Decimal(max(low, 0)), Decimal(high), '')}")
    if low <= 0:
        options.append(f"/-0?0?/ {_between(Decimal(max(-high, 0)), Decimal(-low), '')}")
    return f"/[eE]/ {either(options)}"


def _between(low: Decimal, high: Decimal, tail: str) -> str:
    """Numbers with no sign or exponent, whose digits from the point on match `tail`."""
    digits = max(DIGITS, low.adjusted() + 2)
    place = ONE.scaleb(-DIGITS)
    parts = [f"/0|[1-9][0-9]{{0,{digits - 1}}}/ {tail}"]
    if low > 0:
        least = _plain(low.quantize(place, ROUND_CEILING, EXACT))
        rest = "[0-9]*" if "." in least else r"(\..*)?"
        parts.append(f"/{_above(least)}|{least.replace('.', '[.]')}{rest}/")
    if high < 10**digits:
        parts.append(f"~/{_above(_plain(high.quantize(place, ROUND_FLOOR, EXACT)))}/")
    return f"({' & '.join(parts)})"


def _above(bound: str) -> str:
    """A pattern for the greater numbers: they are longer, or greater in the first other digit."""
    whole, _, fraction = bound.partition(".")
    same = f"{whole}[.]{fraction}"
    options = [rf"[0-9]{{{len(whole) + 1},}}(\..*)?", f"{same}0*[1-9][0-9]*"]
    for at, digit in enumerate(same):
        if digit in "012345678":
            left = len(whole) - at - 1
            rest = rf"[0-9]{{{left}}}(\..*)?" if left >= 0 else "[0-9]*"
            options.append(f"{same[:at]}[{int(digit) + 1}-9]{rest}")
    return "|".join(options)


def _multiples(rules: Rules, step: Decimal) -> str | None:
    """Long division, as an automaton. None if that would be too large."""
    exponent = int(step.normalize(EXACT).as_tuple().exponent)
    divisor, places = int(step.scaleb(-exponent, EXACT)), max(-exponent, 0)
    if divisor > MAX_DIVISOR or abs(exponent) > MULTIPLE_DIGITS:
        return None

    def after(remainder: int, digit: int) -> int:
        return (remainder * 10 + digit) % divisor

    @cache
    def fraction(left: int, remainder: int) -> str | None:
        """At least one more digit, of which only the first `left` may be other than zero."""
        if left == 0:
            return None if remainder else "/0+/"
        options = []
        for digit in range(10):
            if rest := fraction(left - 1, after(remainder, digit)):
                options.append(f'"{digit}" {rest}')
            if after(remainder, digit) * 10 ** (left - 1) % divisor == 0:
                options.append(f'"{digit}"')
        return rules.terminal(*options) if options else None

    @cache
    def whole(left: int, remainder: int) -> str | None:
        options = []
        if remainder * 10**places % divisor == 0:
            options.append(f"{quoted('0' * exponent)} {ZEROS}")
        if places and (rest := fraction(places, remainder)):
            options.append(f'"." {rest}')
        for digit in range(10 if left else 0):
            if rest := whole(left - 1, after(remainder, digit)):
                options.append(f'"{digit}" {rest}')
        return rules.terminal(*options) if options else None

    return f'({whole(MULTIPLE_DIGITS, 0)} | "0" {ZEROS})'


def _plain(value: Decimal) -> str:
    return f"{value.normalize(EXACT):f}"
