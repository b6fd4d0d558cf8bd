"""What a file is, by its first bytes."""

import re
from pathlib import Path
from typing import Literal

from edgemake.errors import refuse

_ORIGINAL = "set source.uri to the safetensors or torch.save checkpoint that it was made from"
_DOWNLOAD = "download the file itself, or name its repository as hf://OWNER/NAME"
_UNPACK = "unpack it, and name the folder"
_IMPOSTORS = (
    (
        rb"version https://(git-lfs|hawser)",
        "a Git LFS pointer, not the file that it points to",
        "run `git lfs install && git lfs pull` in its repository",
    ),
    (
        rb"(\.\./)*(\.git)?/annex/objects/",
        "a git-annex pointer, not the file that it points to",
        "run `git annex get` on it",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|\?xml|!--)",
        "an HTML or XML page, such as a login or error page, saved in the file's place",
        _DOWNLOAD + "; a Hugging Face link needs /resolve/ where a page's has /blob/",
    ),
    (rb"GGUF", "a GGUF file, llama.cpp's finished format", _ORIGINAL),
    (rb"tjgg|lmgg|fmgg", "a GGML file, llama.cpp's old finished format", _ORIGINAL),
    (rb"....ET\d\d", "an ExecuTorch program (.pte), which is the result of a build", _ORIGINAL),
    (rb"....FT\d\d", "the weights of an ExecuTorch program (.ptd)", _ORIGINAL),
    (rb"....TFL3", "a LiteRT model", _ORIGINAL),
    (rb"\x08.\x12\x07pytorch", "an ONNX model", _ORIGINAL),
    (rb"\x89HDF", "an HDF5 file, as Keras writes", "convert it to safetensors"),
    (rb"\x1f\x8b\x08|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!", "compressed", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (
        rb"\x00{512}",
        "blank: it starts with zeros",
        "wait for its download to end, or copy it again",
    ),
)


def read_head(name: str, path: Path) -> bytes:
    """A file's first bytes. Raises if they show it to be something that no build can use."""
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise refuse(f"{name} is empty", "download or save it again")
    for pattern, what, fix in _IMPOSTORS:
        if re.match(pattern, head, re.DOTALL):
            raise refuse(f"{name} is {what}", fix)
    return head


def container(head: bytes) -> Literal["safetensors", "zip", "pickle", "json"] | None:
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if re.match(rb"....\x00{4}\{", head, re.DOTALL):
        return "safetensors"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if re.match(rb'(\xef\xbb\xbf|\xff\xfe)?[\s\x00]*\{[\s\x00]*["}]', head):
        return "json"
    return None


def excerpt(head: bytes) -> str:
    """The start of a file that nothing recognises, for a message."""
    text = head[:80].decode("ascii", "replace")
    if re.fullmatch(r"[ -~\s]+", text):
        return f"It starts with the text {text!r}."
    return f"It starts with the bytes {head[:16].hex(' ')}."
