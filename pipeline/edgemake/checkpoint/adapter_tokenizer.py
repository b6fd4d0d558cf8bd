"""The tokenizer, chat template and ids that a trainer saved with an adapter win over the base's."""

import filecmp
from pathlib import Path

from edgemake.checkpoint.config import read_statements
from edgemake.errors import Problem
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.stated import Stated, Statement
from edgemake.formats.discover import TOOL_TEMPLATE, Files, bare, own_files, role_files
from edgemake.formats.faults import collect
from edgemake.formats.json_file import read_json
from edgemake.tokenizer.files import is_tokenizer_file, read_settings, vocabulary_files
from edgemake.tokenizer.info import read_tokenizer

_KEY = "source.adapter"
_GENERATION = "adapter/generation_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE)
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")  # tokenizer_config.json has both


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
        document = read_json(_GENERATION, files[_GENERATION])
        document = {key: document.get(key) for key in ("bos_token_id", "eos_token_id")}
        found = read_statements(document, _GENERATION, files[_GENERATION], Decoder, problems)
        ids |= {key: new for key, new in found.items() if new.value not in (None, _of(base, key))}
    for key, new in ids.items():
        now, was = (list(v) if isinstance(v, tuple) else v for v in (new.value, _of(base, key)))
        message = f"the adapter sets {key} to {now}"
        message += "" if was is None else f", where the base model has {was}"
        problems.append(Problem(message, key=_KEY, severity="note"))
    return ids


def _of(stated: Stated, key: str) -> object:
    return stated[key].value if key in stated else None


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
            old = _of(base, key)
            if token is not None and token not in (old if isinstance(old, tuple) else (old,)):
                value = token if key == "bos_id" else (token,)
                ids[key] = Statement(value, word, "adapter/tokenizer_config.json")
    return ids
