"""What React Native ExecuTorch 0.10 asks of a model, beyond ExecuTorch's own text runner."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.formats.pte.outline import Outline
from edgemake.inspection.codes import Code, Failure
from edgemake.inspection.loading import Finding
from edgemake.inspection.package import Package
from edgemake.runtime.pte_runner import can_rewind
from edgemake.runtime.releases import newer_than, operator_needs
from edgemake.sources.records import read_record
from edgemake.tokenizer.for_apps import session_fault
from edgemake.tokenizer.load import load_tokenizer

_CONFIG = "tokenizer_config.json"
_BUNDLED = "1.2"  # at least: its npm package does not say which ExecuTorch it downloads


def _fits_a_pipeline(outline: Outline) -> bool:
    """Its pipelines go by a file's methods: a row for a text or for a picture, or a chat's."""
    if not (forward := outline.method("forward")):
        return outline.method("vision_encoder") is not None
    takes = [(each.dtype, len(each.shape)) for each in forward.inputs]
    gives_a_row = [len(each.shape) for each in forward.outputs] == [2]
    return gives_a_row and takes in ([("int64", 2)] * 2, [("float32", 4)])


def findings(package: Package, tokenizer: Path | None, task: str | None) -> Iterator[Finding]:
    if package.external:
        cause = "React Native's runner takes no .ptd, and the program's weights are in one"
        yield Failure(Code.NotFound, cause, "build with export.external_weights=false")
    if task and not _fits_a_pipeline(package.outline):
        message = f"no pipeline of React Native reads this file for {task}, so the app must call it"
        yield Problem(message, "use its loadModel and execute", severity="warning")
    if task:
        return
    if not package.outline.method("get_eos_ids"):
        message = "the program has no get_eos_ids, so React Native's legacy API will refuse it"
        yield Problem(message, "set metadata.eos_ids", severity="warning")
    used = {name for method in package.outline.methods for name in method.operators}
    for what, since in newer_than(_BUNDLED, operator_needs(used)).items():
        message = f"{what} needs ExecuTorch {since}, and React Native's may be as old as {_BUNDLED}"
        yield Problem(message, "name the app's own .apk as the runtime", severity="warning")
    if tokenizer is None:
        message = f"React Native's chat also needs {_CONFIG}, which was not checked"
        yield Problem(message, "inspect the artifact's folder", severity="note")
        return
    config = read_record(tokenizer.with_name(_CONFIG))
    if missing := [key for key in ("chat_template", "eos_token") if not config.get(key)]:
        cause = f"React Native's chat session is not created: {_CONFIG} has no {missing[0]}"
        yield Failure(None, cause, "build it with edgemake, from a tokenizer with a chat template")
        return
    with suppress(InputError):  # the text runner's findings name a tokenizer that cannot be read
        if fault := session_fault(load_tokenizer(tokenizer), can_rewind(package.outline)):
            fix = "feed the whole conversation at each turn, as the example in USAGE.md does"
            yield Problem(f"React Native's chat session {fault}", fix, severity="warning")
