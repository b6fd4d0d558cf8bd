"""What a file is, when it is not the model that it was given as."""

from pathlib import Path

from edgemake.errors import InputError, Problem
from edgemake.formats import sniff
from edgemake.formats.flat.header import looks_flat
from edgemake.formats.flat.tokenizer import looks_like_tokenizer
from edgemake.formats.pte.data_file import is_data_file

NATIVE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"!<arch>\n")
_BUILD = "build it into one: edgemake build source.uri=PATH"
_PROFILE = "name the model first, and this as --runtime"
_TOKENIZER = "name the model first, and this as --tokenizer"


def describe_other(path: Path) -> Problem:
    """For a file that does not start as a .pte does."""

    def problem(what: str, fix: str, detail: str | None = None) -> Problem:
        return Problem(
            f"{path.name} is {what}, not an ExecuTorch program", fix, detail, where=where
        )

    where = str(path)
    with path.open("rb") as file:
        head = file.read(512)
    if is_data_file(head):
        return problem("the weights of a program (.ptd)", "name the .pte that goes with it")
    if head and looks_flat(path):
        return problem("a llama2.c or llama2.rs model", "build the model with backend=xnnpack")
    try:
        sniff.read_head(path.name, path)
    except InputError as error:
        found = error.problems[0]
        is_model = "source.uri" in (found.fix or "")
        fix = "build a .pte from the checkpoint that it was made from" if is_model else found.fix
        return Problem(found.message, fix, where=where)
    container = sniff.container(head)
    if head.startswith(NATIVE_CODE) or path.suffix in (".aar", ".apk", ".aab"):
        return problem("an app or a library", _PROFILE)
    if container == "safetensors":
        return problem("a safetensors checkpoint", _BUILD)
    if container == "pickle" or (container == "zip" and b"data.pkl" in head):
        return problem("a PyTorch checkpoint", _BUILD)
    if container == "zip":
        return problem("a zip archive", "unpack it, and name the model inside")
    if "token" in path.name.lower() or looks_like_tokenizer(path):
        return problem("a tokenizer", _TOKENIZER)
    what = "a JSON file" if container == "json" else "of no kind that edgemake knows"
    return problem(what, "name a .pte, a .ptd, a .bin or an artifact's folder", sniff.excerpt(head))
