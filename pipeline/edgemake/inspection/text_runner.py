"""What ExecuTorch's text runner, and React Native above it, make of a program and a tokenizer."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgemake.errors import InputError, Problem, refuse
from edgemake.formats.discover import TOKENIZERS
from edgemake.formats.pte.outline import Outline
from edgemake.inspection.codes import Code, Failure
from edgemake.inspection.loading import Finding
from edgemake.inspection.package import Package
from edgemake.runtime.pte_runner import can_rewind
from edgemake.runtime.releases import newer_than, operator_needs
from edgemake.runtime.signature import Signature, read_signature
from edgemake.sources.records import read_record
from edgemake.tokenizer import vocabularies
from edgemake.tokenizer.for_apps import session_fault
from edgemake.tokenizer.info import read_tokenizer
from edgemake.tokenizer.load import load_tokenizer

_OWN = "give the app this model's own tokenizer, from the artifact's folder"
_NOT_CREATED = "the text runner is not created"
_CONFIG = "tokenizer_config.json"
_BUNDLED = "1.2"  # at least: its npm package does not say which ExecuTorch it downloads


@dataclass(frozen=True)
class _Vocabulary:
    size: int
    plain_size: int
    special: frozenset[int] | None


def find_tokenizer(given: Path) -> Path:
    """The file itself, or the one in a folder."""
    found = next((given / name for name in TOKENIZERS if (given / name).is_file()), given)
    if not found.is_file():
        fix = "name a tokenizer.json, tokenizer.model or tokenizer.bin"
        raise refuse(f"there is no tokenizer at {given}", fix)
    return found


def _converted_size(path: Path) -> int | None:
    """ExecuTorch's own tokenizer.bin starts with the size, BOS, EOS and the longest token."""
    with path.open("rb") as file:
        size, bos, eos, longest, first = struct.unpack("<4i4xi", file.read(24).ljust(24, b"\xff"))
    fits = 256 < size < path.stat().st_size / 8 and max(bos, eos) < size and min(bos, eos) >= -1
    return size if fits and 0 < first <= longest <= 4096 else None


def _read_vocabulary(path: Path) -> _Vocabulary | Failure:
    def unread(cause: str, fix: str = _OWN) -> Failure:
        return Failure(Code.InvalidState, f"{_NOT_CREATED}: {cause}", fix)

    if size := _converted_size(path):
        return _Vocabulary(size, size, None)
    try:
        info = read_tokenizer({f"tokenizer/{path.name}": path})
    except InputError as error:
        return unread(error.problems[0].message.replace(f"tokenizer/{path.name}", path.name))
    if info is None:
        return unread(f"{path.name} has no vocabulary")
    if info.kind == "llama2c":
        cause = f"{path.name} is llama2.c's, and ExecuTorch's tokenizer.bin has another header"
        return Failure(None, f"the runner would misread it: {cause}", _OWN)
    if info.kind == "huggingface":
        document = vocabularies.read_document(path.name, path, merges=False)
        steps = vocabularies.steps(document.get("pre_tokenizer"))
        if any(step.get("type") == "Metaspace" for step in steps):
            fix = "use the tokenizer.json that `edgemake build` writes, or the tokenizer.model"
            return unread(f"{path.name} uses Metaspace, which the runner lacks", fix)
    return _Vocabulary(info.size, info.plain_size, frozenset(info.special))


def runner_findings(package: Package, tokenizer: Path) -> Iterator[Finding]:
    vocabulary, metadata = _read_vocabulary(tokenizer), package.outline.metadata
    if isinstance(vocabulary, Failure):
        yield vocabulary
    if not package.outline.method("get_max_seq_len"):
        yield Failure(
            Code.InvalidState,
            f"{_NOT_CREATED}: the program has no get_max_seq_len",
            "export it with that constant method",
            log="Required metadata method get_max_seq_len not found in model",
        )
    if not package.outline.method("forward") and package.outline.method("prefill"):
        yield Problem("its prefill and decode methods are not checked", severity="warning")
        return
    try:
        signature = read_signature(package.outline, package.path)
    except InputError as error:
        if detail := error.problems[0].detail:
            cause = f"the text runner cannot call it. {detail}"
            fix = "run it with its own exporter's runner, or build it with edgemake"
            when = "generate" if package.outline.method("forward") else "load"
            yield Failure(Code.InvalidArgument, cause, fix, when)
        return
    yield from _calls(signature, metadata)
    if isinstance(vocabulary, _Vocabulary):
        yield from _fit(vocabulary, tokenizer.name, signature.vocab_size, package)


def _calls(signature: Signature, metadata: dict[str, object]) -> Iterator[Failure]:
    """The runner chooses what to send by the metadata, not by what `forward` takes."""
    if (cached := bool(metadata.get("use_kv_cache", True))) != signature.kv_cache:
        cause = (
            f"use_kv_cache is {str(cached).lower()} to the runner, but forward takes "
            f"{'no' if cached else 'a'} position, so the text would be wrong"
        )
        fix = f"export it with a method use_kv_cache that returns {str(not cached).lower()}"
        yield Failure(None, cause, fix, "generate")
    elif not signature.dynamic and (
        signature.chunk > 1 or metadata.get("enable_dynamic_shape") or not cached
    ):
        yield Failure(
            Code.NotSupported,
            f"forward takes exactly {signature.chunk} token{'s' * (signature.chunk > 1)} a call, "
            "and the runner will send another number",
            "export it with dynamic shapes, or for one token with enable_dynamic_shape false",
            "generate",
            "Attempted to resize a static tensor.",
        )


def _fit(vocabulary: _Vocabulary, name: str, rows: int, package: Package) -> Iterator[Finding]:
    sizes = f"{name} has {vocabulary.size:,} tokens and the model {rows:,}"
    if vocabulary.plain_size > rows:
        cause = f"{sizes}, so a prompt's ids can lie outside the embedding"
        if any(op.startswith("quantized_decomposed::embedding") for op in package.operators):
            yield Failure(None, f"{cause}, whose kernel then aborts the app", _OWN, "generate")
        else:
            yield Failure(Code.InvalidArgument, cause, _OWN, "generate")
    elif vocabulary.size < 0.9 * rows - 128:  # exporters pad a vocabulary, but only a little
        yield Failure(None, f"{sizes}, so the text would be gibberish", _OWN, "generate")
    elif vocabulary.size > rows:
        message = f"{sizes}: a prompt with one of the last added tokens would fail"
        yield Problem(message, severity="warning")
    stated = package.outline.metadata.get("get_eos_ids")
    ends = [n for n in (stated if isinstance(stated, list) else [stated]) if isinstance(n, int)]
    if ends and vocabulary.special and vocabulary.special.isdisjoint(ends):
        message = f"get_eos_ids is {ends}, not a special token of {name}, so a reply may never stop"
        yield Problem(message, "set metadata.eos_ids to the tokenizer's", severity="warning")


def _fits_a_pipeline(outline: Outline) -> bool:
    """Its pipelines go by a file's methods: a row for a text or for a picture, or a chat's."""
    if not (forward := outline.method("forward")):
        return outline.method("vision_encoder") is not None
    takes = [(each.dtype, len(each.shape)) for each in forward.inputs]
    gives_a_row = [len(each.shape) for each in forward.outputs] == [2]
    return gives_a_row and takes in ([("int64", 2)] * 2, [("float32", 4)])


def react_native_findings(
    package: Package, tokenizer: Path | None, task: str | None
) -> Iterator[Finding]:
    """What React Native ExecuTorch 0.10 asks of a model, beyond ExecuTorch's own text runner."""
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
