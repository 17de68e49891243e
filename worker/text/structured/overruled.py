"""Once the mask has forbidden the token that the model wanted most, it has been overruled.

Until then the answer is the model's own and is left alone. From then on it is tidied: it gets less
whitespace, missing required keys come before more unlisted ones, and whole numbers are integers.
"""

import re
from decimal import Decimal

# Passed to `Constraint.advance` among the tokens, so that a rebuilt constraint learns of it too.
OVERRULED = -1
PART = re.compile(r'\\.|\\$|"|-?[0-9][0-9.eE+-]*|[^"\\0-9]', re.DOTALL)
WHOLE = re.compile(r"-?[0-9]+(\.0+)?([eE]\+?0*[0-9]{1,2})?")


class WholeNumbers:
    """Passes JSON on, holding each number back until it has ended.

    A model that wants 4.5 for an integer has written "4." before the mask can stop it. The 4.0
    that results fits the schema, but clients in typed languages refuse it.
    """

    def __init__(self) -> None:
        self._held = ""
        self._in_string = False

    def feed(self, text: str, final: bool, tidy: bool) -> str:
        text, self._held = self._held + text, ""
        sent = []
        for match in PART.finditer(text):
            part = match[0]
            self._in_string ^= part == '"'
            is_number = not self._in_string and part[0] in "-0123456789"
            if (is_number or part == "\\") and match.end() == len(text) and not final:
                self._held = part
            elif is_number and tidy and WHOLE.fullmatch(part):
                sent.append(str(int(Decimal(part))))
            else:
                sent.append(part)
        return "".join(sent)
