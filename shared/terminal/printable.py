"""Text that is safe to write to a terminal."""

# Each control character becomes a picture of itself. One at a time, so streaming cannot split it.
_VISIBLE: dict[int, int | None] = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys(range(0x7F, 0xA0), 0xFFFD),
    # These stand for the bytes of a file's name that are not UTF-8, and are written as such.
    **dict.fromkeys(range(0xDC80, 0xDD00), 0xFFFD),
    ord("\r"): None,
}


def printable(text: str) -> str:
    return text.translate(_VISIBLE)


def unbroken(text: str) -> str:
    """For an error, which must not be able to pass part of itself off as another line."""
    return printable(text).replace("\n", " ")


def one_line(text: str, width: int) -> str:
    line = " ".join(printable(text[: 4 * width]).split())
    return line if len(line) <= width else line[: width - 1] + "…"
