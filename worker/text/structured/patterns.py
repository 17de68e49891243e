"""Reading a schema's regular expressions, which follow ECMA-262."""

import re
import sys
from dataclasses import dataclass
from functools import lru_cache

import jsonschema_rs

Ranges = tuple[tuple[int, int], ...]  # of code points, each with its first and last
EVERYTHING: Ranges = ((0, sys.maxunicode),)

ESCAPE = (
    r"\\(?:[pPu]\{[^}]*\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u\w{4}|x\w\w|c[A-Za-z]"
    r"|k<[^>]*>|[pP][A-Z]|[0-9]+|.)"
)
PART = re.compile(
    rf"\[(?:\\.|[^\]\\])*\]|{ESCAPE}|\(\?P=\w+\)|\(\?(?:<?[=!]|P?<\w+>|[a-z-]*[:)])"
    r"|(?:[*+?]|\{[0-9]+,?[0-9]*\}|\{,[0-9]+\})\??|.",
    re.DOTALL,
)
IN_CLASS = re.compile(f"{ESCAPE}|.", re.DOTALL)
SHORTHAND = re.compile(r"\\[dwsp]", re.IGNORECASE)
CLASSES = {
    "d": "[0-9]",
    "w": "[0-9A-Za-z_]",
    "s": "[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]",
}
CONTROLS = dict(zip("0btnvfr", "\0\b\t\n\v\f\r", strict=True))
POSIX = {"alpha": "A-Za-z", "digit": "0-9", "alnum": "0-9A-Za-z", "xdigit": "0-9A-Fa-f"}
POSIX |= {"lower": "a-z", "upper": "A-Z", "space": r"\t-\r ", "word": "0-9A-Za-z_"}
QUANTIFIERS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
MAX_REPEATS = 1 << 20


@dataclass(frozen=True)
class Characters:
    ranges: Ranges
    properties: str = ""  # such as \p{Letter}, which llguidance looks up
    negated: bool = False


@dataclass(frozen=True)
class Repeat:
    item: "Item"
    fewest: int
    most: int | None


@dataclass(frozen=True)
class Group:
    opening: str
    options: list[list["Item"]]


# A string is an anchor, a word boundary, a back reference or a change of flags.
Item = Characters | Repeat | Group | str


def standard(pattern: str) -> str:
    """The pattern in strict ECMA-262. Zod's come from lax JavaScript and Pydantic's from Rust."""
    pattern = re.sub(r"\[:(\w+):\](?=[^\]]*\])", lambda m: POSIX.get(m[1], m[0]), pattern)
    return "".join(map(_standard_part, PART.findall(pattern)))


@lru_cache(256)
def compiled(pattern: str) -> jsonschema_rs.Validator | None:
    try:
        return jsonschema_rs.Draft202012Validator({"pattern": pattern})
    except ValueError:
        return None


def parse(pattern: str) -> Group:
    """The structure of a pattern that compiles."""
    parts = PART.findall(pattern)
    flags = parts.pop(0) if re.match(r"\(\?[a-z]+\)", pattern) else ""
    if "m" in flags or "x" in flags or re.search(r"\(\?[a-z-]+[:)]", "".join(parts)):
        return Group("(", [[r"\k"]])  # which, like a back reference, may be any text
    groups = [Group("(", [[]])]
    for part in parts:
        items = groups[-1].options[-1]
        if part[0] == "(":
            groups.append(Group(part, [[]]))
            items.append(groups[-1])
        elif part == ")":
            groups.pop()
        elif part == "|":
            groups[-1].options.append([])
        elif part[0] in "*+?{":
            item = items.pop() if items else Group("(", [[]])
            counts = QUANTIFIERS.get(part[0], part).strip("{}?").split(",")
            most = int(counts[-1]) if counts[-1] and int(counts[-1]) < MAX_REPEATS else None
            items.append(Repeat(item, min(int(counts[0]), MAX_REPEATS), most))
        elif re.match(r"[$^]|\\([bBk1-9]|0.)", part):
            items.append(part)
        elif part == ".":
            items.append(_characters("[^]" if "s" in flags else "[^\n\r\u2028\u2029]"))
        else:
            items.append(_characters(part, "i" in flags))
    return groups[0]


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    for first, last in removed:
        pieces = [((low, min(high, first - 1)), (max(low, last + 1), high)) for low, high in ranges]
        ranges = tuple((low, high) for pair in pieces for low, high in pair if low <= high)
    return ranges


def _standard_part(part: str) -> str:
    if part[0] == "[" and len(part) > 1:
        inside = IN_CLASS.findall(part[1:-1])
        for at, each in enumerate(inside):
            if each == "-" and any(map(SHORTHAND.match, inside[max(at - 1, 0) : at + 2])):
                inside[at] = r"\-"
        return "[" + "".join(each if each == r"\-" else _bare(each) for each in inside) + "]"
    if part in ("{", "}", "]"):
        return "\\" + part
    if part.startswith("(?P="):
        return rf"\k<{part[4:-1]}>"
    part = part.replace("(?P<", "(?<").replace("{,", "{0,")
    return {r"\A": "^", r"\Z": "$", r"\z": "$"}.get(part) or _bare(part)


def _bare(part: str) -> str:
    """Drop a backslash that does nothing."""
    return part[1] if re.fullmatch(r"\\[^0-9A-Za-z^$\\.*+?()\[\]{}|/]", part) else part


def _characters(part: str, any_case: bool = False) -> Characters:
    negated = part.startswith("[^")
    inside = IN_CLASS.findall(part[1 + negated : -1]) if part[0] == "[" else [part]
    ranges: list[tuple[int, int]] = []
    properties = ""
    while inside:
        first = last = inside.pop(0)
        if first.lower().startswith(r"\p"):
            properties += first
        elif SHORTHAND.match(first):
            named = _characters(CLASSES[first[1].lower()]).ranges
            ranges += named if first.islower() else without(EVERYTHING, named)
        else:
            if len(inside) > 1 and inside[0] == "-":
                last, inside = inside[1], inside[2:]
            ranges.append((_code_point(first), _code_point(last)))
    if any_case:
        letters = {chr(code) for low, high in ranges for code in range(low, min(high, 0x2000) + 1)}
        others = sorted({letter.swapcase() for letter in letters} - letters)
        ranges += [(ord(other), ord(other)) for other in others if len(other) == 1]
    if negated and not properties:
        return Characters(without(EVERYTHING, tuple(ranges)))
    return Characters(tuple(ranges), properties, negated)


def _code_point(part: str) -> int:
    if len(part) <= 2:
        return ord(CONTROLS.get(part[1:], part[-1]))
    if part[1] == "c":
        return ord(part[2]) % 32
    if part.count("\\") == 2:
        return ord(bytes.fromhex(part.replace(r"\u", "")).decode("utf-16-be"))
    return int(part[2:].strip("{}"), 16)
