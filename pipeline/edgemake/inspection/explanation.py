"""`edgemake explain`: the likely causes of an error code, narrowed by a log and by the file."""

from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import refuse
from edgemake.formats.faults import some
from edgemake.inspection.codes import CAUSES, MEANINGS, Cause, Code, Failure
from edgemake.inspection.delegates import qnn_libraries
from edgemake.inspection.libraries import Library, needed_libraries
from edgemake.inspection.logs import Reading, read_codes
from edgemake.inspection.package import Package
from edgemake.inspection.profile import Profile
from edgemake.inspection.profile_file import find_profile
from edgemake.inspection.report import find_data, find_model
from edgemake.inspection.text_runner import find_tokenizer
from edgemake.inspection.verdict import judge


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
    """`code` is a number, a name or a log's text; None gives all. The rest is as `inspect`."""
    reading = Reading(tuple(Code), {}) if code is None else read_codes(str(code))
    if file is None:
        if runtime or tokenizer or data:
            message = "a runtime, a tokenizer or a .ptd says nothing without the model"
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
