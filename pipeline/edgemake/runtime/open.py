"""The one way to drive a language model, whatever file it is in, and the runner for each file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from edgemake.errors import EdgemakeError, Problem
from edgemake.formats.pte.outline import HEAD_BYTES, is_program, read_outline
from edgemake.graph.spec import Floats
from edgemake.runtime.native import native_output
from edgemake.runtime.signature import read_signature
from edgemake.runtime.vendor_libraries import EXTRAS, missing_extra

_EMULATED, _IN_EVERY_WHEEL = "QnnBackend", "XnnpackBackend"


class Runner(Protocol):
    @property
    def context_length(self) -> int: ...

    @property
    def rewinds(self) -> bool:
        """Whether its state can go back. If not, `feed` at an earlier position starts from 0."""
        ...

    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Floats:
        """Logits after `tokens`, which start at `position`: [1, vocab], or [len, vocab] if `every`.

        Any number of tokens may be given. Position 0 starts a new text; any other must follow
        tokens fed before.
        """
        ...


def is_pte(path: Path) -> bool:
    """Whether the file is an ExecuTorch program, or is named as one."""
    with path.open("rb") as file:
        return is_program(file.read(HEAD_BYTES)) or path.suffix == ".pte"


def find_model(files: Mapping[str, Path]) -> Path:
    """The model among a link stage's files."""
    return files.get("model.pte") or files["model.bin"]


def open_runner(
    path: Path, constants: Mapping[str, Any] | None = None, *, threads: int | None = None
) -> Runner:
    """A .pte of any language model's signature, or a llama2.c or llama2.rs .bin.

    `constants` are what a .bin cannot say about itself; None takes its own runner's. `threads`
    resizes ExecuTorch's one thread pool, so give it only when no other program is loaded.
    """
    if is_pte(path):
        from edgemake.runtime.pte_runner import PteRunner

        return PteRunner(path, threads)
    from edgemake.runtime.bin_runner import BinRunner

    return BinRunner(path, constants, threads=threads)


def describe_runner(runner: Runner) -> str:
    """What computes this runner's logits, for the label on a figure."""
    backends = getattr(runner, "backends", None)
    if backends is None:
        return "edgemake's numpy reader of the .bin, not its C or Rust runner"
    return describe_runtime(backends)


def describe_runtime(backends: Sequence[str]) -> str:
    """What runs a .pte with these delegates."""
    if _EMULATED in backends:
        return "the ExecuTorch runtime on Qualcomm's x86 HTP emulator"
    return "the ExecuTorch runtime on this machine"


def why_unrunnable(backends: Sequence[str]) -> str | None:
    """Why this machine cannot run a program with these delegates. It may load the runtime."""
    if set(backends) <= {_IN_EVERY_WHEEL}:
        return None
    for name, extra in EXTRAS.items():
        if name in backends and (problems := missing_extra(extra)):
            return problems[0].message
    from edgemake.runtime import pte_runner

    missing = pte_runner.missing_backends(backends)
    return f"this machine's runtime has no {' or '.join(missing)}" if missing else None


def why_untimed(path: Path) -> str | None:
    """Why this machine cannot give a speed for the file, if so."""
    if not is_pte(path):
        return None
    outline = read_outline(path)
    if count := read_signature(outline, path).predicts_only_after:
        return f"it cannot continue a prompt of fewer than {count} tokens"
    return why_runtime_untimed(outline.backends)


def why_runtime_untimed(backends: Sequence[str]) -> str | None:
    if _EMULATED in backends:
        return "an emulator's speed says nothing of the NPU's"
    return why_unrunnable(backends)


def _cannot_run(path: Path, printed: str) -> Problem:
    fix = "check that the inputs are in range, or run `edgemake explain` with this error's text"
    detail = "\n".join(printed.strip().splitlines()[-6:])
    return Problem(f"ExecuTorch cannot run {path.name}", fix, detail, where=str(path))


@contextmanager
def running(path: Path) -> Iterator[None]:
    """Hide what the runtime prints, unless it fails: then that is the error's detail."""
    try:
        with native_output(last_words=lambda printed: str(_cannot_run(path, printed))):
            yield
    except RuntimeError as error:
        printed = "".join([*getattr(error, "__notes__", ()), str(error)])
        raise EdgemakeError(_cannot_run(path, printed)) from error
