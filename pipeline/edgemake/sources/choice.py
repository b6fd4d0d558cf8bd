"""Which files of a folder each source key takes."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from edgemake.formats.discover import CONFIGS, TOKENIZER_EXTRAS, TOKENIZERS, select_files
from edgemake.sources.address import Address

_PARAMS = (*CONFIGS, "generation_config.json")
_TOKENIZER = (*TOKENIZERS, "*.tiktoken")
_IN_FOLDER = {
    "params": _PARAMS,
    "tokenizer": _TOKENIZER + TOKENIZER_EXTRAS,
    "adapter": ("adapter_config.json", "adapter_model.*"),
}
_BESIDE_FILE = {
    "uri": (*_PARAMS, "quant*_config.json", "adapter_config.json", *_TOKENIZER, *TOKENIZER_EXTRAS),
    "params": (),
    "tokenizer": TOKENIZER_EXTRAS,
    "adapter": ("adapter_config.json",),
}
_SHARD_NUMBER = re.compile(r"(?<=-)\d+(?=-of-\d+\.)|(?<=^consolidated\.)\d+(?=\.)")


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def from_folder(address: Address, names: Sequence[str]) -> list[str]:
    """The files that a key takes when it names a folder holding `names`."""
    if address.role == "uri":
        chosen, wanted = select_files(names), "checkpoint"
    else:
        chosen = _matching(names, _IN_FOLDER[address.role])
        wanted = " or ".join(_IN_FOLDER[address.role][:2])
    if not chosen:
        place = f"{address.shown}/{address.inside}".rstrip("/")
        held = f"It holds {', '.join(sorted(names)[:8])}." if names else "It holds no files."
        address.fail(f"{place} has no {wanted}", f"set {address.key} to the right place", held)
    return chosen


def with_file(address: Address, name: str, names: Sequence[str]) -> list[str]:
    """The file that a key names, its other shards, and what belongs beside it among `names`."""
    if address.role == "uri" and name.endswith(".index.json"):
        return from_folder(address, names)
    shards = _SHARD_NUMBER.sub("", name)
    taken = {other for other in names if shards != name and _SHARD_NUMBER.sub("", other) == shards}
    if taken:
        stem, _, suffix = re.sub(r"--of-\d+", "", shards).rpartition(".")
        taken |= {f"{stem}.{suffix}.index.json"} & set(names)
    return sorted({name, *taken, *_matching(names, _BESIDE_FILE[address.role])})


def from_tree(address: Address, paths: Sequence[str]) -> dict[str, str]:
    """Bare name -> path, for the files that a key takes from a repository holding `paths`."""
    is_file = address.inside in paths
    folder, _, name = address.inside.rpartition("/") if is_file else (address.inside, "", "")
    prefix = f"{folder}/" if folder else ""
    below = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
    if not below:
        address.fail(
            f"{address.shown} has no {address.inside or 'files'} at this revision",
            f"check the path in {address.key}, and the revision",
        )
    names = [name for name in below if "/" not in name]
    chosen = with_file(address, name, names) if is_file else from_folder(address, names)
    return {name: prefix + name for name in chosen}
