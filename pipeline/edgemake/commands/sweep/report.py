"""report.html: one file with the data, the page and plotly.js in it, so it needs no network."""

import base64
import dataclasses
import hashlib
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from edgemake.commands.sweep.results import Point, Swept, text_of
from edgemake.commands.sweep.table import (
    asked_for,
    methods,
    shown_metrics,
    speed_metric,
    tabulate,
    verdict,
)
from edgemake.errors import EdgemakeError, Problem
from edgemake.evaluate.metrics import SIZE, TIMED, Metric, parse_constraint

_PAGE = Path(__file__).with_name("page")


def plotly_file() -> Path:
    """The library as the plotly package carries it. That package itself is never imported."""
    package = importlib.util.find_spec("plotly")
    if package and package.origin:
        path = Path(package.origin).with_name("package_data") / "plotly.min.js"
        if path.is_file():
            return path
    raise EdgemakeError(Problem("the report needs plotly.js", "install the plotly package"))


def _drawn(point: Point, metrics: list[Metric]) -> dict[str, Any]:
    measures = {
        metric.name: {
            "value": point.metrics[metric.name],
            "margin": point.metrics.get(metric.error, 0),
            "text": metric.text(point.metrics),
        }
        for metric in metrics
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
        "answers": list(map(dataclasses.asdict, point.answers)),
        "lost": list(map(dataclasses.asdict, point.lost)),
        "lost_count": point.metrics.get("lost_examples"),
        "wrong": list(map(dataclasses.asdict, point.wrong)),
        "wrong_count": point.metrics.get("wrong_examples"),
        "measures": measures,
    }


def _axis(swept: Swept, metric: Metric) -> dict[str, Any]:
    constraints = filter(None, map(parse_constraint, swept.choice.where))
    limits = [
        {"at": each.limit, "text": str(each)} for each in constraints if each.metric == metric.name
    ]
    floats = {point.metrics.get(metric.of_float.name) for point in swept.points} - {None}
    return {
        "title": metric.title,
        "sign": 1 if metric.name in swept.lower_is_better or not metric.more_is_better else -1,
        "limits": limits,
        "float": floats.pop() if len(floats) == 1 else None,
    }


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render_report(swept: Swept) -> str:
    """Users' text enters only as JSON without a `<`, and the page shows it only as text."""
    metrics = shown_metrics(swept)
    qualities = [
        m for m in (*asked_for(swept), *metrics) if m in metrics and m not in (SIZE, *TIMED)
    ]
    data = {
        "name": swept.name,
        "verdict": verdict(swept),
        "axes": swept.axes,
        "choice": dataclasses.asdict(swept.choice),
        "metrics": {m.name: _axis(swept, m) for m in (*metrics, SIZE, speed_metric(swept))},
        "speed": speed_metric(swept).name,
        "qualities": list(dict.fromkeys(metric.name for metric in qualities)),
        "notes": [problem.message for problem in swept.problems],
        "methods": methods(swept),
        "points": [_drawn(point, metrics) for point in swept.points],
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
