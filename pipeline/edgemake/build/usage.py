"""How an app uses an artifact, written from its manifest alone."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from string import Template
from typing import Any

from edgemake.engine.disk import format_size
from edgemake.inspection.libraries import BACKEND_IDS, Library, needed_libraries
from edgemake.inspection.profile import STOCK
from edgemake.tasks import get_task
from edgemake.tasks.common.protocol import MediaTask

FILE_NAME = "USAGE.md"
Manifest = Mapping[str, Any]
_EXAMPLES = Path(__file__).with_name("usage_examples.md")
_OF_TASKS = Path(__file__).with_name("task_usage.md")
_QUESTION, _OPENING = "Why is the sky blue?", "Once upon a time"


def _code(value: Any) -> str:
    """In a table's cell, as JSON, so that every space and line break shows."""
    text = json.dumps(value, ensure_ascii=False).replace("|", "\\|")
    return f"`{text.replace('`', chr(92) + 'u0060')}`"


def _literal(text: str, language: str) -> str:
    """`text` as a string of that language. No token of a template can end it, or its fence."""

    def escaped(found: re.Match[str]) -> str:
        number = ord(found[0])
        forms = {"swift": f"\\u{{{number:x}}}", "cpp": f"\\{number:03o}"}
        return {"\n": "\\n"}.get(found[0]) or forms.get(language, f"\\u{number:04x}")

    plain = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + re.sub(r"[\x00-\x1f`$]", escaped, plain) + '"'


def _facts(manifest: Manifest) -> Iterator[tuple[str, str]]:
    prompt, ids = manifest.get("prompt") or {}, manifest["metadata"]
    yield "Files", ", ".join(map(_code, manifest["outputs"]))
    if least := manifest["runtime"].get("min_executorch"):
        reasons = [what for what, since in manifest["runtime"]["needs"].items() if since == least]
        yield "Oldest ExecuTorch", ", for ".join([least, *reasons])
    for name, adapter in manifest.get("adapters", {}).items():
        yield (
            f"Adapter {name}",
            f"{_code(adapter['model_file'])} in place of `model.pte`, with the same `model.ptd`",
        )
    yield "Memory to run it", f"about {format_size(manifest['memory_bytes'])}, estimated"
    yield "Context", f"{manifest['recipe']['export']['context_length']} tokens, the reply included"
    yield "Stop ids", _code(list(ids["eos_ids"]))
    for kind, count in prompt.get("num_bos", {}).items():
        if count is not None:
            which = f" (id {ids['bos_id']})" if count else ""
            yield f"BOS tokens to add to a {kind} prompt", f"{count}{which}"
    for kind, text in prompt.get("formats", {}).items():
        yield f"Chat format, {kind}", _code(text)
    for backend in BACKEND_IDS.keys() & manifest["runtime"].keys():
        yield f"For {backend}", _code(manifest["runtime"][backend])
    if prompt.get("unicode_form"):
        yield "Normalize each prompt to", prompt["unicode_form"]


def _linked(libraries: Mapping[str, Library], platform: str) -> list[str] | None:
    """None if the platform's stock package lacks one of them."""
    names = [getattr(library, platform) for library in libraries.values()]
    return list(dict.fromkeys(names)) if all(names) else None


def _examples(manifest: Manifest) -> Iterator[str]:
    runtime, prompt = manifest["runtime"], manifest["prompt"]
    backends, chat = set(runtime["backends"]), prompt["formats"].get("user")
    libraries = needed_libraries(backends, runtime["operators"])
    android, ios, cmake = (_linked(libraries, each) for each in ("android", "ios", "cmake"))
    data = next((name for name in manifest["outputs"] if name.endswith(".ptd")), None)
    text = chat.replace("{user}", _QUESTION) if chat else _OPENING
    bos = prompt["num_bos"]["chat" if chat else "plain"]
    is_json = manifest["tokenizer_file"] == "tokenizer.json"
    phones = [n for n in ("android", "ios") if backends <= STOCK[f"react-native-{n}"].backends]
    usable = {
        "kotlin": android is not None,
        "swift": ios is not None and not data,  # its TextRunner takes no .ptd
        "tsx": phones and chat and is_json and not data,
        "cpp": cmake is not None,
        "python": backends <= {"XnnpackBackend"},
    }
    version = runtime.get("min_executorch") or runtime["executorch"]
    values = {
        "model": manifest["model_file"],
        "tokenizer": manifest["tokenizer_file"],
        "version": version,
        "kotlin_version": "1.2" if bos and version in ("1.0", "1.1") else version,  # for numBos
        "built": runtime["executorch"],
        "maven": max(android or ["executorch-android"], key=len),
        "products": ", ".join(f"`{name}`" for name in ios or ()),
        "targets": ", ".join(f"`{name}`" for name in cmake or ()),
        "phones": " and ".join(phones).replace("android", "Android").replace("ios", "iOS"),
        "bos": bos,
        "kotlin_bos": f".numBos({bos})" if bos else "",
        "kotlin_data": f', "$dir/{data}"' if data else "",
        "data": f', "{data}"' if data else "",
        "question": _QUESTION,
    }
    for section in re.split(r"(?m)^(?=## )", _EXAMPLES.read_text(encoding="utf-8"))[1:]:
        language = re.findall(r"```(\w+)", section)[0]
        if usable[language]:
            yield Template(section.strip()).substitute(values, prompt=_literal(text, language))


