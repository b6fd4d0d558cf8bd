"""How an app uses a language model, written from its manifest alone."""

from collections.abc import Iterator
from pathlib import Path
from string import Template

from edgemake.engine.disk import format_size
from edgemake.inspection.libraries import BACKEND_IDS, needed_libraries
from edgemake.inspection.profile import STOCK
from edgemake.tasks.common.usage import Manifest, by_language, code, linked, literal, table

_EXAMPLES = Path(__file__).with_name("usage.md")
_QUESTION, _OPENING = "Why is the sky blue?", "Once upon a time"


def _facts(manifest: Manifest) -> Iterator[tuple[str, str]]:
    prompt, ids = manifest.get("prompt") or {}, manifest["metadata"]
    yield "Files", ", ".join(map(code, manifest["outputs"]))
    if least := manifest["runtime"].get("min_executorch"):
        reasons = [what for what, since in manifest["runtime"]["needs"].items() if since == least]
        yield "Oldest ExecuTorch", ", for ".join([least, *reasons])
    for name, adapter in manifest.get("adapters", {}).items():
        yield (
            f"Adapter {name}",
            f"{code(adapter['model_file'])} in place of `model.pte`, with the same `model.ptd`",
        )
    yield "Memory to run it", f"about {format_size(manifest['memory_bytes'])}, estimated"
    yield "Context", f"{manifest['recipe']['export']['context_length']} tokens, the reply included"
    yield "Stop ids", code(list(ids["eos_ids"]))
    for kind, count in prompt.get("num_bos", {}).items():
        if count is not None:
            which = f" (id {ids['bos_id']})" if count else ""
            yield f"BOS tokens to add to a {kind} prompt", f"{count}{which}"
    for kind, text in prompt.get("formats", {}).items():
        yield f"Chat format, {kind}", code(text)
    for backend in BACKEND_IDS.keys() & manifest["runtime"].keys():
        yield f"For {backend}", code(manifest["runtime"][backend])
    if prompt.get("unicode_form"):
        yield "Normalize each prompt to", prompt["unicode_form"]


def _examples(manifest: Manifest) -> Iterator[str]:
    runtime, prompt = manifest["runtime"], manifest["prompt"]
    backends, chat = set(runtime["backends"]), prompt["formats"].get("user")
    libraries = needed_libraries(backends, runtime["operators"])
    android, ios, cmake = (linked(libraries, each) for each in ("android", "ios", "cmake"))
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
    for language, section in by_language(_EXAMPLES):
        if usable[language]:
            yield Template(section).substitute(values, prompt=literal(text, language))


def sections(manifest: Manifest) -> Iterator[str]:
    """With an example for each platform whose stock package can load the model."""
    yield table(_facts(manifest))
    if manifest["model_file"].endswith(".pte") and manifest.get("prompt"):
        yield (
            "Feed the model exactly this format. The runner adds only the BOS tokens that it is "
            "asked for, and stops at the stop ids by itself. `runtime` in `manifest.json` lists "
            "every operator, and any vendor's library that the app must also ship."
        )
        yield from _examples(manifest)
    else:
        yield "`runtime` in `manifest.json` says what must load it."
