"""An answer is tidied once the mask has overruled the model."""

import pytest

from pyrite.shared.requests import Generate, Raw
from pyrite.worker.text.structured.overruled import OVERRULED, WholeNumbers
from support.constrained import TEXT
from support.text_models import Model

NEEDS_Z = {"type": "object", "properties": {"z": {"type": "integer"}}, "required": ["z"]}


@pytest.mark.parametrize("written", ['{"', '{"a": 1, "', '{"a": 1, "b": 2, "'])
def test_a_missing_required_key_comes_next(tmp_path, written):
    model = Model(tmp_path)
    constraint = model.text.constrain(Generate(Raw("x"), json_schema=NEEDS_Z), TEXT)
    constraint.advance(model.ids(written))
    assert constraint.allowed()[model.ids("c")]
    constraint.advance([OVERRULED])
    assert constraint.allowed().nonzero()[0].tolist() == model.ids("z")
    constraint.advance(model.ids('z": 1, "c": 3}'))
    assert constraint.complete


def test_there_is_less_whitespace(tmp_path):
    model = Model(tmp_path)
    constraint = model.text.constrain(Generate(Raw("x"), json_schema=NEEDS_Z), TEXT)
    constraint.advance(model.ids('{\n  "z"'))
    assert constraint.allowed()[model.ids(" ")]
    constraint.advance([OVERRULED])
    assert not constraint.allowed()[model.ids(" ")]


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize("tidy", [False, True])
def test_whole_numbers_become_integers(size, tidy):
    text = r'[4.0, -12.00, 1e3, 4.05, 1.5e3, 1e-3, true, "4.0 \" 5.0 \\", 6.0] 7.0'
    tidied = r'[4, -12, 1000, 4.05, 1.5e3, 1e-3, true, "4.0 \" 5.0 \\", 6] 7'
    numbers = WholeNumbers()
    sent = [numbers.feed(text[at : at + size], False, tidy) for at in range(0, len(text), size)]
    assert "".join(sent) + numbers.feed("", True, tidy) == (tidied if tidy else text)
