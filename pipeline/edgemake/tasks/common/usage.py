"""How an app uses an artifact, written from its manifest alone.

A task's `USAGE` is a Jinja template. It gets the task's `usage_facts` and the values of `_values`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgemake.engine.disk import format_size
from edgemake.inspection.libraries import BACKEND_IDS, Library, needed_libraries
from edgemake.inspection.profile import STOCK

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task

Manifest = Mapping[str, Any]
Facts = tuple[dict[str, str], dict[str, Any]]

TEMPLATES = Path(__file__).with_name("templates")
QUESTION, DOCUMENT = "Why is the sky blue?", "Air scatters blue light the most."
OPENING = "Once upon a time"  # in place of a question, for a model that has no chat template
_TRIMMED = {
    "kotlin": "{}.trim()",
    "swift": "{}.trimmingCharacters(in: .whitespacesAndNewlines)",
    "tsx": "{}.trim()",
    "python": "{}.strip()",
}
_NORMALIZED = {
    "kotlin": "java.text.Normalizer.normalize({}, java.text.Normalizer.Form.{form})",
    "swift": "{}.{property}",
    "tsx": "{}.normalize('{form}')",
    "python": 'unicodedata.normalize("{form}", {})',
}
_TODAY = {
    "kotlin": "{}.format(java.util.Locale.US, java.util.Date())",
    "python": "time.strftime({})",
}
_EXPECTED = (
    "One input with its result, for a test in your app. If it has `ids`, the app's token ids must "
    "equal them. If it has `text`, the reply must begin with that text. If it has `output`, the "
    "model's first output must begin with those numbers, each within `tolerance`"
)


def code(value: Any) -> str:
    """In a table's cell, as JSON, so that every space and line break shows."""
    text = json.dumps(value, ensure_ascii=False).replace("|", "\\|")
    return f"`{text.replace('`', chr(92) + 'u0060')}`"


def literal(text: str, language: str) -> str:
    """`text` as a string of that language. No token of a template can end it, or its fence."""

    def escaped(found: re.Match[str]) -> str:
        number = ord(found[0])
        forms = {"swift": f"\\u{{{number:x}}}", "cpp": f"\\{number:03o}"}
        return {"\n": "\\n"}.get(found[0]) or forms.get(language, f"\\u{number:04x}")

    plain = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + re.sub(r"[\x00-\x1f`$]", escaped, plain) + '"'


def _question(wanted: Mapping[str, Any], language: str) -> str:
    text = _TRIMMED.get(language, "{}").format("question") if wanted["trimmed"] else "question"
    if form := wanted["unicode_form"]:
        mapping = "Compatibility" if "K" in form else "Canonical"
        name = f"{'precomposed' if form.endswith('C') else 'decomposed'}StringWith{mapping}Mapping"
        return _NORMALIZED.get(language, "{}").format(text, form=form, property=name)
    return text


def _joined(parts: Sequence[Mapping[str, Any]], language: str) -> str:
    """An expression for a prompt, from a manifest's `prompt.parts` and a variable `question`."""

    def term(part: Mapping[str, Any]) -> str:
        if "text" in part:
            return literal(part["text"], language)
        if "question" in part:
            return _question(part["question"], language)
        form = part["date"].replace("%", "%1$t") if language == "kotlin" else part["date"]
        return _TODAY.get(language, "today({})").format(literal(form, language))

    return " + ".join(map(term, parts)) or '""'


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _linked(libraries: Mapping[str, Library], platform: str) -> list[str] | None:
    """None if the platform's stock package lacks one of them."""
    names = [getattr(library, platform) for library in libraries.values()]
    return list(dict.fromkeys(names)) if all(names) else None


def _values(manifest: Manifest) -> dict[str, Any]:
    """`kotlin`, `swift`, `phones` and `python` say whether a stock package has all that the file
    needs, and `targets` is None if ExecuTorch's source lacks something."""
    runtime, ids = manifest["runtime"], manifest["metadata"]
    backends = set(runtime["backends"])
    libraries = needed_libraries(runtime["backends"], runtime["operators"])
    android, ios, cmake = (_linked(libraries, each) for each in ("android", "ios", "cmake"))
    phones = {name: STOCK[f"react-native-{name.lower()}"] for name in ("Android", "iOS")}
    return {
        "manifest": manifest,
        "model": manifest["model_file"],
        "tokenizer": manifest["tokenizer_file"],
        "data": next((name for name in manifest["outputs"] if name.endswith(".ptd")), None),
        "context": manifest["recipe"]["export"]["context_length"],
        "bos_id": ids["bos_id"],
        "stop_ids": list(ids["eos_ids"]),
        "version": runtime.get("min_executorch") or runtime["executorch"],
        "built": runtime["executorch"].partition("+")[0],
        "libraries": libraries,
        "maven": max(android or ["executorch-android"], key=len),
        "products": ios,
        "targets": cmake,
        "kotlin": android is not None,
        "swift": ios is not None,
        "phones": [name for name, stock in phones.items() if backends <= stock.backends],
        "python": backends <= {"XnnpackBackend"},
        "question": QUESTION,
        "document": DOCUMENT,
    }


def _rows(task: "Task", manifest: Manifest) -> Iterator[tuple[str, str]]:
    runtime = manifest["runtime"]
    yield "Task", task.NAME
    yield "Files", _names(manifest["outputs"])
    if least := runtime.get("min_executorch"):
        reasons = [what for what, since in runtime["needs"].items() if since == least]
        yield "Oldest ExecuTorch that runs it", ", for ".join([least, *reasons])
    yield "Memory to run it", f"about {format_size(manifest['memory_bytes'])}, estimated"
    for backend in sorted(BACKEND_IDS.keys() & runtime.keys()):
        yield f"What the {backend} backend needs", code(runtime[backend])
    if name := manifest.get("expected_file"):
        yield f"`{name}`", _EXPECTED


def _rendered(template: Path, values: Mapping[str, Any]) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    loader = FileSystemLoader([template.parent, TEMPLATES])
    jinja = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True)
    jinja.filters |= {"literal": literal, "joined": _joined, "names": _names, "code": code}
    jinja.filters["literals"] = lambda texts, to: ", ".join(literal(each, to) for each in texts)
    return jinja.get_template(template.name).render(values).strip()


def sections(task: "Task", manifest: Manifest) -> Iterator[str]:
    """A table, and an example for each platform whose stock package can load the model."""
    own, values = task.usage_facts(manifest)
    rows, examples = [("What", "Value"), ("---", "---"), *_rows(task, manifest), *own.items()], ""
    if manifest["model_file"].endswith(".pte"):
        shared = _values(manifest)
        rows += [("CMake targets to link", _names(shared["targets"]))] if shared["targets"] else []
        if task.USAGE and not values.get("no_examples"):
            examples = _rendered(task.USAGE, shared | values)
    yield f"This is {task.TITLE}. The table has what an app must know to call it."
    yield "\n".join(f"| {what} | {value} |" for what, value in rows)
    why = f", because {values['no_examples']}" if values.get("no_examples") else ""
    yield examples or f"It has no example code{why}. `runtime` in `manifest.json` lists its needs."
