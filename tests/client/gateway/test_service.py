"""The running service, driven by the official libraries."""

import json
import re

import anthropic
import httpx2
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.outside import outside
from support.running import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
# A tiny model writes noise. The bias keeps it from ending by chance.
STEADY = {"temperature": 0, "logit_bias": dict.fromkeys("012345", -100)}
NOISE = {"model": "any", "extra_body": STEADY}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
FORECAST = '{"temperature_celsius": 17, "sky": "cloudy"}'
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


def connect(service):
    wait_for(lambda: service.status().gateway_pid)
    return (
        openai.OpenAI(base_url=f"{service.url}/v1", api_key="-", max_retries=0),
        anthropic.Anthropic(base_url=service.url, api_key="-", max_retries=0),
    )


@pytest.fixture(scope="module")
def clients(tiny_service):
    return connect(tiny_service)


def test_every_protocol_gives_one_answer_streamed_or_not(clients):
    gpt, claude = clients
    chat = {"messages": HELLO, "max_tokens": 12, **NOISE}
    whole = gpt.chat.completions.create(**chat)
    text = whole.choices[0].message.content
    assert text and whole.choices[0].finish_reason == "length"
    assert whole.usage.completion_tokens == 12

    usage = {"include_usage": True}
    *chunks, last = gpt.chat.completions.create(**chat, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)

    asked = {"input": "Hello", "max_output_tokens": 12, **NOISE}
    response = gpt.responses.create(**asked)
    assert (response.output_text, response.status) == (text, "incomplete")
    *events, last = gpt.responses.create(**asked, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text
    assert last.response.incomplete_details.reason == "max_output_tokens"

    with claude.messages.stream(**chat) as stream:
        messages = [stream.get_final_message(), claude.messages.create(**chat)]
    for message in messages:
        assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
        used = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert used == whole.usage.prompt_tokens
    counted = claude.messages.count_tokens(model="any", messages=HELLO)
    assert counted.input_tokens == whole.usage.prompt_tokens


def test_a_history_that_ends_in_a_call_is_counted(clients):
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    histories = [HELLO, [*HELLO, {"role": "assistant", "content": [use]}]]
    short, long = (clients[1].messages.count_tokens(model="any", messages=h) for h in histories)
    assert long.input_tokens > short.input_tokens


@pytest.mark.parametrize(
    ("path", "body", "status", "advice"),
    [
        ("/v1/chat/completions", {"messages": []}, 400, "Send at least one"),
        ("/v1/messages", {"messages": [], "system": "Hi"}, 400, "Send at least one"),
        ("/v1/responses", {"input": "Hi", "tool_choice": "required"}, 400, "Send a function"),
        ("/chat/completions", {}, 404, "base URL.* /v1/chat/completions"),
        ("/v1/models", {}, 405, "Use .*GET"),
    ],
)
def test_a_refusal_says_what_to_do(clients, tiny_service, path, body, status, advice):
    response = httpx2.post(tiny_service.url + path, json=body)
    assert response.status_code == status and re.search(advice, response.json()["error"]["message"])


def test_stop_strings(clients):
    chat = {"messages": HELLO, "max_tokens": 12, **NOISE}
    text = clients[1].messages.create(**chat).content[0].text
    message = clients[1].messages.create(**chat, stop_sequences=[text[-1]])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", text[-1])
    choice = clients[0].chat.completions.create(**chat, stop=text[-1]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.split(text[-1])[0], "stop")


def test_a_repeated_prefix_is_counted_as_cached(clients):
    asked = {"prompt": "a shared prefix " * 12, "max_tokens": 1, **GREEDY}
    first, second = (clients[0].completions.create(**asked).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 8
    assert second.prompt_tokens_details.cached_tokens > second.prompt_tokens // 2
    cold = clients[0].completions.create(**asked | {"extra_body": {"cache_prompt": False}}).usage
    assert cold.prompt_tokens_details.cached_tokens == 0


def test_a_schema_may_hold_a_bound_beyond_64_bits(clients):
    size = {"type": "integer", "minimum": 0, "maximum": 18446744073709552000}  # JavaScript's u64
    function = {"name": "f", "parameters": {"type": "object", "properties": {"size": size}}}
    asked = {"messages": HELLO, "tools": [{"type": "function", "function": function}], **NOISE}
    assert clients[0].chat.completions.create(**asked, max_tokens=1).usage.completion_tokens == 1


def test_echo_scores_a_prompt(clients):
    asked = {"prompt": "to rest", "echo": True, "logprobs": 2, "max_tokens": 0, **NOISE}
    choice = clients[0].completions.create(**asked).choices[0]
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == "to rest"
    assert scores.token_logprobs[0] is None and max(scores.token_logprobs[1:]) < 0
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))
    assert all(2 <= len(top) <= 3 for top in scores.top_logprobs[1:])
    streamed = [c.choices[0].logprobs for c in clients[0].completions.create(**asked, stream=True)]
    assert [offset for part in streamed for offset in part.text_offset] == scores.text_offset


