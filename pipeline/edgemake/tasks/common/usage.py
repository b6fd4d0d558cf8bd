"""How an app uses an artifact, written from its manifest alone."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

from edgemake.engine.disk import format_size
from edgemake.inspection.libraries import Library, needed_libraries

if TYPE_CHECKING:
    from edgemake.tasks.common.task import Task

Manifest = Mapping[str, Any]


class Quoted(str):
    """A template's value that becomes a string literal of each section's language."""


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


def linked(libraries: Mapping[str, Library], platform: str) -> list[str] | None:
    """None if the platform's stock package lacks one of them."""
    names = [getattr(library, platform) for library in libraries.values()]
    return list(dict.fromkeys(names)) if all(names) else None


def table(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"| {a} | {b} |" for a, b in [("What", "Value"), ("---", "---"), *rows])


def by_language(template: Path) -> Iterator[tuple[str, str]]:
    """Each section, after the language of its first block of code, if it has one."""
    for section in filter(None, re.split(r"(?m)^(?=## )", template.read_text(encoding="utf-8"))):
        yield next(iter(re.findall(r"```(\w+)", section)), "python"), section.strip()


def sections(task: "Task", manifest: Manifest) -> Iterator[str]:
    """A section of the template is left out if the task gives `no_LANGUAGE` as true."""
    runtime, (rows, values) = manifest["runtime"], task.usage_facts(manifest)
    targets = linked(needed_libraries(runtime["backends"], runtime["operators"]), "cmake")
    yield table(
        [
            ("Task", task.NAME),
            ("Files", ", ".join(map(code, manifest["outputs"]))),
            ("Memory to run it", f"about {format_size(manifest['memory_bytes'])}, estimated"),
            *rows.items(),
            ("CMake targets", ", ".join(f"`{name}`" for name in targets or ())),
        ]
    )
    data = next((name for name in manifest["outputs"] if name.endswith(".ptd")), None)
    values |= {
        "model": manifest["model_file"],
        "tokenizer": manifest["tokenizer_file"],
        "built": runtime["executorch"],
        "data": f', "{data}"' if data else "",
        "kotlin_data": f'"$dir/{data}"' if data else "null",
    }
    for language, section in by_language(task.USAGE) if task.USAGE else ():
        if not (values.get(f"no_{language}") or (language == "tsx" and data)):
            quoted = {k: literal(v, language) for k, v in values.items() if isinstance(v, Quoted)}
            yield Template(section).substitute(values | quoted)
