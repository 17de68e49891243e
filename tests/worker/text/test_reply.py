import random

import numpy as np
import pytest

from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Chat, Generate, Raw, Sampling, Turn
from support.text_models import CLOCK, EOS, Model, join

PROMPT = Raw("def")


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), style=request.param)


@pytest.fixture
def plain(tmp_path):
    return Model(tmp_path, add_bos_token=True)


def test_streaming_equals_decoding_at_once(model):
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(["    ", " ", "\n", "é", "日本", "🙂", "weather", "\t"], k=12))
        tokens = model.ids(text)
        assert model.say(PROMPT, tokens)[1].text == model.tokenizer.decode(tokens)


def test_any_bytes_decode_as_the_library_does(plain):
    rng = random.Random(1)
    ordinary = range(plain.tokenizer.get_vocab_size(False))
    for _ in range(100):
        tokens = rng.choices(ordinary, k=20)
        assert plain.say(PROMPT, tokens)[1].text == plain.tokenizer.decode(tokens)


def test_stop_strings_cut_at_the_same_place_however_the_text_is_split(plain):
    rng = random.Random(2)
    for _ in range(300):
        text = "".join(rng.choices(["the", " ", "é", "\n"], k=12))
        stops = ["".join(rng.choices(["the", "h", "e", " ", "é", "\n"], k=2)) for _ in range(3)]
        ends = [n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))]
        stop = max((s for s in stops if text[: ends[0]].endswith(s)), key=len) if ends else None
        wanted = text[: ends[0] - len(stop)] if ends else text
        for tokens in (plain.ids(text), [token for c in text for token in plain.ids(c)]):
            reply, answer = plain.say(PROMPT, tokens, stop=["", *stops])
            assert (answer.text, reply.stop, reply.finish_reason) == (wanted, stop, "stop")


def test_the_last_step_flushes_what_was_held_back(plain):
    reply, answer = plain.say(PROMPT, "123", max_tokens=2, stop=["23"])
    assert (answer.text, reply.finish_reason, reply.count) == ("12", "length", 2)


def test_special_tokens_are_hidden_but_can_be_stop_strings(plain):
    assert plain.say(PROMPT, "a<pad>b")[1].text == "ab"
    reply, answer = plain.say(PROMPT, "a<pad>b", stop=["<pad>"])
    assert (answer.text, reply.stop) == ("a", "<pad>")


def test_padding_ids_are_never_sampled_but_can_be_fed(plain):
    logits = np.zeros(plain.size, np.float32)
    logits[-1] = 100
    reply, _ = plain.run(Generate(PROMPT), lambda _: logits, 1)
    assert reply.token < plain.tokenizer.get_vocab_size()
    feed = [plain.size - 1, *plain.ids(f"{EOS}1")]
    reply, answer = plain.run(Generate(PROMPT, feed=feed, logprobs=1), lambda _: logits)
    assert (answer.text, reply.count, reply.finish_reason) == ("1", 3, "length")
    with pytest.raises(PyriteError, match="feed"):
        plain.run(Generate(PROMPT, feed=[plain.size]), None)


def test_a_reply_that_is_out_of_time_finishes_its_line(plain):
    reply, answer = plain.say(PROMPT, "return 1\n    return 2\n", max_seconds=1e-9)
    assert (answer.text, reply.finish_reason) == ("return 1\n", "length")
    assert plain.say(PROMPT, "1\n2", max_seconds=1000)[1].text == "1\n2"


def test_zero_tokens_is_finished_at_once(plain):
    assert plain.say(PROMPT, "1", max_tokens=0)[0].count == 0


def log_softmax(row):
    return row.astype(float) - np.logaddexp.reduce(row.astype(float))


def test_logprobs_are_the_models_own(plain):
    logits = np.random.default_rng(0).normal(size=plain.size).astype(np.float32)
    request = Generate(PROMPT, logprobs=3, sampling=Sampling(temperature=0, logit_bias=[(5, 99)]))
    [entry] = plain.run(request, lambda _: logits, 1)[1].logprobs
    assert entry.chosen.token == 5
    assert entry.chosen.logprob == pytest.approx(log_softmax(logits)[5], abs=1e-5)
    assert [each.token for each in entry.top] == np.argsort(-logits[:-7])[:3].tolist()


@pytest.mark.parametrize("run", [1, 4, 100])
def test_echo_scores_each_token_by_the_position_before_it(plain, run):
    request = Generate(Raw("def 日本語 x"), echo=True, logprobs=0)
    encoded = plain.text.encode(request.prompt)
    tokens, reply = encoded.tokens, plain.text.reply(request, encoded, 0)
    logits = np.random.default_rng(0).normal(size=(len(tokens) - 1, plain.size)).astype("f")
    echoed = join([reply.echo(at, logits[at : at + run]) for at in range(0, len(logits), run)])
    chosen = [entry.chosen for entry in echoed.logprobs]
    assert echoed.text == b"".join(each.piece for each in chosen).decode() == "def 日本語 x"
    scores = [log_softmax(row)[token] for row, token in zip(logits, tokens[1:], strict=True)]
    assert [each.logprob for each in chosen] == pytest.approx([None, *scores], abs=1e-5)


def test_echo_of_one_token_and_without_scores(plain):
    request = Generate(Raw(plain.ids("x")), echo=True, logprobs=0)
    reply = plain.text.reply(request, plain.text.encode(request.prompt), 0)
    assert len(reply.echo(0, np.zeros((0, plain.size), np.float32)).logprobs) == 1
    assert (reply.echo(0, None).text, reply.echo(0, None).logprobs) == ("x", [])


def test_an_impossible_token_has_a_logprob_that_json_can_hold(plain):
    logits = np.full(plain.size, -np.inf, np.float32)
    logits[10] = 0
    _, answer = plain.run(Generate(PROMPT, logprobs=2), lambda _: logits, 1)
    assert [token.logprob for token in answer.logprobs[0].top] == [0, -9999]


def test_a_call_that_was_drafted_in_reasoning_is_not_made_when_a_limit_cuts_it_off(tmp_path):
    template = "{{ messages[0].content }}{% if false %}<think></think>{% endif %}"
    model, chat = Model(tmp_path, template), Chat([Turn("user", "hi")], [CLOCK])
    draft = '<think>Maybe <tool_call>{"name": "weather_clock", "arguments": {}}</tool_call> or'
    assert model.say(chat, draft)[1].tool_calls
    reply, said = model.say(chat, draft, max_tokens=len(model.ids(draft)))
    assert reply.finish_reason == "length" and not said.tool_calls
