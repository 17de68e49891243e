"""The service's HTTP gateway, as an editor would call it."""

import json
from collections.abc import Generator
from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from pyrite.client.connection import get_status
from pyrite.shared.errors import PyriteError
from pyrite.shared.home import Home
from pyrite.shared.settings import load_settings


class Gateway:
    def __init__(self, home: Home, timeout: float | None = None) -> None:
        self._address, self._timeout = urlsplit(get_status(home).url).netloc, timeout
        self._headers = {"Content-Type": "application/json"}
        if key := load_settings(home).api_key:
            self._headers["Authorization"] = f"Bearer {key}"

    def events(self, route: str, body: dict[str, Any] | None = None) -> Generator[Any, None, None]:
        """POST `body`, or GET, and yield each JSON object of the reply. Closing it disconnects."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        with closing(HTTPConnection(self._address, timeout=self._timeout)) as connection:
            connection.request(method, route, data, self._headers)
            with connection.getresponse() as response:
                for line in response:
                    if line.startswith((b"data: {", b"{")):
                        event = json.loads(line.removeprefix(b"data: "))
                        if error := event.get("error"):
                            raise PyriteError(error["message"])
                        yield event
                if response.status != 200:
                    raise PyriteError(f"{route} answered {response.status} {response.reason}.")
