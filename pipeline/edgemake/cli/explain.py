import os
import sys
from pathlib import Path

import click

from edgemake.cli.inspect import echo, runtime_options
from edgemake.cli.output import prints
from edgemake.errors import refuse
from edgemake.inspection.codes import Code, title
from edgemake.inspection.explanation import Explanation, explain
from edgemake.recipe.project import find_root
from edgemake.text import decode


def _show(found: Explanation) -> None:
    is_list = len(found.codes) == len(Code)
    for meaning in found.codes:
        echo(f"{title(meaning.code)}: {meaning.meaning}")
        for reason in () if is_list else meaning.reasons:
            echo(f"  {'cause' if reason.certain else 'maybe'}: {reason.cause}")
            if reason.evidence:
                echo(f"    {reason.evidence}")
            echo(f"    fix: {reason.fix}")
        for cause in () if is_list else meaning.ruled_out:
            echo(f"  ruled out by the file: {cause}")
    for note in found.notes:
        echo(f"note: {note}")


def _is_model(word: str) -> bool:
    # os.path, because a pasted log is too long a name for pathlib.
    named = os.path.isdir(find_root() / "artifacts" / word)  # noqa: PTH112
    return word.endswith((".pte", ".ptd", ".bin")) or os.path.exists(word) or named  # noqa: PTH110


def _read_log(word: str) -> str:
    if word == "-":
        raw = sys.stdin.buffer.read()
    elif not word.isalnum() and os.path.isfile(word):  # noqa: PTH113
        raw = Path(word).read_bytes()
    elif word.endswith((".txt", ".log")) and " " not in word:
        raise refuse(f"there is no log at {word}", "correct the path")
    else:
        return word
    return decode(raw, "replace")


@click.command("explain")
@click.argument("words", nargs=-1, metavar="[CODE] [FILE]")
@runtime_options
@prints(_show)
def command(words: tuple[str, ...], **app: str | None) -> Explanation:
    """Give the likely causes of an ExecuTorch error code.

    CODE is a code such as 32, 0x20 or NotFound, or a log: pasted, in a file, or - for standard
    input. Give the model as FILE to narrow down the causes. Without CODE, all codes are listed.
    """
    file, text = None, words
    if words and words[0].endswith(".pte") and " " not in words[0]:
        file, text = words[0], words[1:]
    elif len(words) > 1 and (_is_model(words[-1]) or len(words) == 2 and words[0].isdigit()):
        file, text = words[-1], words[:-1]
    if file and not text:
        raise refuse("no error code is given", f"give one, or try: edgemake inspect {file}")
    code = _read_log(text[0]) if len(text) == 1 else " ".join(text) if text else None
    return explain(code, file, **app)
