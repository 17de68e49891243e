"""The values of `format` that are enforced, as patterns for a whole string."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:([0-5]\d|60)(\.\d{{1,20}})?([Zz]|[+-]{_MINUTE})"
_COUNT = r"\d{1,20}"
_CLOCK = rf"T(?=\d)({_COUNT}H)?({_COUNT}M)?({_COUNT}(\.{_COUNT})?S)?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_LABEL = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    options = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for before in range(8):
        head = f"({group}:){{{before}}}:" if before else "::"
        tails = [f"({group}:){{0,{6 - before}}}{group}"] if before < 7 else []
        tails += [f"({group}:){{0,{5 - before}}}{_IPV4}"] if before < 6 else []
        options.append(f"{head}({'|'.join(tails)})?")
    return f"({'|'.join(options)})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"-?P(?=[\dT])({_COUNT}Y)?({_COUNT}M)?({_COUNT}W)?({_COUNT}D)?({_CLOCK})?",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": rf"[A-Za-z][0-9A-Za-z+.-]*:(//\[{_ipv6()}\])?{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": _uuid(_HEX, _HEX),
    # These are Pydantic's names.
    **{f"uuid{version}": _uuid(version, "[89ABab]") for version in "1345678"},
}
FORMATS = {name: f"^{pattern}$" for name, pattern in _PATTERNS.items()}
