"""What goes into a chat from a pipe, and what comes out of it on a terminal."""

import io
import unicodedata
from contextlib import closing

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

from pyrite.client.terminal.piped import MAX_BYTES, decode
from pyrite.client.terminal.render import Renderer
from pyrite.shared.errors import PyriteError
from pyrite.shared.terminal.printable import printable

seeded = settings(derandomize=True, deadline=None, database=None)
ANSWER = 'Use [red]**this**:\n\n```python\n\ndef f():\n    """One\n    two"""\n\n```\nDone'


@seeded
@given(st.text(st.characters(max_codepoint=0x200)))
@example("\x1b]52;c;aGk=\x07\x9b2J\rover")
def test_no_control_character_is_printable(text):
    assert {c for c in printable(text) if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}


def test_ordinary_text_is_untouched():
    assert printable("\tnaïve 日本語 👩‍💻\n") == "\tnaïve 日本語 👩‍💻\n"


@pytest.mark.parametrize("data", [b"a\n b\n", b"\xef\xbb\xbfa\r\n b\r\n", b"a\r b"])
def test_piped_text_is_the_same_however_it_was_saved(data):
    assert decode(data) == "a\n b"


@pytest.mark.parametrize("data", [b"\x89PNG", b"a\0b", "hi".encode("utf-16"), b"caf\xe9"])
def test_piped_bytes_that_are_not_text(data):
    with pytest.raises(PyriteError, match="not UTF-8"):
        decode(data)


def test_the_first_bad_byte_is_located():
    with pytest.raises(PyriteError, match="at line 3"):
        decode("é\n\n".encode() + b"caf\xe9\n\0")


def test_endless_input():
    with pytest.raises(PyriteError, match="over 16 MiB"):
        decode(b"y" * (MAX_BYTES + 1))


def rendered(pieces):
    output = io.StringIO()
    console = Console(file=output, width=80, color_system="standard", no_color=False)
    with closing(Renderer(console)) as renderer:
        for piece in pieces:
            renderer.write(piece)
    return Text.from_ansi(output.getvalue())


def test_rendering_keeps_the_text_and_colours_code():
    text = rendered(ANSWER)
    assert text.plain.rstrip("\n") == ANSWER
    assert text == rendered([ANSWER])
    coloured = [text.plain[span.start : span.end] for span in text.spans]
    assert "def" in coloured
    assert '    two"""' in coloured


def test_the_end_of_a_line_longer_than_the_screen_shows_as_it_comes():
    output = io.StringIO()
    with closing(Renderer(Console(file=output, force_terminal=True, width=40, height=10))) as live:
        live.write("word " * 400 + "latest")
        assert "latest" in output.getvalue()
    assert output.getvalue().count("word") >= 400