def test_chat_logprobs_spell_the_answer(clients):
    asked = {"messages": HELLO, "max_tokens": 6, "logprobs": True, "top_logprobs": 3, **NOISE}
    choice = clients[0].chat.completions.create(**asked).choices[0]
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace") == choice.message.content
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 6


def test_infill_and_suffix_agree(clients, tiny_service):
    text = clients[0].completions.create(prompt="def f(", suffix="):", **NOISE).choices[0].text
    body = {"input_prefix": "def ", "prompt": "f(", "input_suffix": "):", **STEADY}
    reply = httpx2.post(f"{tiny_service.url}/infill", json=body | {"n_predict": 16})
    assert reply.json()["content"] == text
    assert b'"content":"' in reply.content  # llama.vim drops a reply with a space there
    warmed = httpx2.post(f"{tiny_service.url}/infill", json=body | {"n_predict": 0}).json()
    assert (warmed["content"], warmed["tokens_predicted"]) == ("", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_each_protocols_own_error(clients, tiny_service, stream):
    gpt, claude = clients
    text = "z" * 2 * tiny_service.status().context
    asked = {"model": "any", "stream": stream}
    messages = [{"role": "user", "content": text}]
    for create, prompt in [
        (gpt.chat.completions.create, {"messages": messages}),
        (gpt.completions.create, {"prompt": text}),
        (gpt.responses.create, {"input": text}),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            create(**prompt, **asked)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(messages=messages, max_tokens=1, **asked)
    body = {"input_prefix": text, "input_suffix": "", **asked}
    error = httpx2.post(f"{tiny_service.url}/infill", json=body).json()["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")


def test_models_health_and_metrics(clients, tiny_service):
    gpt, claude = clients
    status = tiny_service.status()
    [model] = gpt.models.list()
    assert status.model.endswith(f"/{model.id}") and "/" not in model.id
    assert [each.max_input_tokens for each in claude.models.list()] == [status.context]
    assert httpx2.get(f"{status.url}/v1/models/").json()["object"] == "list"
    assert httpx2.get(f"{status.url}/health").json() == {"status": "ok"}

    def scrape():
        families = text_string_to_metric_families(httpx2.get(f"{status.url}/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = scrape()
    assert gpt.completions.create(prompt="a", max_tokens=5, **NOISE).model == model.id
    after, tokens = scrape(), ("pyrite_http_tokens_total", "completion")
    assert after[tokens] - before.get(tokens, 0) == 5
    assert after["pyrite_memory_bytes", "total"] == status.budget.total


def test_granite_tool_round_trip_over_chat(granite_service):
    completions = connect(granite_service)[0].chat.completions
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    asked = {"tools": tools, "max_tokens": 48, **GREEDY}
    with completions.stream(messages=[QUESTION], **asked) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    answer = completions.create(messages=[QUESTION, choice.message, result], **asked)
    assert "17" in answer.choices[0].message.content


def test_granite_tool_round_trip_over_messages(granite_service):
    messages = connect(granite_service)[1].messages
    asked = {"tools": [WEATHER | {"input_schema": CITY}], "max_tokens": 48, **GREEDY}
    first = messages.create(messages=[QUESTION], tool_choice={"type": "any"}, **asked)
    [call] = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with messages.stream(messages=[QUESTION, *turns], **asked) as stream:
        assert "17" in stream.get_final_text()


def test_granite_tool_round_trip_and_schema_over_responses(granite_service):
    responses = connect(granite_service)[0].responses
    tools = [{"type": "function", **WEATHER, "parameters": CITY}]
    asked = {"tools": tools, "max_output_tokens": 48, **GREEDY}
    [call] = responses.create(input=[QUESTION], **asked).output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    assert "17" in responses.create(input=[QUESTION, call, result], **asked).output_text
    text = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    answer = responses.create(input="What is the capital of France?", text=text, **GREEDY)
    assert json.loads(answer.output_text) == {"city": "Paris"}


def test_other_peoples_ordinary_requests_are_served(clients, tiny_service):
    cases = json.loads(outside("cases/requests.json").read_text())
    plain = [case for case in cases if not {"response_format", "tool_choice"} & set(case["body"])]
    url = tiny_service.url
    statuses = {c["name"]: httpx2.post(url + c["path"], json=c["body"]).status_code for c in plain}
    assert plain and statuses == dict.fromkeys(statuses, 200)
