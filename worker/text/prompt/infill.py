"""Fill-in-the-middle prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from pyrite.shared.requests import Infill


@dataclass(frozen=True)
class InfillFormat:
    tokens: tuple[str, str, str]
    ends: tuple[str, ...] = ()  # other tokens after which the model has left the gap
    start: str = ""
    file: str = "# {name}\n{text}\n"
    files: str = "{files}"
    gap: str = "{0}{prefix}{1}{suffix}{2}"

    def render(self, infill: Infill, escape: Callable[[str], str]) -> str:
        files = "".join(
            self.file.format(name=escape(name), text=escape(text)) for name, text in infill.files
        )
        context = self.files.format(files=files) if files else ""
        gap = self.gap.format(
            *self.tokens, prefix=escape(infill.prefix), suffix=escape(infill.suffix)
        )
        return self.start + context + gap


DEEPSEEK = InfillFormat(
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ends=("<|EOT|>",),
    start="<｜begin▁of▁sentence｜>",
    file="#{name}\n{text}\n",
)
QWEN = InfillFormat(
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ends=("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|im_start|>"),
    file="<|file_sep|>{name}\n{text}\n",
    files="<|repo_name|>project\n{files}<|file_sep|>current\n",
)
STARCODER = InfillFormat(
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ends=("<|endoftext|>", "<fim_pad>", "<filename>", "<reponame>"),
    file="<filename>{name}\n{text}\n",
    # StarCoder's second order. Granite 3.1 has the tokens but does not act on them: in the usual
    # order it writes nonsense, and in this one it carries on from the prefix.
    gap="{0}{1}{suffix}{2}{prefix}",
)
GLM = InfillFormat(
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ends=("<|endoftext|>",),
    start="[gMASK]<sop>",
)
# Granite 4 has Qwen's three tokens, but not those for files.
FORMATS = (DEEPSEEK, QWEN, InfillFormat(QWEN.tokens, QWEN.ends), STARCODER, GLM)


def find_format(find_token: Callable[[str], int | None]) -> InfillFormat | None:
    """The first format that the vocabulary has all the tokens for."""
    for form in FORMATS:
        needed = (*form.tokens, *(end for end in form.ends if end in form.file))
        if all(find_token(token) is not None for token in needed):
            return form
    return None
