"""Draws the benchmarks page's two charts from that page's tables: python benchmarks/chart.py"""

import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 340, 60, 505, 36, 292
_LABEL, _LINE = 130, 15  # the room that a point's label takes
_KLS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)
_OURS, _THEIRS = "#0072b2", "#d55e00"


def _column(title: str) -> dict[str, float]:
    """Each file's figure, from the first table of files that has a column of that title."""
    table = re.search(rf"^\| File \| (.*\| )?{title} \|.*\n(\|.*\n)+", PAGE.read_text(), re.M)
    head, _, *rows = ([c.strip() for c in row.split("|")] for row in table[0].splitlines())
    return {row[1]: float(row[head.index(title)]) for row in rows}


def _text(x: float, y: float, words: object, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {more}>{words}</text>'


def _chart(values: dict[str, float], ticks: range, title: str) -> str:
    def across(value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (value - ticks[0]) / (ticks[-1] - ticks[0])

    def down(kl: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * math.log(kl / _KLS[0], _KLS[-1] / _KLS[0])

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for kl in _KLS:
        parts.append(f'<path d="M{_LEFT} {down(kl):.0f}H{_RIGHT}" stroke="#e3e7ec"/>')
        parts.append(_text(_LEFT - 8, down(kl) + 4, kl, "end"))
    parts += [_text(across(tick), _BOTTOM + 18, tick) for tick in ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, title))
    parts.append(_text(8, 18, "KL from the float model (lower is better)", "start"))
    points = sorted((down(_column("KL")[name]), across(at), name) for name, at in values.items())
    labels = list[tuple[float, float]]()
    for y, x, name in points:
        colour = _THEIRS if name.startswith("llama.cpp") else _OURS
        label = re.sub(r"`|quant(\.method)?=", "", name)
        label = re.sub(r" quant.budget_mb=([\d.]+)", r", \1 MB", label)
        parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="{colour}"/>')
        side, anchor = (-9, "end") if x > _RIGHT - _LABEL else (9, "start")
        y = max([y, *(above + _LINE for left, above in labels if abs(x - left) < _LABEL)])
        labels.append((x, y))
        parts.append(_text(x + side, y + 4, label, anchor, f'fill="{colour}"'))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def charts() -> dict[Path, str]:
    speed = "Tokens a second in an empty context, with AVX-512 VNNI"
    return {
        PAGE.with_name("kl-size.svg"): _chart(_column("MB"), range(80, 141, 10), "Size, MB"),
        PAGE.with_name("kl-speed.svg"): _chart(
            _column("Decode after 0"), range(120, 221, 20), speed
        ),
    }


if __name__ == "__main__":
    for path, text in charts().items():
        path.write_text(text)
