"""Requests that are costly to read or to answer. Each may be refused, but must harm no other."""

import http.client
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from pyrite.client.connection import stream
from pyrite.shared.errors import PyriteError
from pyrite.shared.requests import Generate, Raw
from pyrite.shared.service.home import Home
from pyrite.tools.bench.session import Gateway

CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"
REFUSALS = {400: "invalid", 413: "invalid", 429: "busy"}
TIMEOUT_SECONDS = 600

Json = dict[str, Any]


class Load(NamedTuple):
    route: str  # or "" for a raw prompt through the Python API
    body: Callable[[], Any]
    at_once: int = 1


def _chat(text: str, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields


def _constrained(schema: Json) -> Json:
    return _chat("Answer in JSON.", json_schema=schema)


def _chain(length: int) -> Json:
    links: Json = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def _choice(branches: int) -> Json:
    kinds = ({"kind": {"const": n}} for n in range(branches))
    return {"oneOf": [{"type": "object", "properties": k, "required": ["kind"]} for k in kinds]}


LOADS = {
    "emoji_16MB": Load(CHAT, lambda: _chat("word " * 3_200_000 + "🙂")),
    "emoji_8MB": Load(CHAT, lambda: _chat("word " * 1_600_000 + "🙂")),
    "emoji_3MB": Load(CHAT, lambda: _chat("word " * 600_000 + "🙂"), 4),
    "spaces_2MB": Load(COUNT, lambda: _chat(" " * 2_000_000)),
    "bodies_16MB": Load(CHAT, lambda: _chat("word " * 3_200_000), 16),
    "frames_4MB": Load("", lambda: "word " * 800_000, 32),
    "enums": Load(CHAT, lambda: _constrained({"enum": [f"v{n}" for n in range(10_000)]}), 32),
    "references": Load(CHAT, lambda: _constrained(_chain(1000))),
    "branches": Load(CHAT, lambda: _constrained(_choice(5000))),
    "logprobs": Load(
        "/v1/completions", lambda: {"prompt": [50] * 1500, "echo": True, "logprobs": 20}
    ),
}


def apply(load: Load, home: Home) -> list[str]:
    """Send a load, and return each request's outcome: "answered", or the kind of its failure."""
    body = load.body()
    data = json.dumps(body, ensure_ascii=False).encode()

    def send(_: int) -> str:
        try:
            if not load.route:
                list(stream(Generate(Raw(body), 4), home))
                return "answered"
            with closing(Gateway(home, TIMEOUT_SECONDS).post(load.route, data)) as connection:
                (response := connection.getresponse()).read()
        except PyriteError as error:
            return "invalid" if error.code == "context_length" else error.code
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__
        if response.status == 503:
            return "unavailable"
        return "answered" if response.status == 200 else REFUSALS.get(response.status, "internal")

    with ThreadPoolExecutor(load.at_once) as pool:
        return list(pool.map(send, range(load.at_once)))


def is_harmless(outcome: str) -> bool:
    return outcome == "answered" or outcome in REFUSALS.values()