def _task_table(manifest: Manifest, own: Iterable[tuple[str, str]]) -> str:
    runtime = manifest["runtime"]
    libraries = needed_libraries(runtime["backends"], runtime["operators"])
    rows = [
        *(("What", "Value"), ("---", "---"), ("Task", manifest["task"])),
        ("Files", ", ".join(map(_code, manifest["outputs"]))),
        ("Memory to run it", f"about {format_size(manifest['memory_bytes'])}, estimated"),
        *own,
        ("CMake targets", ", ".join(f"`{name}`" for name in _linked(libraries, "cmake") or ())),
    ]
    return "\n".join(f"| {name} | {value} |" for name, value in rows)


def _file_values(manifest: Manifest) -> dict[str, str]:
    data = next((name for name in manifest["outputs"] if name.endswith(".ptd")), None)
    return {
        "model": manifest["model_file"],
        "tokenizer": manifest["tokenizer_file"],
        "built": manifest["runtime"]["executorch"],
        "data": f', "{data}"' if data else "",
        "kotlin_data": f'"$dir/{data}"' if data else "null",
    }


def _media_usage(manifest: Manifest, task: MediaTask) -> Iterator[str]:
    (rows, values), stops = task.usage(manifest), list(manifest["metadata"]["eos_ids"])
    context = f"{manifest['recipe']['export']['context_length']} tokens"
    yield _task_table(manifest, [*rows.items(), ("Stop ids", _code(stops)), ("Context", context)])
    text = Path(__file__).with_name(f"{manifest['task']}_usage.md").read_text(encoding="utf-8")
    quoted = {
        key: _literal(each, "python") for key, each in values.items() if isinstance(each, str)
    }
    yield Template(text.strip()).substitute(values | quoted | _file_values(manifest), stops=stops)


def _task_usage(manifest: Manifest) -> Iterator[str]:
    if isinstance(task := get_task(manifest["task"]), MediaTask):
        yield from _media_usage(manifest, task)
        return
    (returns, values), prompts = task.usage(manifest), manifest["prompt"]["prompts"]
    longest = manifest["recipe"]["export"]["context_length"]
    rows = [
        ("`forward` takes", f"{values['inputs']}: each int64 [1, T], with T from 1 to {longest}"),
        ("`forward` returns", returns),
        *(
            (f"Prompt, {_code(role) if role else 'by default'}", _code(t))
            for role, t in prompts.items()
        ),
    ]
    yield _task_table(manifest, rows)
    yield (
        "Tokenize with `tokenizer.json`, special tokens included; it cuts a longer text itself. "
        "No padding is needed. Any padding goes after the text, with 0 in the mask."
    )
    values |= _file_values(manifest)
    for section in re.split(r"(?m)^(?=## )", _OF_TASKS.read_text(encoding="utf-8"))[1:]:
        language = re.findall(r"```(\w+)", section)[0]
        if language != "tsx" or (manifest["task"] == "embedding" and not values["data"]):
            prompt = _literal(prompts.get("", ""), language)
            yield Template(section.strip()).substitute(values, prompt=prompt)


def usage(manifest: Manifest) -> str:
    """Markdown, with an example for each platform whose stock package can load the model."""
    if "task" in manifest:
        return "\n\n".join(["# How to use it", *_task_usage(manifest)]) + "\n"
    rows = [("What", "Value"), ("---", "---"), *_facts(manifest)]
    sections = ["# How to use it", "\n".join(f"| {name} | {value} |" for name, value in rows)]
    if manifest["model_file"].endswith(".pte") and manifest.get("prompt"):
        sections += [
            "Feed the model exactly this format. The runner adds only the BOS tokens that it is "
            "asked for, and stops at the stop ids by itself. `runtime` in `manifest.json` lists "
            "every operator, and any vendor's library that the app must also ship.",
            *_examples(manifest),
        ]
    else:
        sections.append("`runtime` in `manifest.json` says what must load it.")
    return "\n\n".join(sections) + "\n"
