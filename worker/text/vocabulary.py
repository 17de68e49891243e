"""Text to token ids, and token ids to bytes."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from pyrite.shared.errors import PyriteError

# Two Unicode noncharacters. The tokenizer looks for control tokens before it normalizes, and
# normalizing removes this. So a control token with it inside is tokenized as ordinary text.
BREAK = "\ufdd0\ufdd1"
SLICE_CHARACTERS = 1 << 15
ROUND_TRIP = "def f(x):\n    return  'é 日本 🙂'\n"
# Byte-level tokenizers write these bytes as the characters from U+0100 on, and others as they are.
BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


class Vocabulary:
    def __init__(self, file: Path, settings: dict[str, Any], template: str) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise PyriteError(
                f"Cannot read the tokenizer {file}: {error}. Download the model again, "
                "or save its tokenizer in the tokenizer.json format."
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.size: int = max(self._tokenizer.get_vocab_size(False), max(added, default=0) + 1)
        self._added: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.special = frozenset(id_ for id_, token in added.items() if token.special)
        controls = {id_: token for id_, token in added.items() if _is_control(token, template)}
        self.controls: dict[str, int] = {token.content: id_ for id_, token in controls.items()}
        self.control_ids = frozenset(controls)
        self._prepare_escapes(list(controls.values()))
        self._byte_level = "ByteLevel" in str(self._tokenizer.decoder)
        self.bos = self._wanted_bos(settings)
        self._adds_space = self._round_trip(file).startswith(b" ")

    def find(self, text: str) -> int | None:
        id_: int | None = self._tokenizer.token_to_id(text)
        return id_

    def escape(self, text: str) -> str:
        """Make `text` tokenize as ordinary text, whatever control tokens it spells."""
        return self._control_start.sub(rf"\g<0>{BREAK}", text)

    def tokenize(self, text: str) -> Encoding:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def continuation(self, text: str) -> list[int]:
        """The tokens of plain text in the middle of an answer, so with no space put before it."""
        # SentencePiece's space goes before this byte instead, which never merges with the text.
        guard = "\x02" if self._adds_space else ""
        ids: list[int] = self.tokenize(guard + self.escape(text)).ids
        return ids[len(self.tokenize(guard)) :]

    def estimate_overflow(self, text: str, limit: int) -> int | None:
        """Estimate the tokens of a text that is sure to pass `limit`, from its start alone."""
        if len(text) <= max(SLICE_CHARACTERS, 4 * limit):
            return None
        count = 0
        for end in range(SLICE_CHARACTERS, len(text), SLICE_CHARACTERS):
            # A cut through a word or a control token adds a few tokens.
            count += len(self.tokenize(text[end - SLICE_CHARACTERS : end])) - 32
            if count >= limit:
                return count * len(text) // end
        return None

    def piece(self, id_: int) -> bytes:
        """The bytes of a token, which may be part of a character. Empty for an unused id."""
        if id_ in self._added:
            return self._added[id_].encode()
        text: str = self._tokenizer.id_to_token(id_) or ""
        if self._byte_level:
            return text.translate(BYTES).encode("latin-1", "replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes.fromhex(text[3:5])
        return text.replace("▁", " ").encode()

    def _prepare_escapes(self, controls: list[AddedToken]) -> None:
        for token in (token for token in controls if token.normalized):
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
            self._tokenizer.add_tokens([AddedToken(token.content, normalized=False, **flags)])
        steps = [normalizers.Replace(BREAK, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        # Numbered placeholders come by the thousand, and share one pattern.
        tails: dict[str, set[str]] = {}
        for text in [BREAK, *self.controls]:
            tails.setdefault(text[0], set()).add(re.sub(r"\d+", r"\\d+", re.escape(text[1:])))
        self._control_start = re.compile(
            "|".join(f"{re.escape(head)}(?={'|'.join(rest)})" for head, rest in tails.items())
        )

    def _wanted_bos(self, settings: dict[str, Any]) -> int | None:
        """The BOS token, if the model's makers start plain text with it."""
        bos = self.find(token_text(settings.get("bos_token")))
        by_processor = self._tokenizer.encode("a").ids[0] == bos
        return bos if settings.get("add_bos_token") or by_processor else None

    def _round_trip(self, file: Path) -> bytes:
        pieces = b"".join(map(self.piece, self.tokenize(ROUND_TRIP).ids))
        if pieces.removeprefix(b" ") != ROUND_TRIP.encode():
            raise PyriteError(
                f"The tokenizer {file} changes text: {ROUND_TRIP!r} came back as "
                f"{pieces.decode(errors='replace')!r}. Use the publisher's tokenizer.json."
            )
        return pieces


def token_text(entry: Any) -> str:
    """A token as tokenizer_config.json names it: a string, an object with one, or null."""
    return str(entry.get("content", "") if isinstance(entry, dict) else entry or "")


def _is_control(token: AddedToken, template: str) -> bool:
    """Qwen and DeepSeek do not flag all of their role, tool and FIM tokens as special."""
    text = token.content
    if token.special or re.fullmatch(r"<[|｜].+>|｜.+｜|</?think>", text):
        return True
    return bool(re.fullmatch(r"<.+>|\[.+\]", text)) and text in template
