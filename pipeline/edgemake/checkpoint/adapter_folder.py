"""What a trainer saved with an adapter: perhaps merged weights, and a tokenizer and ids that win.

torchtune saves the merged weights with the adapter. Other people copy an adapter to its base.
"""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from edgemake.checkpoint.assemble import Assembly
from edgemake.checkpoint.config import generation_ids
from edgemake.checkpoint.contents import read_contents
from edgemake.checkpoint.lora import Adapter, Merged, apply_adapter, read_adapter
from edgemake.errors import InputError, Problem
from edgemake.families.common.stated import Stated, Statement, value_of
from edgemake.formats.discover import (
    TOOL_TEMPLATE,
    Files,
    adapter_weights,
    bare,
    own_files,
    role_files,
    weight_names,
)
from edgemake.formats.faults import collect
from edgemake.formats.json_file import read_json
from edgemake.tokenizer.files import is_tokenizer_file, read_settings, vocabulary_files
from edgemake.tokenizer.info import read_tokenizer

_CONFIG = "adapter_config.json"
_TORCHTUNE = {"r", "lora_alpha", "target_modules", "peft_type"}  # PEFT itself writes many more
_MOST_READ = 1 << 25  # weights
_KEY = "source.adapter"
_GENERATION = "adapter/generation_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE)
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")  # tokenizer_config.json has both


def find_adapter(files: Files, assembly: Assembly, problems: list[Problem]) -> Adapter | None:
    """The adapter to merge, which is never one that the weights hold already."""
    beside, given = adapter_weights(files), weight_names(role_files(files, "adapter"))
    if assembly.adapter or not (beside or _CONFIG in files):
        return read_adapter(files, assembly)
    merged = bool(beside) and _CONFIG in files and _is_merged(files, beside[0], assembly)
    same = beside and given and filecmp.cmp(files[beside[0]], files[given[0]], shallow=False)
    others = bool(given or role_files(files, "adapters"))
    severity: Literal["note", "warning"] = "note"
    applies, fix = bool(given), None
    if merged and (same or not given):
        message, applies = "the adapter beside the weights is merged into them already", False
        message += ", so source.adapter is not applied again" if given else ""
    elif merged:
        message = "the weights hold the adapter beside them, and source.adapter is added to that"
        fix = "if both were trained on the same base model, set source.uri to that model"
        severity = "warning"
    elif beside and (same or not others):
        message, applies = "the adapter beside the weights is merged, as from_pretrained does", True
        fix = "to build the base model, move the adapter's files away"
    elif others:
        message = "the recipe names its adapters, so the one beside the weights is not merged"
    else:
        message = f"{_CONFIG} lies beside the weights, but the adapter's tensors do not"
        severity = "warning"
        fix = "if these are the base model's weights, name the adapter in source.adapter"
    problems.append(Problem(message, fix, key="source.uri", severity=severity))
    return read_adapter(files, assembly) if applies else None


def _is_merged(files: Files, name: str, assembly: Assembly) -> bool:
    with suppress(InputError):  # an adapter that does not fit these weights is not in them
        config = read_json(_CONFIG, files[_CONFIG])
        if config.keys() - {"base_model_name_or_path"} == _TORCHTUNE:
            return True
        adapter = Adapter(read_contents(name, files[name]).tensors, config, (), assembly)
        return _show_updates(
            t
            for t in apply_adapter(assembly.with_classifier, adapter).values()
            if isinstance(t, Merged)
        )
    return False


def _show_updates(matrices: Iterable[Merged]) -> bool:
    """Regress the weights on the updates: the slope is 1 if they were added, and else near 0."""
    along = length = noise = 0.0
    left = _MOST_READ
    for matrix in matrices:
        rows = min(matrix.shape[0], left // matrix.shape[1])
        if not rows:
            break
        left -= rows * matrix.shape[1]
        weights, down = matrix.base.read(0, rows), matrix.down.read(0, matrix.down.shape[0])
        update = matrix.up.read(0, rows) @ down * matrix.scale
        along += float(np.sum(weights * update, dtype=np.float64))
        length += float(np.sum(update**2, dtype=np.float64))
        noise += float(np.sum((weights * update) ** 2, dtype=np.float64))
    # Nearer 1 than 0, and further from 0 than chance explains.
    return along > max(length / 2, 4 * noise**0.5)


def _of_tokenizer(files: Files) -> dict[str, Path]:
    return {name: path for name, path in files.items() if is_tokenizer_file(bare(name))}


def tokenizer_files(files: Files, problems: list[Problem]) -> dict[str, Path]:
    """`source.tokenizer`, or else the adapter's files, with the base's for what they leave out."""
    given = role_files(files, "tokenizer")
    base = given or _of_tokenizer(own_files(files))
    trained = _of_tokenizer(role_files(files, "adapter"))
    before = {bare(name): path for name, path in base.items()}
    changed = ", ".join(
        bare(name)
        for name, path in trained.items()
        if not (bare(name) in before and filecmp.cmp(path, before[bare(name)], shallow=False))
    )
    if not changed:
        return base
    if given:
        message = f"source.tokenizer is shipped, and not the adapter's own {changed}"
        fix = "set source.tokenizer to null to ship what the adapter was trained with"
        problems.append(Problem(message, fix, key="source.tokenizer", severity="warning"))
        return given
    message = f"the adapter's own {changed} will ship, in place of the base model's"
    problems.append(Problem(message, key=_KEY, severity="note"))
    replaced = set(map(bare, trained))
    replaced.update(vocabulary_files(base) if vocabulary_files(trained) else ())
    replaced.update(_TOKEN_LISTS if "tokenizer_config.json" in replaced else ())
    replaced.update(_TEMPLATES if read_settings(trained).template else ())
    return {name: path for name, path in base.items() if name not in replaced} | trained


def adapter_ids(files: Files, base: Stated, problems: list[Problem]) -> Stated:
    """The bos and eos ids that training changed.

    They are in the adapter's generation_config.json. Most trainers save none, and show a change
    only by the tokenizer's bos_token and eos_token.
    """
    ids = _renamed_tokens(files, base)
    if _GENERATION in files:
        found = generation_ids(files, _GENERATION, problems).items()
        ids |= {key: new for key, new in found if new.value != value_of(base, key)}
    for key, new in ids.items():
        now, was = (
            list(v) if isinstance(v, tuple) else v for v in (new.value, value_of(base, key))
        )
        message = f"the adapter sets {key} to {now}"
        message += "" if was is None else f", where the base model has {was}"
        problems.append(Problem(message, key=_KEY, severity="note"))
    return ids


def _renamed_tokens(files: Files, base: Stated) -> Stated:
    trained = _of_tokenizer(role_files(files, "adapter"))
    if not trained or role_files(files, "tokenizer"):
        return {}
    ids: Stated = {}
    with collect([]):  # what is wrong with the tokenizer is said when it is read for itself
        now, before = (read_settings(f).named for f in (trained, _of_tokenizer(own_files(files))))
        words = [
            key for key in ("bos_token", "eos_token") if now.get(key) not in (None, before.get(key))
        ]
        tokenizer = read_tokenizer(tokenizer_files(files, [])) if words else None
        special = {text: id_ for id_, text in tokenizer.special.items()} if tokenizer else {}
        for word in words:
            token, key = special.get(now[word]), "bos_id" if word == "bos_token" else "eos_ids"
            old = value_of(base, key)
            if token is not None and token not in (old if isinstance(old, tuple) else (old,)):
                value = token if key == "bos_id" else (token,)
                ids[key] = Statement(value, word, "adapter/tokenizer_config.json")
    return ids
