"""The model card of a release, written from its record."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from edgemake.commands.release.registry import by_target
from edgemake.evaluate.metrics import METRICS, metric_named, of_own_task
from edgemake.tasks import usage_text

SIGNATURE = "Built with edgemake."


def _text(value: Any) -> str:
    """`value` as Markdown that shows it literally."""
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text)


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [head, ["---"] * len(head), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _block(value: Any) -> str:
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}yaml\n{text}{fence}"


def _verification(verified: Mapping[str, Any]) -> str:
    ran_on = verified["ran_on"]
    first = (
        f"Run on {_text(ran_on)}." if ran_on else "**This file was not run before its release.**"
    )
    kinds = (("checks", "Checked"), ("not_checked", "Not checked"), ("warnings", "Warning"))
    items = [f"- {title}: {_text(line)}" for key, title in kinds for line in verified[key]]
    return "\n\n".join([first, "\n".join(items)])


def _metrics(metrics: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """The figures beside the float model's, then what they were measured on."""
    names = [each.name for each in (*of_own_task(metrics), *METRICS.values())]
    figures = [metric_named(name) for name in dict.fromkeys(names) if name in metrics]
    rows = [(each.name, each.text(metrics), each.of_float.text(metrics)) for each in figures]
    told = {n for each in figures for m in (each, each.of_float) for n in (m.name, m.error)}
    text = settings.get("text") or "edgemake's bundled one"
    notes = {
        "text": "scored_tokens" in metrics and ("a short probe" if "probe" in metrics else text),
        "examples file": settings.get("examples"),
    }
    notes = {name: value for name, value in notes.items() if value}
    notes |= {
        k: v for k, v in metrics.items() if k not in {*told, "lower_is_better", "adapters", "probe"}
    }
    table = _table(("Metric", "Value ± one standard error", "Float model"), rows)
    items = "\n".join(f"- {_text(name)}: {_text(value)}" for name, value in notes.items())
    return f"{table}\n\n{items}".rstrip()


def model_card(record: Mapping[str, Any]) -> str:
    """With targets, one after another."""
    return "\n".join(_card(part, target) for target, part in by_target(record).items())


def _card(record: Mapping[str, Any], target: str) -> str:
    option, suffix = (f" --target {target}", f": {_text(target)}") if target else ("", "")
    manifest, title = record["manifest"], f"{record['name']}@{record['version']}"
    recipe, source = manifest["recipe"], manifest["recipe"]["source"]
    summary = [
        ("Checkpoint", " at ".join(filter(None, (source["uri"], source["revision"])))),
        *([("Adapter, merged", source["adapter"])] if source.get("adapter") else []),
        *((f"Adapter {name}", uri) for name, uri in (source.get("adapters") or {}).items()),
        ("Backend", recipe["backend"]["name"]),
        ("Quantization", recipe["quant"]["scheme"]),
        ("Context length", recipe["export"]["context_length"]),
    ]
    files = ((name, file["bytes"], file["sha256"]) for name, file in record["files"].items())
    sections = [
        f"# {_text(record['name'])} {record['version']}{suffix}",
        f"{SIGNATURE} The checkpoint's licence and limitations apply to this file too.",
        _table(("Property", "Value"), summary),
        f"```sh\nedgemake get {title}{option}\nedgemake reproduce {title}\n```",
        "## Files",
        _table(("File", "Bytes", "SHA-256"), files),
        "## Metrics",
        _metrics(record["metrics"], recipe["eval"]),
        *(
            f"### {_text(name)}.pte, with model.ptd\n\n{_metrics(metrics, recipe['eval'])}"
            for name, metrics in record["metrics"].get("adapters", {}).items()
        ),
        re.sub(r"(?m)^#+ ", r"#\g<0>", usage_text(record["manifest"]).rstrip()),
        "## Verification",
        _verification(manifest["verified"]),
        *(
            f"### {_text(each['model_file'])}\n\n{_verification(each['verified'])}"
            for each in manifest.get("adapters", {}).values()
        ),
        "## What the runtime must provide",
        _block(manifest["runtime"]),
        "## Toolchain",
        _table(("Package", "Version"), record["toolchain"].items()),
        "## Recipe",
        _block(recipe),
    ]
    return "\n\n".join(sections) + "\n"


def file_cells(file: Mapping[str, Any]) -> str:
    """As they stand in the card's table of files."""
    return f"| {file['bytes']} | {file['sha256']} |"


def checksums(record: Mapping[str, Any]) -> str:
    """In the form that `sha256sum --check` reads."""
    return "".join(f"{file['sha256']}  {name}\n" for name, file in record["files"].items())
