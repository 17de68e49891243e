"""Damaged answers, from a seed. `parse` itself checks that the cut into pieces changes nothing."""

import json
import random
import re

import pytest

from pyrite.worker.text.parsing import call_formats
from pyrite.worker.text.parsing.incoming import Incoming
from support.answers import THINK, parse

FORMS = [name for name, form in vars(call_formats).items() if form in call_formats.FORMATS]
TAGGED = [name for name in FORMS if name != "HARMONY"]
CALLS = [("weather", {"city": "a", "days": 2}), ("weather_clock", {}), ("unknown", {"a": [1]})]
NOISE = [*THINK, " ", "\n", "\r\n", '"', "\\", "{", "}", "[", "]", ",", "<", "é", "\0", "1e999"]
HARMONY_NOISE = ["<|end|><|start|>assistant", "<|channel|>analysis<|message|>", "<|message|>"]
FRAGMENT = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", re.DOTALL)


def damaged(form, rng):
    """Calls with fragments dropped, repeated and added."""
    calls = rng.choices(CALLS, k=rng.randint(1, 3))
    fragments = FRAGMENT.findall(getattr(call_formats, form).write(calls))
    extras = fragments + NOISE + (HARMONY_NOISE * 5 if form == "HARMONY" else [])
    for _ in range(rng.randrange(6)):
        start = rng.randrange(len(fragments) + 1)
        fragments[start : start + rng.randrange(3)] = rng.choices(extras, k=rng.randrange(3))
    return fragments


@pytest.mark.parametrize("form", FORMS)
def test_nothing_raises_and_the_pieces_do_not_matter(form):
    rng = random.Random(form)
    for _ in range(60):
        text = "".join(damaged(form, rng) + damaged(form, rng))
        flags = ("cut_off", "thinking", "only_one", "must_call")
        options = {flag: rng.random() < 0.5 for flag in flags}
        calls = parse(text, form, think=THINK, **options)[2]
        assert {name for name, _ in calls} <= {"weather", "weather_clock"}
        assert len(calls) <= 1 or not options["only_one"]


@pytest.mark.parametrize("form", TAGGED)
def test_no_text_is_lost(form):
    rng = random.Random(form)
    for _ in range(100):
        text = "".join(damaged(form, rng))
        said, _, calls = parse(text, form, cut_off=rng.random() < 0.5, cuts=[20])
        assert calls or said == text
        text = f"First. {text} Last."
        said, reasoning, calls = parse(text, form, think=THINK, thinking=True, cuts=[20])
        assert reasoning.startswith("First.") and (reasoning + said).endswith("Last.")


@pytest.mark.parametrize("form", TAGGED)
def test_a_word_put_anywhere_comes_out_somewhere(form):
    fragments = FRAGMENT.findall(getattr(call_formats, form).write(CALLS))
    for place in range(len(fragments) + 1):
        text = "".join([*fragments[:place], " 語 ", *fragments[place:]])
        found = json.dumps(parse(text, form, cuts=[20]), ensure_ascii=False)
        # A call's id, and any key beside its name and arguments, are not passed on.
        assert "語" in found or re.search(r'ID\] 語|" 語 arguments|arguments 語 "', text), text


@pytest.mark.parametrize("form", TAGGED)
def test_the_work_grows_as_the_answer_does(form, monkeypatch):
    """A model in a loop repeats a part of a call, after the start of a good one or on its own."""
    work, between = [], Incoming.between
    monkeypatch.setattr(Incoming, "between", lambda *given: work.append(1) or between(*given))

    def cost(text):
        work.clear()
        parse(text, form, think=THINK, thinking=thinking, cuts=[20])
        return len(work)

    rng = random.Random(form)
    whole = getattr(call_formats, form).write(CALLS[:1] * 2)
    fragments = FRAGMENT.findall(whole)
    cases = [("", whole[: whole.rindex("city") + 2]), (whole[: whole.index("city") - 1], " ")]
    cases.append(("", re.sub(r"</[^<>]*(parameter|arg_value)>", "", whole)))
    for _ in range(4):
        start, end = sorted(rng.sample(range(len(fragments)), 2))
        cases.append(("".join(fragments[:start]), "".join(fragments[start:end])))
    for before, repeated in cases:
        thinking = rng.random() < 0.5
        assert cost(before + repeated * 120) < 5.5 * cost(before + repeated * 30), repeated
