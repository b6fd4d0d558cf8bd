"""Which files of a folder each source key takes."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from edgemake.formats.discover import (
    BESIDE_ADAPTER,
    CONFIGS,
    DENSE_FILES,
    DENSE_FOLDER,
    POOLING_FOLDER,
    PREPROCESSORS,
    SENTENCE_FILES,
    TEMPLATE_FOLDER,
    TOKENIZER_EXTRAS,
    TOKENIZERS,
    TOOL_TEMPLATE,
    adapter_weights,
    select_files,
    set_name,
    without_spare_vocabulary,
)
from edgemake.sources.address import Address
from edgemake.sources.runs import names_in, way_to_weights

_PARAMS = (*CONFIGS, "generation_config.json")
_TOKENIZER = (*TOKENIZERS, "*.tiktoken")
_WITH_ADAPTER = ("adapter_config.json", *BESIDE_ADAPTER, *SENTENCE_FILES, "*.tiktoken")
_IN_FOLDER = {
    "params": _PARAMS,
    "tokenizer": _TOKENIZER + TOKENIZER_EXTRAS,
}
_BESIDE_FILE = {
    "uri": (
        *(*_PARAMS, "quant*_config.json", "adapter_config.json"),
        *(*_TOKENIZER, *TOKENIZER_EXTRAS, *SENTENCE_FILES, *PREPROCESSORS),
    ),
    "params": (),
    "inputs": (),
    "tokenizer": TOKENIZER_EXTRAS,
    "adapter": _WITH_ADAPTER,
}
_PICTURE = re.compile(r"(?i)([^./][^/]*/)*[^./][^/]*\.(jpe?g|png|webp|avif|gif|bmp|tiff?)")
_SHARD_NUMBER = re.compile(r"(?<=-)\d+(?=-of-\d+\.)|(?<=^consolidated\.)\d+(?=\.)")


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    usable = without_spare_vocabulary(names)
    return [name for name in usable if any(fnmatchcase(name, pattern) for pattern in patterns)]


def from_folder(address: Address, paths: Sequence[str]) -> list[str]:
    """The paths that a key takes when it names a folder that holds `paths`.

    In a training run, the config and the tokenizer may lie in a folder above the weights.
    """
    if address.role == "inputs":
        if not (pictures := [*filter(_PICTURE.fullmatch, paths)]):
            address.fail(
                f"{address.shown} holds no pictures", "name an .npz, or a folder of pictures"
            )
        return pictures
    at_top = _matching(names_in("", paths), _IN_FOLDER.get(address.holds, ()))
    *above, folder = [""] if at_top else way_to_weights(paths)
    found = {name: folder + name for name in names_in(folder, paths)}
    for outer in reversed(above):
        for kind in (_PARAMS, _TOKENIZER + TOKENIZER_EXTRAS, PREPROCESSORS):
            if not _matching(list(found), kind):
                found |= {name: outer + name for name in _matching(names_in(outer, paths), kind)}
    beside = found.get("tokenizer_config.json", folder).removesuffix("tokenizer_config.json")
    if (for_tools := f"{beside}{TEMPLATE_FOLDER}/{TOOL_TEMPLATE}") in paths:
        found[TOOL_TEMPLATE] = for_tools
    modules = _of_modules(folder, paths) if address.holds in ("uri", "adapter") else []
    return [*(found[name] for name in _among(address, list(found), folder)), *modules]


def _of_modules(folder: str, paths: Sequence[str]) -> list[str]:
    """The files of sentence-transformers' modules, which have folders of their own."""
    dense = {path.rpartition("/")[0] for path in paths}
    wanted = [f"{folder}{POOLING_FOLDER}/config.json"]
    for inner in sorted(d for d in dense if re.fullmatch(re.escape(folder) + DENSE_FOLDER, d)):
        wanted += [path for name in DENSE_FILES if (path := f"{inner}/{name}") in paths][:2]
    return [path for path in wanted if path in paths]


def _among(address: Address, names: Sequence[str], folder: str) -> list[str]:
    if address.holds == "uri":
        chosen, wanted = select_files(names), "checkpoint"
    elif address.holds == "adapter":
        chosen, wanted = adapter_weights(names), "adapter_model.safetensors or adapter_model.bin"
        chosen += _matching(names, _WITH_ADAPTER) if chosen else []
    else:
        chosen = _matching(names, _IN_FOLDER[address.holds])
        wanted = " or ".join(_IN_FOLDER[address.holds][:2])
    if not chosen:
        place = "/".join(filter(None, (address.shown, address.inside, folder))).rstrip("/")
        held = f"It holds {', '.join(sorted(names)[:8])}." if names else "It holds no files."
        address.fail(f"{place} has no {wanted}", f"set {address.key} to the right place", held)
    return chosen


def with_file(address: Address, name: str, names: Sequence[str]) -> list[str]:
    """The file that a key names, its other shards, and what belongs beside it among `names`."""
    if address.holds == "uri" and name.endswith((".index.json", ".distcp", ".metadata")):
        return from_folder(address, names)
    shards = _SHARD_NUMBER.sub("", name)
    taken = {other for other in names if shards != name and _SHARD_NUMBER.sub("", other) == shards}
    if taken:
        stem, _, suffix = re.sub(r"--of-\d+", "", shards).rpartition(".")
        taken |= {f"{stem}.{suffix}.index.json"} & set(names)
    if address.holds == "uri" and not name.startswith("adapter_model."):
        taken |= set(adapter_weights(names))
    taken |= {"merges.txt"} & set(names) if name == "vocab.json" else set()
    return sorted({name, *taken, *_matching(names, _BESIDE_FILE[address.holds])})


def name_in_set(address: Address, path: str) -> str:
    """Pictures of different classes often have one name, so theirs keep the folder's."""
    return path.replace("/", "%2F") if address.role == "inputs" else set_name(path)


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
    chosen = (
        with_file(address, name, names_in("", below)) if is_file else from_folder(address, below)
    )
    return {name_in_set(address, path): prefix + path for path in chosen}
