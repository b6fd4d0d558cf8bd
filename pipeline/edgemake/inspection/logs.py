"""Finds error codes in what a person types or pastes."""

import re
from dataclasses import dataclass

from edgemake.errors import refuse
from edgemake.inspection.codes import CAUSES, Cause, Code, title
from edgemake.recipe.keys import nearest

_BY_NAME = {code.name.lower(): code for code in Code}
_NUMBERS = {int(code): code for code in Code}
_LEAD = r"(?:error|err|code|status|returned|result|failed)\b[\s:=(\[#]{0,4}"
_IN_LOG = re.compile(
    # Python's bindings write 0x:20. A longer hex number is an address.
    r"\b0x:?0{0,6}(?P<hex>[0-9a-f]{1,2})\b"
    rf"|{_LEAD}(?P<decimal>\d{{1,2}})\b(?![.:/-]\d)"
    r"|\bError(?:::|\.)(?P<name>\w+)",
    re.IGNORECASE,
)
_LIST = "`edgemake explain` alone lists the codes"


@dataclass(frozen=True)
class Reading:
    """`proofs` has the line of a log that shows each cause."""

    codes: tuple[Code, ...]
    proofs: dict[Cause, str]
    notes: tuple[str, ...] = ()


def read_codes(text: str) -> Reading:
    """Takes 32, 0x20, NotFound or a log. Raises InputError if it finds no code."""
    word = text.strip().strip("\"'()[].")
    if found := re.fullmatch(r"(0x:?)?([0-9a-f]{1,8})", word, re.IGNORECASE):
        return _read_number(found[2], is_hex=bool(found[1]))
    if (code := _BY_NAME.get(re.sub(r"[\s_]", "", word.lower()))) is not None:
        return Reading((code,), {})
    proofs = {}
    for cause in CAUSES:
        if cause.log and (found := re.search(cause.log, text)):
            start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 100)
            proofs[cause] = text[start : found.end() + 200].splitlines()[0].strip()
    stated = [code for match in _IN_LOG.finditer(text) if (code := _code(match))]
    if codes := tuple(dict.fromkeys([*stated, *(cause.code for cause in proofs)])):
        return Reading(codes, proofs)
    close = nearest(word, Code.__members__) if len(word) < 40 else None
    fix = f"did you mean {close}?" if close else f"give 32, 0x20, NotFound or a log; {_LIST}"
    raise refuse("there is no ExecuTorch error code in that text", fix)


def _code(match: re.Match[str]) -> Code | None:
    if match["name"]:
        return _BY_NAME.get(match["name"].lower())
    return _NUMBERS.get(int(match["hex"], 16) if match["hex"] else int(match["decimal"]))


def _read_number(digits: str, is_hex: bool) -> Reading:
    as_hex = _NUMBERS.get(int(digits, 16))
    as_decimal = _NUMBERS.get(int(digits)) if digits.isdigit() else None
    if as_hex is not None and (is_hex or as_decimal == as_hex):
        return Reading((as_hex,), {})
    if as_decimal is not None and not is_hex:
        other = f"{digits} is read as decimal, as apps show it. 0x{digits} in a log would be "
        return Reading((as_decimal,), {}, (f"{other}{title(as_hex)}.",) if as_hex else ())
    if as_hex is not None:
        return Reading((as_hex,), {}, (f"No code is {digits} in decimal, so it is read as hex.",))
    fix = f"in decimal it is {title(as_decimal)}" if as_decimal else _LIST
    raise refuse(f"ExecuTorch has no error code {'0x' * is_hex}{digits}", fix)
