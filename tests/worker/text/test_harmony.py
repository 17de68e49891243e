"""gpt-oss's answers. The prompt has already written `<|start|>assistant`."""

import pytest

from support.answers import parse

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
PARIS = ("weather", {"city": "Paris"})
ARGUMENTS = '{\n"city": "Paris"}'


@pytest.mark.parametrize(
    ("written", "text", "reasoning"),
    [
        (f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.<|end|>more", "Yes.", "Hm."),
        (f"{COMMENTARY}Let me see.{NEXT}{FINAL}Yes.", "Let me see.\n\nYes.", ""),
        (f"{ANALYSIS}a{NEXT}{COMMENTARY}b{NEXT}{ANALYSIS}c{NEXT}{FINAL}d", "b\n\nd", "a\n\nc"),
        (f"{COMMENTARY}{NEXT}{FINAL} Yes.", " Yes.", ""),
        (f"{ANALYSIS}Hm.<|start|>assistant{FINAL}Yes.", "Yes.", "Hm."),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", "Yes.", "Hm."),
        (
            f"<|channel|>commentary to=assistant{ANALYSIS}Hm.{NEXT} to=user{FINAL}Yes.",
            "Yes.",
            "Hm.",
        ),
        ("<|channel|> final <|constrain|>json<|message|>{}", "{}", ""),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>final Yes.", "Yes.", "Hm."),
        (f"{ANALYSIS}Hm.{NEXT}<|channel|>fin", "", "Hm."),
        (f"<|channel|>Analysis<|message|>Hm.{NEXT}{FINAL}Yes.", "Yes.", "Hm."),
        (f"Well.{FINAL}Yes.", "Well.\n\nYes.", ""),
        ("Write to=functions.weather first.<|end|>", "Write to=functions.weather first.", ""),
        (f"{FINAL}to=functions.weather {{}}", "to=functions.weather {}", ""),
    ],
)
def test_text_and_reasoning(written, text, reasoning):
    assert parse(written, "HARMONY") == (text, reasoning, [])


@pytest.mark.parametrize(
    "header",
    [
        CALL,
        "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.weather json<|message|>",
        "<|channel|>analysis to=functions.weather<|message|>",
        "<|channel|>commentary to=weather<|channel|>commentary<|message|>",
        " to=functions.weather<|channel|>commentary json<|message|>",
        " to=functions.weather<|channel|>analysis <|constrain|>json<|message|> ",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
    ],
)
def test_the_headers_of_a_call(header):
    assert parse(header + ARGUMENTS, "HARMONY") == ("", "", [PARIS])
    written = f"{ANALYSIS}Hm.{NEXT}{COMMENTARY}Wait.{NEXT}{header}{ARGUMENTS}"
    assert parse(written, "HARMONY") == ("Wait.", "Hm.", [PARIS])


@pytest.mark.parametrize(
    ("recipient", "body"),
    [("functions.erase", "{}"), ("python", "print(1)"), ("functions.weather", '{"city": "Pa')],
)
def test_a_call_that_cannot_be_made_is_text_with_its_name(recipient, body):
    written = f"{COMMENTARY}Wait.{NEXT}<|channel|>analysis to={recipient} code<|message|>{body}"
    assert parse(written, "HARMONY") == (f"Wait.\n\nto={recipient} {body}", "", [])


def test_no_arguments_are_an_empty_object_unless_they_were_cut_off():
    assert parse(CALL, "HARMONY") == ("", "", [("weather", {})])
    assert parse(CALL, "HARMONY", cut_off=True) == ("to=functions.weather", "", [])


def test_several_calls_and_a_made_up_result():
    result = f"<|end|><|start|>functions.weather to=assistant{COMMENTARY}sunny{NEXT}{FINAL}Sunny."
    written = f"{CALL}{ARGUMENTS}{NEXT}{CALL}{{}}{result}"
    assert parse(written, "HARMONY") == ("", "", [PARIS, ("weather", {})])
    assert parse(written, "HARMONY", only_one=True) == ("", "", [PARIS])
