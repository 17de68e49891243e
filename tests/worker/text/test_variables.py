"""What a template is given beside the conversation, and what it may do with it."""

import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Tool, Turn
from pyrite.worker.text.prompt.jinja import Template
from support.text_models import BOS, EOS, Model

ASK = Turn("user", "Paris?")


def test_variables_reach_the_template_with_their_control_tokens_as_text(tmp_path):
    model = Model(tmp_path, "{{ mood }} {{ notes | tojson }} {{ count + 1 }}{{ eos_token }}")
    chat = Chat([ASK], variables={"mood": EOS, "notes": [{EOS: EOS}], "count": 1})
    assert model.prompt(chat) == f'{EOS} [{{"{EOS}": "{EOS}"}}] 2{EOS}'
    assert model.text.encode(chat).tokens.count(model.ids(EOS)[0]) == 1


def test_variables_cannot_replace_what_pyrite_supplies(tmp_path):
    template = (
        "{{ bos_token }}{{ pad_token }}{{ messages[0].content }}{{ tools }}"
        "{{ add_generation_prompt }}{{ range(2) | list }}{{ namespace(a=1).a }}{{ dict(b=2) }}"
        "{{ strftime_now('') }}{{ raise_exception is callable }}{{ loop }}{{ self is string }}"
    )
    names = "bos_token pad_token messages tools add_generation_prompt range namespace dict"
    variables = dict.fromkeys([*names.split(), "strftime_now", "raise_exception"], "x")
    variables |= dict.fromkeys(["self", "loop", "", "two words", "__class__", "variables"], "x")
    prompt = Model(tmp_path, template).prompt(Chat([ASK], variables=variables))
    assert prompt == f"{BOS}Paris?NoneTrue[0, 1]1{{'b': 2}}TrueFalse"


def test_a_variable_is_more_exact_than_the_level_of_reasoning(tmp_path):
    model = Model(tmp_path, "{{ enable_thinking }} {{ reasoning_effort }}")
    chat = Chat([ASK], reasoning="medium", variables={"reasoning_effort": "xhigh"})
    assert model.prompt(chat) == "True xhigh"


def test_a_schema_that_the_template_cannot_show_goes_into_the_description(tmp_path):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}"
        "({{ tool.function.parameters.properties.values() | map(attribute='type') | join }});"
        "{{ tool.function.parameters.properties.values() | map(attribute='type.0') | join }}"
        "{% endfor %}{% for m in messages %}{% for call in m.tool_calls %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    )
    tools = [
        Tool("odd", "Odd.", {"properties": {"v": {}}}),
        Tool("even", "Even.", {"properties": {"v": {"type": "string"}}}),
    ]
    assert Model(tmp_path, template).prompt(Chat([ASK], tools)) == (
        'odd: Odd.\n\nIts arguments follow this JSON schema: {"properties": {"v": {}}}();'
        "even: Even.(string);s"
    )


@pytest.mark.parametrize(
    "template",
    ["{{ raise_exception('a\x1b]0;b\x07\x9b\nc') }}", "{% include '\x1b[2J' %}", "{{ \x1b"],
)
def test_a_templates_error_is_one_printable_line(tmp_path, template):
    with pytest.raises(PyriteError, match="chat template") as error:
        Model(tmp_path, template).text.encode(Chat([ASK]))
    assert str(error.value).isprintable()


def test_a_template_cannot_reach_python(tmp_path):
    with pytest.raises(PyriteError, match="unsafe"):
        Model(tmp_path, "{{ messages.__class__.__mro__ }}").text.encode(Chat([ASK]))


def test_the_tag_that_marks_training_text_changes_nothing():
    source = "a {%- generation -%} b{% endgeneration %}\n{{ generation }}"
    assert Template(source, {}).render({"generation": "c"}) == "abc"
