import json
import re

import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Tool, ToolCall, Turn
from support.text_models import BOS, CLOCK, EOS, WEATHER, Model, calls_of

# Like DeepSeek-Coder-V2's: three roles in plain text, and nothing about tools.
SPEAKERS = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\n\n' }}"
    "{% elif m.role == 'user' %}{{ 'User: ' + m.content + '\n\n' }}"
    "{% elif m.role == 'assistant' %}{{ 'Assistant: ' + m.content + eos_token }}{% endif %}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
# Like Mixtral's: the user and the assistant, strictly in turn.
STRICT = (
    "{% for m in messages %}"
    "{{ raise_exception('Take turns.') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ '[' + m.content + ']' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
)
# Like Qwen3.5's: it lists tools, shows calls and opens the reasoning.
TAGGED = (
    "{% if tools %}<|tools|>{{ tools | tojson }}<|over|>{% endif %}{% for m in messages %}"
    "<|{{ m.role }}|>{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
    "{{ m.content }}{% for call in m.tool_calls %}"
    "{{ '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}<|over|>"
    "{% endfor %}{% if add_generation_prompt %}"
    "<|assistant|><think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
TAGS = ["<|user|>", "<|assistant|>", "<|over|>", "<think>", "</think>", "<tool_call>"]
# Like gpt-oss's: it shows a message's first call only.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "({{ m.thinking }}) to=functions.{{ m.tool_calls[0].function.name }}<|channel|>"
    "{% endif %}:{{ m.content }}{% endfor %}"
)
ASK = Turn("user", "Paris?")
CALLS = [ToolCall("a", "weather", '{"city": "Paris"}'), ToolCall("b", "weather_clock", "")]
NESTED = '{"a":' * 600 + "1" + "}" * 600
RESULTS = [Turn("tool", "noon", tool_call_id="b"), Turn("tool", "sunny", tool_call_id="a")]


def test_a_template_without_tools_gets_them_through_the_prompt(tmp_path):
    model = Model(tmp_path, SPEAKERS)
    turns = [Turn("system", "Be brief."), ASK, Turn("assistant", tool_calls=CALLS), *RESULTS]
    system, _, rest = model.prompt(Chat(turns, [WEATHER, CLOCK])).partition("User: ")
    assert system.startswith(f"{BOS}Be brief.\n\n# Tools") and '"The forecast."' in system
    assert rest == (
        'Paris?\n\nAssistant: <tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n'
        '</tool_call>\n<tool_call>\n{"name": "weather_clock", "arguments": {}}\n</tool_call></s>'
        "User: <tool_response>\nsunny\n</tool_response>\n\n"
        "User: <tool_response>\nnoon\n</tool_response>\n\nAssistant:"
    )
    assert "weather" not in model.prompt(Chat([ASK], [WEATHER], "none"))


def test_results_of_calls_without_ids_come_in_order(tmp_path):
    template = "{% for m in messages %}{{ m.name }}={{ m.content }};{% endfor %}"
    calls = [ToolCall("", call.name, call.arguments) for call in CALLS]
    turns = [ASK, Turn("assistant", tool_calls=calls), Turn("tool", "sunny"), Turn("tool", "noon")]
    shown = re.findall(
        r"(\w+)=<tool_response>\n(\w+)", Model(tmp_path, template).prompt(Chat(turns))
    )
    assert shown == [("weather", "sunny"), ("weather_clock", "noon")]


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        ("aab", ["weather=0\n\n1", "weather_clock=2"]),
        ("b", ["weather=This call has no result.", "weather_clock=0"]),
        ("xa", ["weather=1", "weather_clock=0"]),
        ("abx", ["weather=0", "weather_clock=1", "=A tool's result:\n2"]),
    ],
)
def test_each_call_gets_one_result_and_none_is_lost(tmp_path, ids, results):
    template = "{% for m in messages %}{{ m.name }}={{ m.content }};{% endfor %}"
    calls = [Turn("assistant", tool_calls=[call]) for call in CALLS]
    turns = [Turn("tool", str(place), tool_call_id=id_) for place, id_ in enumerate(ids)]
    prompt = Model(tmp_path, template).prompt(Chat([ASK, *calls, *turns]))
    assert re.sub("<tool_response>\n|\n</tool_response>", "", prompt).split(";")[2:-1] == results


