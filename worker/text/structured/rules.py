"""The definitions of a Lark grammar, in llguidance's dialect."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from pyrite.worker.text.schemas import Unenforceable

MAX_CHARACTERS = 8 << 20
PARAMETER_BITS = 64
SHORT_ENUM = 256  # up to this many values, an enum may be spelled in every way
# Enough for a deep indent and a few blank lines, but a model cannot write whitespace for ever.
SPACE = r"/[ \t\r\n]{1,128}/ & /[^\n]*(\n[^\n]*){0,4}/"
TIDY_SPACE = r"/ |(\r?\n){1,2}[ \t]{0,32}/"


@dataclass(frozen=True)
class Leeway:
    """How much a grammar allows beyond what it must."""

    lax: bool = False  # patterns and multiples are left out, as too much for llguidance
    tidy: bool = False  # whitespace and integers are only as a formatter would write them
    # How many unlisted keys may come while a required one is missing. A model that does not know
    # a required key would otherwise make up keys for ever, since it may not end.
    early: int = 32


@dataclass
class Members:
    """Things that may come in any order. `fewest` and `most` count all of them."""

    required: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    repeatable: list[str] = field(default_factory=list)
    fewest: int = 0
    most: int | None = None


class Rules:
    def __init__(self, leeway: Leeway) -> None:
        self.leeway = leeway
        self.limits_early = False  # whether `leeway.early` makes any difference to this grammar
        self._names: dict[tuple[str, str], str] = {}
        # With forcing, llguidance would mask all but one way to cut a fixed text into tokens.
        self._lines = ['%llguidance {"no_forcing": true}']
        self._characters = 0
        self.space = self.terminal(TIDY_SPACE if leeway.tidy else SPACE)

    def text(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def define(self, name: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise Unenforceable(f"its grammar is larger than {MAX_CHARACTERS >> 20} MB")
        self._lines.append(f"{name}: {body}")

    def rule(self, *options: str) -> str:
        return self._named("rule", " | ".join(options))

    def terminal(self, *options: str) -> str:
        """A regular expression, which may use `&` for "and" and `~` for "not"."""
        body = " | ".join(options)
        return body if re.fullmatch(r"TERM\d+", body) else self._named("TERM", body)

    def shortest(self, expression: str) -> str:
        """A rule that ends as soon as the regular expression matches."""
        return self._named("lazy", expression, "[lazy]")

    def any_order(self, members: Members, separator: str, end: str) -> str:
        """A rule for the members with `separator` between them, and then `end`.

        `end` must not be empty: llguidance misjudges which rules with parameters may be.

        The parameter of llguidance's rules holds counts of the required members so far, of all
        others and of the repeatable ones. Its remaining bits say which members have come, and
        one that gets no bit may come twice.
        """
        needed, early = len(members.required), self.leeway.early
        fewest = max(members.fewest - needed, 0)
        caps = [] if members.repeatable else [len(members.optional)]
        most = min(caps if members.most is None else [*caps, members.most - needed], default=None)
        if not needed and most == 0:
            return end
        self.limits_early |= bool(needed and members.repeatable)
        limits = (needed, max(fewest, most or 0), early if members.repeatable else 0)
        *edges, first_bit = accumulate((max(limit, 1).bit_length() for limit in limits), initial=0)
        required, others, repeats = (f"[{a}:{b}]" for a, b in pairwise([*edges, first_bit]))
        lacking = f"lt({required}, {needed})"
        room = f"ge({others}, 0)" if most is None else f"lt({others}, {most})"
        whole = f"and(eq({required}, {needed}), ge({others}, {fewest}))"

        name = f"member{len(self._lines)}"
        may_repeat = f"and({room}, or(not({lacking}), lt({repeats}, {early})))"
        options = [
            f"{m} {name}_other::incr({repeats}) %if {may_repeat}" for m in members.repeatable
        ]
        for index, member in enumerate(members.required + members.optional):
            after, condition = ("required", lacking) if index < needed else ("other", room)
            step = "_"
            if (bit := first_bit + index) < PARAMETER_BITS:
                step, condition = f"set_bit({bit})", f"and(bit_clear({bit}), {condition})"
            options.append(f"{member} {name}_{after}::{step} %if {condition}")
        self.define(f"{name}::_", " | ".join(options))
        # These conditions already hold. Without one, llguidance inlines the rule and loses `incr`.
        self.define(f"{name}_required::_", f"{name}_next::incr({required}) %if {lacking}")
        self.define(f"{name}_other::_", f"{name}_next::incr({others}) %if {room}")
        more = f"{separator} {name}::_ %if or({lacking}, {room})"
        self.define(f"{name}_next::_", f"{more} | {end} %if {whole}")
        return self.rule(f"{name}::0", *([] if needed or fewest else [end]))

    def _named(self, prefix: str, body: str, attributes: str = "") -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = f"{prefix}{len(self._lines)}"
            self.define(name + attributes, body)
        return self._names[prefix, body]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def repeated(item: str, fewest: int, most: int | None) -> str:
    return '""' if most == 0 else f"({item}){{{fewest},{'' if most is None else most}}}"
