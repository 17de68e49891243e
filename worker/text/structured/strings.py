"""Regular expressions for the spellings of a quoted string, escapes included."""

import json
import re
from dataclasses import dataclass
from functools import cache

from pyrite.worker.text.structured.patterns import (
    EVERYTHING,
    Characters,
    Group,
    Item,
    Ranges,
    Repeat,
    parse,
    without,
)
from pyrite.worker.text.structured.rules import SHORT_ENUM, Rules, either, quoted, repeated

# No writer escapes these. If they could be, a model whose word is masked might start an escape,
# and would then choose among the allowed words by their hexadecimal digits.
PLAIN: Ranges = ((0x20, 0x20), (0x2D, 0x2E), (0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
PLAIN_RUN = re.compile(r"([ .\w-]+)|(.)", re.ASCII | re.DOTALL)
SURROGATES: Ranges = ((0xD800, 0xDFFF),)
ASTRAL = 0x10000
SHORT = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", '"': '"', "\\": r"\\"}
LOOKAHEADS = ("(?=", "(?!")
LOOKAROUNDS = (*LOOKAHEADS, "(?<=", "(?<!")


@dataclass(frozen=True)
class String:
    patterns: tuple[str, ...] = ()
    shortest: int = 0
    longest: int | None = None
    unlike: tuple[str, ...] = ()  # patterns that must not match


@dataclass(frozen=True)
class Quoting:
    mark: str = '"'
    python: bool = False
    line_breaks: bool = False  # they and tabs may go unescaped, as the reader of calls allows


class Strings:
    def __init__(self, rules: Rules, quoting: Quoting) -> None:
        self._rules = rules
        self._quoting = quoting
        self._mark = quoted(quoting.mark)
        self._character = cache(self._spell)
        self._guesses = 0  # how often a part of a pattern was replaced by something laxer

    def constants(self, texts: list[str]) -> str:
        """The strings of an enum. A long one gets only the usual spellings, to stay cheap."""
        if len(texts) <= SHORT_ENUM:
            return self._quote(self._any_of(texts))
        if self._quoting.python:
            spellings = [repr(text) for text in texts]
        else:
            spellings = [json.dumps(text, ensure_ascii=b) for text in texts for b in (False, True)]
            spellings += [each.replace("/", r"\/") for each in spellings if "/" in each]
        return self._rules.terminal(*map(quoted, dict.fromkeys(spellings)))

    def matching(self, string: String, excluded: list[str] | None = None) -> str:
        free = not (string.patterns or string.unlike or excluded)
        character = self._character(Characters(EVERYTHING), free)
        parts = [repeated(character, string.shortest, string.longest)]
        parts += map(self._search, string.patterns)
        for pattern in string.unlike:
            guesses = self._guesses
            found = self._search(pattern)
            parts += [f"~{found}"] if guesses == self._guesses else []
        parts += [f"~{self._any_of(excluded)}"] if excluded else []
        return self._quote(self._rules.terminal(" & ".join(parts)))

    def _quote(self, inside: str) -> str:
        return self._rules.terminal(f"{self._mark} {inside} {self._mark}")

    def _any_of(self, texts: list[str]) -> str:
        return self._rules.terminal(*(self._text(text) or '""' for text in texts))

    def _text(self, text: str) -> str:
        return " ".join(
            quoted(plain) if plain else self._character(Characters(((ord(other), ord(other)),)))
            for plain, other in PLAIN_RUN.findall(text)
        )

    def _anything(self) -> str:
        return self._rules.terminal(f"{self._character(Characters(EVERYTHING))}*")

    def _search(self, pattern: str) -> str:
        """Text in which the pattern matches, at the start or further on."""
        group, anything = parse(pattern), self._anything()
        options = [self._then([group], anything, at_start=True)]
        if later := self._then([group], anything, at_start=False):
            options.append(f"{self._character(Characters(EVERYTHING))}+ {later}")
        return self._rules.terminal(*filter(None, options))

    def _then(self, items: list[Item], rest: str, at_start: bool) -> str | None:
        """The items and then `rest`, which runs to the string's end. None if nothing matches.

        Working backwards turns `$` and lookaheads into conditions on all that follows them.
        """
        terminal = self._rules.terminal
        for item in reversed(items):
            match item:
                case "^" if not at_start:
                    return None
                case "^":
                    pass
                case "$":
                    rest = '""' if rest == self._anything() else terminal(f'{rest} & ""')
                case Group(opening, options) if opening in LOOKAHEADS:
                    guesses = self._guesses
                    ahead = self._then([Group("(", options)], self._anything(), at_start)
                    if opening == "(?=":
                        if ahead is None:
                            return None
                        rest = terminal(f"{rest} & {ahead}")
                    elif ahead and guesses == self._guesses:
                        rest = terminal(f"{rest} & ~{ahead}")
                case Group(opening, options) if opening not in LOOKAROUNDS and _asserts(item):
                    shared = terminal(rest)
                    found = [self._then(option, shared, at_start) for option in options]
                    if not any(found):
                        return None
                    rest = terminal(*filter(None, found))
                case Repeat(inner, 0, 1) if _asserts(inner):
                    rest = self._then([Group("(", [[inner], []])], rest, at_start) or rest
                case _:
                    rest = f"{self._plain(item)} {rest}"
        return terminal(rest)

    def _plain(self, item: Item) -> str:
        """An item on its own. What depends on its surroundings is left to validation."""
        match item:
            case Characters():
                self._guesses += bool(item.properties)
                return self._character(item)
            case Repeat(inner, fewest, most):
                return self._rules.terminal(repeated(self._plain(inner), fewest, most))
            case Group(opening, options) if opening not in LOOKAROUNDS:
                sequences = (" ".join(map(self._plain, option)) or '""' for option in options)
                return self._rules.terminal(*sequences)
        self._guesses += 1
        refers_back = isinstance(item, str) and re.match(r"\\[k0-9]", item)
        return self._anything() if refers_back else '""'

    def _spell(self, characters: Characters, free: bool = False) -> str:
        """One of the characters. Only in a `free` string may a plain one be escaped."""
        # Which characters have a property is not known here, so all of their escapes pass.
        escaped = without(EVERYTHING if characters.properties else characters.ranges, SURROGATES)
        escapes = self._escapes(escaped if free else without(escaped, PLAIN))
        options = [self._unescaped(characters)]
        options += [rf"/\\({'|'.join(escapes)})/"] if escapes else []
        return self._rules.terminal(either(options))

    def _unescaped(self, characters: Characters) -> str:
        ranges = without(characters.ranges, SURROGATES)
        inside = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
        inside += characters.properties
        controls = r"\x00-\x08\x0b\x0c\x0e-\x1f" if self._quoting.line_breaks else r"\x00-\x1f"
        allowed = rf"[^{self._quoting.mark}\\{controls}]"
        return f"/[[{'^' * characters.negated}{inside or 'a&&b'}]&&{allowed}]/"

    def _escapes(self, ranges: Ranges) -> list[str]:
        """Patterns for what may follow a backslash."""
        python = self._quoting.python
        short = SHORT | ({"'": "'"} if python else {"/": r"\/"})
        options = []
        for low, high in ranges:
            options += [letter for meant, letter in short.items() if low <= ord(meant) <= high]
            for letter, width in (("x", 2), ("u", 4), ("U", 8)) if python else (("u", 4),):
                if low < 16**width:
                    options.append(letter + _hexadecimal(low, min(high, 16**width - 1), width))
            if high >= ASTRAL and not python:
                options += [
                    rf"u{_hexadecimal(0xD800 + first, 0xD800 + last, 4)}"
                    rf"\\u{_hexadecimal(0xDC00 + start, 0xDC00 + end, 4)}"
                    for first, last, start, end in _split(max(low - ASTRAL, 0), high - ASTRAL, 1024)
                ]
        return options


def _asserts(item: Item) -> bool:
    match item:
        case Group(opening, options):
            return opening in LOOKAROUNDS or any(_asserts(each) for o in options for each in o)
        case Repeat(inner):
            return _asserts(inner)
    return isinstance(item, str)


def _split(low: int, high: int, base: int) -> list[tuple[int, int, int, int]]:
    """A range, as ranges of the quotient by `base`, each with its range of the remainder."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        return [(first, last, start, end)]
    head = [(first, first, start, base - 1)] if start else []
    tail = [(last, last, 0, end)] if end < base - 1 else []
    first, last = first + len(head), last - len(tail)
    return head + ([(first, last, 0, base - 1)] if first <= last else []) + tail


def _hexadecimal(low: int, high: int, width: int) -> str:
    if width == 0:
        return ""
    options = []
    for first, last, start, end in _split(low, high, 16 ** (width - 1)):
        digits = "0123456789abcdef"[first : last + 1]
        capitals = digits.lstrip("0123456789").upper()
        options.append(f"[{digits}{capitals}]{_hexadecimal(start, end, width - 1)}")
    return f"({'|'.join(options)})" if len(options) > 1 else options[0]
