"""`edgemake explain`: the likely causes of an error code, narrowed by a log and by the file."""

import re
from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import refuse
from edgemake.formats.faults import some
from edgemake.inspection.codes import CAUSES, MEANINGS, Cause, Code, Failure, title
from edgemake.inspection.delegates import qnn_libraries
from edgemake.inspection.libraries import Library, needed_libraries
from edgemake.inspection.package import Package
from edgemake.inspection.profile import Profile
from edgemake.inspection.profile_file import find_profile
from edgemake.inspection.report import find_data, find_model
from edgemake.inspection.text_runner import find_tokenizer
from edgemake.inspection.verdict import judge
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


@dataclass(frozen=True)
class Reason:
    """`certain` if the log or the file shows it. `evidence` is that line, or what the file has."""

    cause: str
    fix: str
    certain: bool = False
    evidence: str | None = None


@dataclass(frozen=True)
class Meaning:
    code: int
    hex: str
    name: str
    meaning: str
    reasons: tuple[Reason, ...]
    ruled_out: tuple[str, ...]


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`: each error code's meaning, with its likely causes."""

    codes: tuple[Meaning, ...]
    notes: tuple[str, ...]


def explain(
    code: str | int | None = None,
    file: str | Path | None = None,
    *,
    runtime: str | Path | None = None,
    tokenizer: str | Path | None = None,
    data: str | Path | None = None,
) -> Explanation:
    """Give the likely causes of an ExecuTorch error code.

    `code` is the error's number or name, or the text of a log. Without it, all codes are listed.
    The other arguments mean the same as for `inspect`, and help to rule causes out.
    """
    reading = Reading(tuple(Code), {}) if code is None else read_codes(str(code))
    if file is None:
        if runtime or tokenizer or data:
            message = "--runtime, --tokenizer and --data need the model file"
            raise refuse(message, "name the model file after the code")
        return Explanation(
            tuple(_meaning(c, reading, None, ()) for c in reading.codes), reading.notes
        )
    path, shipped = find_model(file)
    vocabulary = shipped if tokenizer is None else find_tokenizer(Path(tokenizer))
    profile = _Complete("the app", "") if runtime is None else find_profile(runtime)
    package, verdict = judge(path, profile, vocabulary, find_data(data))
    traits, failures = _traits(package) if package else None, verdict.failures
    notes = [
        f"{path.name} also has this fault: {failure}."
        for failure in failures
        if failure.code not in reading.codes
    ]
    if runtime is not None and not failures:
        notes.append(f"It should load on {verdict.runtime}: is this the file that the app has?")
    meanings = tuple(_meaning(each, reading, traits, failures) for each in reading.codes)
    return Explanation(meanings, (*reading.notes, *notes))


class _Complete(Profile):
    """Stands for an unknown runtime, so that only the file's own faults are certain."""

    def has_backend(self, backend: str) -> bool:
        return True

    def has_operator(self, operator: str) -> bool:
        return True


def _meaning(
    code: Code, reading: Reading, traits: dict[str, str] | None, failures: tuple[Failure, ...]
) -> Meaning:
    def reason(cause: Cause) -> Reason:
        proof, fact = reading.proofs.get(cause), (traits or {}).get(cause.trait or "")
        return Reason(
            cause.text, cause.fix, bool(proof), ". ".join(filter(None, (proof, fact))) or None
        )

    causes = [cause for cause in CAUSES if cause.code == code]
    out = [c for c in causes if traits is not None and c.trait and c.trait not in traits]
    reasons = [Reason(f.cause, f.fix, True) for f in failures if f.code == code]
    reasons += [reason(c) for c in causes if c not in out or c in reading.proofs]
    certain = [each for each in reasons if each.certain]
    ruled_out = tuple(cause.text for cause in out if cause not in reading.proofs)
    return Meaning(
        code, f"{code:#04x}", code.name, MEANINGS[code], tuple(certain or reasons), ruled_out
    )


def _spelled(library: Library) -> str:
    names = (("CMake", library.cmake), ("Android", library.android), ("iOS", library.ios))
    return ", ".join(f"{platform}: {name}" for platform, name in names if name) or "your own"


def _traits(package: Package) -> dict[str, str]:
    """What the file has that bears on a cause, by `Cause.trait`."""
    outline = package.outline
    sound = f"This copy has {outline.file_bytes:,} bytes and looks sound; the device's may differ"
    found = {"damaged": sound}
    for delegate in (part for method in outline.methods for part in method.delegates):
        contents, backend = package.contents(delegate), delegate.backend
        settings = contents.settings
        found[backend] = f"This file uses {backend}"
        if contents.fault:
            found["damaged"] = contents.fault.cause
        elif backend == "QnnBackend":
            found[backend] = (
                f"This file is for {' or '.join(settings['soc'])}, from QNN "
                f"{settings.get('qnn_version', 'of an unknown version')}, and needs "
                + ", ".join(qnn_libraries(settings))
            )
        elif "minimum_ios" in settings:
            found[backend] = f"This file needs iOS {settings['minimum_ios']}"
    for trait, libraries in (
        ("delegates", needed_libraries(outline.backends, ())),
        ("operators", needed_libraries((), package.operators)),
    ):
        if libraries:
            needs = [f"{name} ({_spelled(library)})" for name, library in libraries.items()]
            found[trait] = f"This file needs {some(needs, 6)}"
    # The others always say that they are available.
    if probing := [b for b in outline.backends if b not in ("XnnpackBackend", "QnnBackend")]:
        found["accelerator"] = f"This file uses {some(probing)}"
    if package.external:
        found["external"] = f"This file needs {len(package.external)} weights from a .ptd"
    if not outline.method("get_max_seq_len"):
        found["no metadata"] = "This file has no get_max_seq_len"
    for method in outline.methods:
        for value in method.inputs:
            trait = "dynamic" if value.dynamic else "static"
            found.setdefault(trait, f"{method.name} takes {value}")
    return found
