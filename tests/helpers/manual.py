"""Reads the code blocks of the manual's pages, and does what they say.

A comment on the line before a block tells how:

    <!-- not run: WHY -->    it cannot run in a test
    <!-- slow: WHY -->       it runs only on the real models
    <!-- exit status N -->   its commands end with that status
    <!-- file: PATH -->      it is a file's text, as is a block whose first line is `# PATH`

A `text` block shows what the block before it prints on the real model, with … for what is left out.
"""

import io
import logging
import os
import re
import shlex
import subprocess
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
from click.testing import CliRunner

from edgemake.cli.main import main

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.M | re.S)
_COMMAND = re.compile(r"^.*<<'END'\n(?s:.*?)^END$|^(?:.*\\\n)*.+$", re.M)

_MEASURED = r"(?<![\w.])-?\d+\.\d+(?![\w.]| [kM]B)"


@dataclass(frozen=True)
class Block:
    line: int
    mark: str
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"file: (\S+)", self.mark) or re.match(r"# (\S+\.(yaml|py))\n", self.text)
        return named and named[1]

    @property
    def commands(self):
        return _COMMAND.findall(self.text) if self.language == "sh" else []

    @property
    def runs(self):
        return not self.mark.startswith("not run: ")


def blocks(page):
    text = page.read_text()
    return [
        Block(text.count("\n", 0, each.start(2)) + 1, each[1] or "", each[2], each[3])
        for each in _BLOCK.finditer(text)
    ]


def _unpadded(line):
    """Tables and numpy pad their figures with spaces."""
    return " ".join(line.split()).replace(" ]", "]")


def _is_shown_as(line, shown):
    """Sizes are exact. Other figures were measured, and may differ by a fifth on another CPU."""
    pieces = re.split(f"(…|{_MEASURED})", _unpadded(shown))
    pieces[::2] = map(re.escape, pieces[::2])
    figures = [float(piece) for piece in pieces[1::2] if piece != "…"]
    pieces[1::2] = (".*" if piece == "…" else f"({_MEASURED})" for piece in pieces[1::2])
    found = re.fullmatch("".join(pieces), _unpadded(line))
    return found and [*map(float, found.groups())] == pytest.approx(figures, rel=0.2, abs=0.002)


def not_printed(shown, printed):
    """The lines of a `text` block that the output lacks. Stages end in any order, so lines may."""
    lines = printed.splitlines()
    wanted = filter(str.strip, shown.splitlines())
    return [each for each in wanted if not any(_is_shown_as(line, each) for line in lines)]


def outdated(page, printed):
    """The page's lines of output that its commands did not print. `printed` is `follow`'s."""
    return [
        f"{page.name}:{shown.line}: {line}"
        for block, shown in pairwise(blocks(page))
        if shown.language == "text" and block.line in printed
        for line in not_printed(shown.text, printed[block.line])
    ]


def words_of(command):
    return shlex.split(command.replace("\\\n", ""), comments=True)


def _run(command):
    """Builds run in this process, whose workers have torch imported already."""
    words = [] if re.search(r"\$| [|&>]|<<", command) else words_of(command)
    if words[:1] == ["cd"]:
        os.chdir(words[1])
        return 0, ""
    if words[:1] == ["edgemake"] and words[1] not in ("run", "chat"):
        environment = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        done = CliRunner(env=environment).invoke(main, words[1:], catch_exceptions=False)
        logging.disable(logging.NOTSET)
        logging.captureWarnings(False)
        return done.exit_code, done.output
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", command], text=True, **streams)
    return done.returncode, done.stdout


def follow(chosen, folder):
    """Does the blocks in order, as one reader in one terminal. Gives what each printed."""
    printed, names = {}, {}
    with chdir(folder):
        for block in chosen:
            said = io.StringIO()
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text)
            elif block.language == "python":
                with redirect_stdout(said):
                    exec(block.text, names)
            wanted = re.fullmatch(r"exit status (\d)", block.mark)
            for command in block.commands:
                status, output = _run(command)
                failure = f"line {block.line}: {command}\n{output}"
                assert status == (int(wanted[1]) if wanted else 0), failure
                assert "Traceback" not in output, failure
                said.write(output)
            printed[block.line] = said.getvalue()
    return printed
