import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from edgemake.cli.output import print_problems, prints, short_path
from edgemake.engine.disk import format_size
from edgemake.formats.pte.data_file import DataFile
from edgemake.inspection import report
from edgemake.inspection.codes import title
from edgemake.inspection.flat_file import describe
from edgemake.inspection.profile_file import NAMES
from edgemake.inspection.verdict import Verdict

_MOST_LINES = 24


def echo(line: str) -> None:
    """Names come from the file, so they must not reach the terminal as control codes."""
    click.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:2000].rstrip()))


def _rows(label: str, lines: Iterable[str]) -> None:
    lines = list(lines)
    if len(lines) > _MOST_LINES + 1:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more; --json lists all"]
    for number, line in enumerate(lines):
        echo(f"  {'' if number else label:<10} {line}")


def _pairs(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        is_words = isinstance(value, list) and value and all(isinstance(v, str) for v in value)
        text = " or ".join(value) if is_words else value
        yield f"{key} {text if isinstance(text, str) else json.dumps(text)}".rstrip()


def _show_method(method: report.MethodReport) -> None:
    click.echo()
    echo(f"{method.name}, with {'dynamic' if method.dynamic else 'static'} shapes")
    _rows("takes", map(str, method.inputs))
    _rows("returns", map(str, method.outputs))
    groups = [
        ", ".join([f"{g.count} × {g.backend}", format_size(g.bytes), *_pairs(g.settings)])
        for g in method.delegates
    ]
    _rows("delegates", groups or ["none"])
    calls = [f"{count} × {name}" for name, count in method.cpu_operators.items()]
    _rows("on the CPU", calls or ["nothing outside the delegates"])


def _show_program(path: Path, program: report.ProgramReport, data: DataFile | None) -> None:
    echo(f"{short_path(path)}: an ExecuTorch program of {format_size(program.file_bytes)}")
    kinds = sorted(program.bytes_by_kind.items(), key=lambda item: -item[1])
    _rows("bytes", [", ".join(f"{kind} {format_size(size)}" for kind, size in kinds)])
    if program.external_bytes or data:
        where = data.path.name if data else "a .ptd"
        _rows("weights", [f"{format_size(program.external_bytes)} more, from {where}"])
    memory = f"at least {format_size(program.memory_bytes)}: the weights, and "
    _rows("memory", [f"{memory}{format_size(program.planned_bytes)} for activations and state"])
    _rows("metadata", _pairs(program.metadata))
    links = [
        f"{purpose}: {each.cmake}; Android {each.android or '-'}; iOS {each.ios or '-'}"
        if each.cmake
        else f"{purpose}: in none of ExecuTorch's libraries"
        for purpose, each in program.libraries.items()
    ]
    _rows("link", links)
    _rows("ship", filter(None, [", ".join(program.vendor_libraries)]))
    for method in program.methods[:_MOST_LINES]:
        _show_method(method)
    if len(program.methods) > _MOST_LINES:
        echo(f"and {len(program.methods) - _MOST_LINES:,} more methods; --json lists all")


def _show_data(data: DataFile) -> None:
    size = format_size(data.file_bytes)
    echo(f"{short_path(data.path)}: the weights of an ExecuTorch program (.ptd), {size}")
    entries = sorted(data.entries.items(), key=lambda item: -item[1].size)
    lines = (f"{key}: {e.tensor or 'bytes'}, {format_size(e.size)}" for key, e in entries)
    _rows("entries", lines)


def _show_verdict(verdict: Verdict) -> None:
    outcome = "will load" if verdict.loads else "will not load"
    if verdict.loads and verdict.failures:
        outcome = "will load, but not generate,"
    code = "" if verdict.code is None else f": error {title(verdict.code)}"
    echo(f"It {outcome} on {verdict.runtime}{code}")
    for number, failure in enumerate(verdict.failures[:_MOST_LINES]):
        _rows("then" if number else "cause", [str(failure) if number else failure.cause])
        _rows("log", filter(None, [failure.log]))
        _rows("fix", [failure.fix])
    for warning in verdict.warnings:
        _rows("warning", ["; ".join(filter(None, (warning.message, warning.fix)))])
    _rows("profile", [verdict.basis])
    _rows("tokenizer", [str(short_path(verdict.tokenizer)) if verdict.tokenizer else "not checked"])


def _show(found: report.Inspection) -> None:
    if found.flat:
        click.echo(describe(found.flat))
    elif found.program:
        _show_program(found.path, found.program, found.data)
    elif found.data:
        _show_data(found.data)
    if found.verdict:
        click.echo("\n" * bool(found.program), nl=False)
        _show_verdict(found.verdict)
    print_problems(found.problems)


def runtime_options(function: Callable[..., None]) -> Callable[..., None]:
    """What the app has beside the model."""
    profiles = f"{', '.join(NAMES)}, or the path of a YAML profile, an .aar, an .apk or a .so."
    for name, metavar, text in (
        (
            "--data",
            "FILE",
            "The .ptd file with the model's weights. [default: the .ptd beside the model]",
        ),
        ("--tokenizer", "FILE", "The tokenizer that the app gives to the text runner."),
        ("--runtime", "PROFILE", f"Check that the file loads in this runtime: {profiles}"),
    ):
        function = click.option(name, metavar=metavar, help=text)(function)
    return function


@click.command("inspect")
@click.argument("file")
@runtime_options
@prints(_show)
def command(file: str, **app: str | None) -> report.Inspection:
    """Show what a model file holds, what an app must link for it, and whether it will load.

    FILE is a .pte, a .ptd, a .bin, or an artifact's folder or name.
    """
    return report.inspect(file, **app)
