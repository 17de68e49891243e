import json
import subprocess
import sys

import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Infill, Raw, Turn
from pyrite.worker.text import Text
from pyrite.worker.text.prompt.chat import MAX_TURNS
from support.text_models import BOS, EOS, Model

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
DEEPSEEK = ["<｜begin▁of▁sentence｜>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
GLM = ["[gMASK]", "<sop>", "<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"]
HELLO = Chat([Turn("user", "x")])


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_exactly_one_bos(tmp_path, start):
    model = Model(tmp_path, start + "{{ messages[0].content }}", add_bos_token=True)
    assert {model.prompt(each) for each in (HELLO, Raw("x"), Raw(f"{BOS}x"))} == {f"{BOS}x"}
    assert model.prompt(Raw("")) == BOS
    assert model.prompt(Raw(model.ids("x"))) == "x"


def test_raw_prompts_hold_control_tokens_and_valid_ids(tmp_path):
    model = Model(tmp_path, added=DEEPSEEK)
    text = f"<｜fim▁begin｜>a\ufdd0\ufdd1{EOS}"
    assert model.text.encode(Raw(text)).tokens == model.ids(text)
    for prompt, cause in [("", "empty"), ([], "empty"), ([-1], "lacks"), ([model.size], "lacks")]:
        with pytest.raises(PyriteError, match=cause):
            model.text.encode(Raw(prompt))


def test_a_prompt_must_leave_room_for_an_answer(tmp_path):
    text = Model(tmp_path).text
    assert len(text.encode(Raw("1" * 99), 100).tokens) == 99
    long_tokens = Raw(" weather" * 10_000)
    assert len(text.encode(long_tokens, 10_001).tokens) == 10_000
    for prompt, count in [("1" * 100, "100"), ("1" * 10**7, "about 9,9"), ([1] * 200, "200")]:
        with pytest.raises(PyriteError, match=f"^The prompt is too long: {count}.* 100 ") as raised:
            text.encode(Raw(prompt), 100)
        assert raised.value.code == "context_length"


def test_counting_goes_past_the_context_and_names_its_own_limit(tmp_path):
    text = Model(tmp_path).text
    assert len(text.tokenize(Raw([1] * 131_072), 100)) == 131_072
    with pytest.raises(PyriteError, match="131,073 tokens, and Pyrite counts up to 131,072"):
        text.tokenize(Raw([1] * 131_073), 100)


@pytest.mark.parametrize(
    ("added", "wanted"),
    [
        (DEEPSEEK, "<｜begin▁of▁sentence｜>#n\n{t}\n<｜fim▁begin｜>p<｜fim▁hole｜>s<｜fim▁end｜>"),
        (GLM, "[gMASK]<sop># n\n{t}\n<|code_prefix|>p<|code_suffix|>s<|code_middle|>"),
        (QWEN[:3], "# n\n{t}\n<|fim_prefix|>p<|fim_suffix|>s<|fim_middle|>"),
        (
            QWEN,
            "<|repo_name|>project\n<|file_sep|>n\n{t}\n<|file_sep|>current\n"
            "<|fim_prefix|>p<|fim_suffix|>s<|fim_middle|>",
        ),
    ],
)
def test_infill(tmp_path, added, wanted):
    model = Model(tmp_path, added=added)
    assert model.prompt(Infill("p", "s", [("n", "{t}")])) == wanted
    last = added[2]
    tokens = model.text.encode(Infill(last, last, [(last, last)])).tokens
    assert tokens.count(*model.ids(last)) == 1
    assert model.say(Infill("p", "s"), f"  middle{last}more")[1].text == "  middle"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_infill_stops_decoding_where_the_indentation_ends(tmp_path, newline):
    model = Model(tmp_path, added=DEEPSEEK)
    kept = "a\n\n    b\n  ".replace("\n", newline)
    text = kept + "c\n    d" * 20
    for tokens in (model.ids(text), [token for c in text for token in model.ids(c)]):
        reply, answer = model.say(Infill("p", "s", indent=4), tokens)
        assert (answer.text, reply.finish_reason) == (kept, "length")
        assert reply.count <= len(kept) + 1


def test_too_many_messages_are_refused_before_the_template_runs(tmp_path):
    text = Model(tmp_path, "{{ messages[0].content }}").text
    assert text.encode(Chat(HELLO.turns * MAX_TURNS)).tokens
    with pytest.raises(PyriteError, match="prompt is too long: 10,001 messages") as raised:
        text.encode(Chat(HELLO.turns * (MAX_TURNS + 1)))
    assert raised.value.code == "context_length"


def test_what_a_model_lacks_is_named(tmp_path):
    text = Model(tmp_path).text
    with pytest.raises(PyriteError, match="no fill-in-the-middle"):
        text.encode(Infill("a", "b"))
    with pytest.raises(PyriteError, match="no chat template"):
        text.encode(HELLO)


def test_files_saved_on_windows(tmp_path):
    model = Model(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    generation = json.dumps({"eos_token_id": model.ids("12")})
    (tmp_path / "generation_config.json").write_text(generation, "utf-8-sig")
    model.text = Text(tmp_path, {})
    assert model.prompt(HELLO) == "x\n!"
    assert model.say(HELLO, "323")[1].text == "3"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "", "tokenizer.json"),
        ("tokenizer_config.json", "{", "tokenizer_config.json"),
        ("generation_config.json", '{"temperature": "hot"}', "generation_config.json"),
        ("chat_template.jinja", "{% if %}", "not valid Jinja"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, cause):
    Model(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(PyriteError, match=cause):
        Text(tmp_path, {})


def test_a_tokenizer_that_drops_spaces_is_refused(tmp_path):
    Model(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_bytes())
    saved["pre_tokenizer"] = {"type": "Whitespace"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(PyriteError, match="changes text"):
        Text(tmp_path, {})


def test_heavy_libraries_are_not_imported():
    code = "import sys, pyrite.worker.text; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"llguidance", "mlx", "transformers"} & set(modules)
