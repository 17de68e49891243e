"""Draws an answer as it streams. Only the unfinished line is redrawn, so long answers scroll."""

import re

from rich.console import Console
from rich.live import Live
from rich.syntax import Syntax
from rich.text import Text

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^`\s]*)[^`]*")
_CONTEXT_LINES = 60  # of earlier code, so that strings and comments of many lines keep their colour


class Renderer:
    """Colours Markdown but keeps each of its characters, so that a copy is faithful."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._line = ""
        self._fence = ""
        self._syntax = Syntax("", "text")
        self._code: list[str] = []

    def write(self, text: str) -> None:
        self._live.start()
        *finished, self._line = (self._line + text).split("\n")
        self._live.update(Text(self._tail()))
        for line in finished:
            self._print(line)
        self._live.refresh()

    def close(self) -> None:
        self._live.update(Text())
        if self._line:
            self._print(self._line)
        self._live.stop()

    def _tail(self) -> str:
        """The end of the unfinished line that fits the screen, cut in steps to keep it still."""
        step = self._console.width * self._console.height // 5 + 1
        return self._line[max(len(self._line) // step - 1, 0) * step :]

    def _print(self, line: str) -> None:
        # The terminal wraps code itself, so that a copy has no line breaks of ours.
        self._console.print(self._style(line), soft_wrap=bool(self._fence) or None)

    def _style(self, line: str) -> Text:
        fence = _FENCE.fullmatch(line)
        if fence and not self._fence:
            self._fence, self._code = fence[1], []
            self._syntax = Syntax("", fence[2] or "text", theme="ansi_dark")
            return Text(line, "dim")
        if fence and fence[1].startswith(self._fence) and not fence[2]:
            self._fence = ""
            return Text(line, "dim")
        if self._fence:
            self._code = [*self._code[-_CONTEXT_LINES:], line]
            lines = self._syntax.highlight("\n".join(self._code)).split(allow_blank=True)
            return lines[len(self._code) - 1]
        text = Text(line)
        text.highlight_regex(r"^#{1,6} .*|\*\*[^*]+\*\*", "bold")
        text.highlight_regex(r"`[^`]+`", "cyan")
        return text
