"""report.html: one file with the data, the page and plotly.js in it, so it needs no network."""

import base64
import dataclasses
import hashlib
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from edgemake.commands.sweep.goal import parse_constraint
from edgemake.commands.sweep.metrics import KL, SIZE, SPEED, Metric
from edgemake.commands.sweep.results import Point, Swept, text_of
from edgemake.commands.sweep.table import methods, tabulate, verdict
from edgemake.errors import EdgemakeError, Problem

_PAGE = Path(__file__).with_name("page")


def plotly_file() -> Path:
    """The library as the plotly package carries it. That package itself is never imported."""
    package = importlib.util.find_spec("plotly")
    if package and package.origin:
        path = Path(package.origin).with_name("package_data") / "plotly.min.js"
        if path.is_file():
            return path
    raise EdgemakeError(Problem("the report needs plotly.js", "install the plotly package"))


def _drawn(point: Point) -> dict[str, Any]:
    measures = {
        name: {
            "value": point.metrics[metric.name],
            "margin": metric.margin(point.metrics),
            "text": metric.text(point.metrics),
        }
        for name, metric in (("size", SIZE), ("kl", KL), ("speed", SPEED))
        if metric.name in point.metrics
    }
    return {
        "number": point.number,
        "label": point.label,
        "values": [text_of(value) for value in point.values.values()],
        "status": point.status,
        "front": point.front,
        "excluded": bool(point.excluded),
        "prompt": point.prompt,
        "sample": point.sample,
        "sensitivity": list(point.sensitivity.items()),
        **measures,
    }


def _limits(swept: Swept, metric: Metric) -> list[float]:
    constraints = filter(None, map(parse_constraint, swept.choice.where))
    return [each.limit for each in constraints if each.metric == metric.name]


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render_report(swept: Swept) -> str:
    """Users' text enters only as JSON without a `<`, and the page shows it only as text."""
    data = {
        "name": swept.name,
        "verdict": verdict(swept),
        "axes": swept.axes,
        "choice": dataclasses.asdict(swept.choice),
        "limits": {"size": _limits(swept, SIZE), "speed": _limits(swept, SPEED)},
        "notes": [problem.message for problem in swept.problems],
        "methods": methods(swept),
        "points": [_drawn(point) for point in swept.points],
        "table": dataclasses.asdict(tabulate(swept)),
    }
    library = re.sub(r"<(?=/script|!--)", r"\\x3c", plotly_file().read_text(encoding="utf-8"))
    script = (_PAGE / "report.js").read_text(encoding="utf-8")
    parts = {
        "HASHES": f"{_hash(library)} {_hash(script)}",
        "STYLE": (_PAGE / "report.css").read_text(encoding="utf-8"),
        "DATA": json.dumps(data).replace("<", "\\u003c"),
        "LIBRARY": library,
        "SCRIPT": script,
    }
    template = (_PAGE / "report.html").read_text(encoding="utf-8")
    return re.sub(r"@([A-Z]+)@", lambda match: parts[match[1]], template)