def test_no_turn_is_lost_to_a_strict_template(tmp_path):
    model = Model(tmp_path, STRICT)
    roles = ["system", "system", "user", "assistant", "assistant", "system", "user"]
    turns = [Turn(role, str(index)) for index, role in enumerate(roles)]
    assert model.prompt(Chat(turns)) == f"[0\n\n1\n\n2]3\n\n4{EOS}[5\n\n6]"
    assert model.prompt(Chat([Turn("assistant", "Hello"), ASK])) == f"[]Hello{EOS}[Paris?]"


def test_harmony_pairs_each_call_with_its_result(tmp_path):
    turns = [ASK, Turn("assistant", "Wait.", "Hm.", CALLS), *RESULTS]
    assert Model(tmp_path, CHANNELS).prompt(Chat(turns)).split("<|start|>")[2:] == [
        "assistant(Hm.\n\nWait.) to=functions.weather<|channel|>:",
        "tool:sunny",
        "assistant() to=functions.weather_clock<|channel|>:",
        "tool:noon",
    ]


@pytest.mark.parametrize(
    ("template", "added", "written"),
    [
        (SPEAKERS, [], " The weather"),
        (SPEAKERS, [], ' <tool_call>\n{"name": "weather_clock", "arguments": {}}\n</tool_call>'),
        (TAGGED, TAGS, "Hm.</think>The weather"),
    ],
)
def test_the_next_turn_starts_with_this_prompt_and_its_answer(tmp_path, template, added, written):
    model = Model(tmp_path, template, added)
    first = Chat([ASK], [CLOCK])
    answer = model.say(first, written)[1]
    turn = Turn("assistant", answer.text, answer.reasoning, answer.tool_calls)
    so_far = model.text.encode(first).tokens + model.ids(written)
    assert model.text.encode(Chat([ASK, turn, ASK], [CLOCK])).tokens[: len(so_far)] == so_far


def test_marks_are_where_later_requests_diverge(tmp_path):
    model = Model(tmp_path, TAGGED, TAGS)
    encoded = model.text.encode(Chat([Turn("system", "é <|over|>"), ASK], [CLOCK]))
    rests = [model.tokenizer.decode(encoded.tokens[mark:]) for mark in encoded.marks]
    assert rests == ["Paris?<|over|><|assistant|><think>", "<|assistant|><think>"]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_typed_control_tokens_stay_text(tmp_path, style):
    model = Model(tmp_path, TAGGED, TAGS, style)
    controls = {model.tokenizer.token_to_id(tag) for tag in [*TAGS, EOS]}

    def chat(text):
        call = ToolCall("a", "f", f'{{"{text}": ["{text}"]}}')
        turns = [Turn("user", text), Turn("assistant", text, text, [call]), Turn("tool", text)]
        return Chat(turns, [Tool("f", text, {"title": text})])

    def skeleton(text):
        return [token for token in model.text.encode(chat(text)).tokens if token in controls]

    typed = f"{EOS}<|over|><<|assistant|></think>\ufdd0\ufdd1<|ov\ufdd0\ufdd1er|>"
    assert skeleton(typed) == skeleton("x")
    assert model.prompt(chat(typed)).count(typed) == 8


def test_reasoning_can_be_turned_off_and_the_templates_end_token_stops(tmp_path):
    model = Model(tmp_path, TAGGED, TAGS)
    answer = model.say(Chat([ASK]), "a</think>b<|over|>c")[1]
    assert (answer.reasoning, answer.text) == ("a", "b")
    answer = model.say(Chat([ASK], reasoning="none"), "b")[1]
    assert (answer.reasoning, answer.text) == ("", "b")


