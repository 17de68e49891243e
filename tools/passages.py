"""The text that the tools feed to a model. Its own output would not do, since that may loop."""

from importlib.util import find_spec
from pathlib import Path

from pyrite.shared.errors import PyriteError

# Long modules that every Python has, so that each of eight clients gets a subject of its own.
MODULES = ("argparse", "tarfile", "pydoc", "inspect", "ipaddress", "mailbox", "pickle", "smtplib")
MODULE_CHARACTERS = 45_000
# More than any real text averages. Tokenizing a whole book would take memory from the cap.
CHARACTERS_PER_TOKEN = 12
MAX_CHARACTERS = 20_000_000


def passages(path: Path | None, count: int, tokens: int) -> list[str]:
    """`count` stretches of the text that do not overlap, each long enough for `tokens` if it is."""
    text = _read(path) if path else "".join(map(_source, MODULES))
    step = len(text) // count
    length = min(step, tokens * CHARACTERS_PER_TOKEN + 1000)
    return [text[n * step : n * step + length] for n in range(count)]


def first_tokens(tokens: list[int], count: int, option: str = "--prefill or --decode") -> list[int]:
    if len(tokens) < count:
        raise PyriteError(
            f"The text gives {len(tokens):,} tokens where {count:,} are needed. "
            f"Use a longer --text, or a smaller {option}."
        )
    return tokens[:count]


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS)
    except UnicodeDecodeError as error:
        raise PyriteError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise PyriteError(f"Cannot read {path}: {error.strerror}.") from error


def _source(module: str) -> str:
    spec = find_spec(module)
    assert spec and spec.origin
    return _read(Path(spec.origin))[:MODULE_CHARACTERS]
