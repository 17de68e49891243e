"""The service's HTTP gateway, as an editor would call it."""

import json
from collections.abc import Generator
from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from pyrite.client.connection import get_status
from pyrite.shared.errors import PyriteError
from pyrite.shared.service.home import Home
from pyrite.shared.service.settings import load_settings


class Gateway:
    def __init__(self, home: Home, timeout: float | None = None) -> None:
        self._address, self._timeout = urlsplit(get_status(home).url).netloc, timeout
        self._headers = {"Content-Type": "application/json"}
        if key := load_settings(home).api_key:
            self._headers["Authorization"] = f"Bearer {key}"

    def post(self, route: str, data: bytes | None) -> HTTPConnection:
        """Send `data`, or GET without it."""
        connection = HTTPConnection(self._address, timeout=self._timeout)
        connection.request("GET" if data is None else "POST", route, data, self._headers)
        return connection

    def events(self, route: str, body: dict[str, Any] | None = None) -> Generator[Any, None, None]:
        """POST `body`, or GET, and yield each JSON object of the reply. Closing it disconnects."""
        data = None if body is None else json.dumps(body).encode()
        with closing(self.post(route, data)) as connection, connection.getresponse() as response:
            for line in response:
                if line.startswith((b"data: {", b"{")):
                    event = json.loads(line.removeprefix(b"data: "))
                    if error := event.get("error"):
                        raise PyriteError(error["message"])
                    yield event
            if response.status != 200:
                raise PyriteError(f"{route} answered {response.status} {response.reason}.")