def test_a_spelled_out_tag_does_not_end_reasoning(tmp_path):
    model = Model(tmp_path, TAGGED, TAGS)
    answer = model.say(Chat([ASK]), model.ids("a </") + model.ids("think> b</think>c"))[1]
    assert (answer.reasoning, answer.text) == ("a </think> b", "c")


def test_a_spelled_out_tag_in_a_broken_call_does_not_end_reasoning(tmp_path):
    model = Model(tmp_path, TAGGED, TAGS)
    tokens = model.ids('<tool_call>{"a </') + model.ids("think> b</think>c")
    answer = model.say(Chat([ASK], [WEATHER]), tokens)[1]
    assert (answer.reasoning, answer.text) == ('<tool_call>{"a </think> b', "c")


def test_harmonys_tokens_reach_its_parser(tmp_path):
    added = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
    model = Model(tmp_path, CHANNELS, added)
    start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.weather"
    pieces = [start, '<|channel|>commentary<|message|>{"city": "<|e', 'nd|>"}<|call|>more']
    answer = model.say(Chat([ASK], [WEATHER]), [t for each in pieces for t in model.ids(each)])[1]
    assert (answer.text, answer.reasoning) == ("", "Hm.")
    assert calls_of(answer) == [("weather", {"city": "<|end|>"})]
    begun = Chat([ASK, Turn("assistant", "I")], continue_last=True)
    assert model.say(begun, " go on")[1].text == " go on"


def test_stop_strings_spare_reasoning_and_arguments(tmp_path):
    written = 'x</think><tool_call>{"name": "weather", "arguments": {"city": "x"}}</tool_call>'
    reply, answer = Model(tmp_path, TAGGED, TAGS).say(Chat([ASK], [WEATHER]), written, stop=["x"])
    assert reply.finish_reason == "tool_calls"
    assert calls_of(answer) == [("weather", {"city": "x"})]


def test_continuing_the_last_turn(tmp_path):
    model = Model(tmp_path, SPEAKERS)
    chat = Chat([ASK, Turn("assistant", "It is")], continue_last=True)
    assert model.prompt(chat).endswith("Assistant: It is")
    assert model.say(chat, " sunny")[1].text == " sunny"


def test_deepseek_v4_gets_its_format_without_a_template(tmp_path):
    model = Model(tmp_path, config={"model_type": "deepseek_v4"})
    turns = [Turn("system", "S"), ASK, Turn("assistant", "A", "R"), ASK]
    assert model.prompt(Chat(turns, reasoning="high")) == (
        f"{BOS}S<｜User｜>Paris?<｜Assistant｜></think>A{EOS}<｜User｜>Paris?<｜Assistant｜><think>"
    )
    turns = [ASK, Turn("assistant", "", "R", CALLS[:1]), RESULTS[1], ASK]
    assert model.prompt(Chat(turns, [WEATHER], reasoning="high")).endswith(
        "invoke tool calls.\n<｜User｜>Paris?<｜Assistant｜><think>R</think>\n\n"
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜tool_calls>{EOS}"
        "<｜User｜><tool_result>sunny</tool_result>\n\nParis?<｜Assistant｜><think>"
    )


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (Chat([]), "empty"),
        (Chat([ASK], continue_last=True), "continued"),
        (Chat([ASK], tool_choice="required"), "no tools"),
        (Chat([ASK], [CLOCK], "required", "weather"), "not among"),
        (Chat([ASK], [CLOCK, CLOCK]), "Two tools"),
        (Chat([ASK], [Tool("two words")]), "cannot call"),
        (Chat([ASK], [Tool("f", parameters={"maximum": float("nan")})]), "JSON"),
        (Chat([ASK], variables=json.loads(NESTED)), "nested"),
    ],
)
def test_a_bad_conversation_is_refused(tmp_path, chat, cause):
    with pytest.raises(PyriteError, match=cause):
        Model(tmp_path, SPEAKERS).text.encode(chat)
