"""What `timings` measures. docs/internals/timings.md says what cold and warm mean for each."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from pyrite.tools.lab.rig import ANSWER_TOKENS, Reading, Rig


class Case(NamedTuple):
    step: Callable[[Rig], Reading]
    before: Callable[[Rig], None]  # ahead of each run, and not timed
    sizes: tuple[int, ...] = (0,)  # a row for each
    unit: str = ""
    fresh: bool = False  # whether the cold run has no bytecode and no kernels


PROMPTS = ((200, 2000), "tokens")
CHATS = ((10, 1000), "chats")
CHAT = f"pyrite-client chat --max-tokens {ANSWER_TOKENS} --temperature 0"
PYTHON = (
    "{python} -c 'import sys; from pyrite.client import Client; "
    f"Client().chat(sys.stdin.read(), max_tokens={ANSWER_TOKENS}, temperature=0)'"
)
ANSWER = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True}


def _command(line: str, before: Callable[[Rig], None] = Rig.down, *inputs: Any) -> Case:
    return Case(partial(Rig.command, template=line), before, *inputs)._replace(fresh=True)


def _with_pool(line: str, *inputs: Any) -> Case:
    step = partial(Rig.command_with_pool, template=line)
    return Case(step, Rig.down, *inputs)._replace(fresh=True)


def _ask(line: str, before: Callable[[Rig], None] = Rig.up, piped: bool = True) -> Case:
    return Case(partial(Rig.command, template=line, piped=piped), before, *PROMPTS)


def _http(route: str, body: Callable[[str], dict[str, Any]] | None = None) -> dict[str, Case]:
    step = partial(Rig.http, route=route, body=body)
    return {f"http {route}": Case(step, Rig.up, *PROMPTS) if body else Case(step, Rig.up)}


def _turn(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


# In the order that needs the fewest starts.
CASES: dict[str, Case] = {
    **{
        f"{name} --help": _command(f"pyrite-{name} --help")
        for name in ("client", "daemon", "worker", "tools")
    },
    "client chats": _command("pyrite-client chats", Rig.with_chats, *CHATS),
    "client chats --all": _command("pyrite-client chats --all", Rig.with_chats, *CHATS),
    "client delete last": _command("pyrite-client delete last", Rig.with_chats, *CHATS),
    "client delete --all": _command("pyrite-client delete --all", Rig.with_chats, *CHATS),
    "client start": _command("pyrite-client start"),
    "client chat, service down": _command(f"{CHAT} {{prompt}}"),
    "client chat, just started": _ask(CHAT, Rig.just_started),
    "client chat PROMPT": _ask(f"{CHAT} {{prompt}}", piped=False),
    "client chat, piped": _ask(CHAT),
    "python Client.chat": _ask(PYTHON),
    **_http("/v1/chat/completions", lambda text: _turn(text) | ANSWER),
    **_http("/v1/completions", lambda text: {"prompt": text} | ANSWER),
    **_http("/v1/responses", lambda t: {"input": t, "max_output_tokens": ANSWER_TOKENS} | ANSWER),
    **_http("/v1/messages", lambda text: _turn(text) | ANSWER),
    **_http("/v1/messages/count_tokens", _turn),
    **_http("/infill", lambda text: {"input_prefix": text, "input_suffix": ""} | ANSWER),
    **_http("/v1/models"),
    **_http("/health"),
    **_http("/metrics"),
    "client status": _command("pyrite-client status", Rig.up),
    "client top --svg": _command("pyrite-client top --svg {out}.svg", Rig.up),
    "client logs": _command("pyrite-client logs", Rig.up),
    "service, killed worker": Case(Rig.kill_worker, Rig.up),
    "client switch": _command("pyrite-client switch", Rig.up),
    "client stop": _command("pyrite-client stop", Rig.up),
    "service, second worker": Case(
        Rig.ask_twice_at_once, partial(Rig.up, workers=2), (200,), "tokens"
    ),
    "tools doctor": _command("pyrite-tools doctor {model}"),
    "tools pack --bits 4": _command("pyrite-tools pack {model} {out} --bits 4", Rig.without_output),
    "tools simulate": _with_pool(
        "pyrite-tools simulate {model} --prefill {size} --decode 32", *PROMPTS
    ),
}
if find_spec("torch"):
    CASES["tools verify"] = _with_pool("pyrite-tools verify {model}")
