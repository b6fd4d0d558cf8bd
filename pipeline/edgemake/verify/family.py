"""Holds a family to transformers on tiny random models, for our tests and for a plugin's."""

import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgemake.checkpoint.load import read_model
from edgemake.checkpoint.weights import open_weights
from edgemake.errors import InputError, raise_errors
from edgemake.families.common.family import Family
from edgemake.families.common.pooled import Pooled

Config = Mapping[str, Any]

_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 384,
    "max_position_embeddings": 1024,
}
_DECODER = {"num_key_value_heads": 2, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_TOKENS, _TOLERANCE = 200, 1e-3
_STRICT = 3e-4  # for a family's own config, so that the two forms of GELU are told apart
_DECLARE = """\
The config and the tensors are transformers' own, so declare what the family still lacks:
  a field that changes the maths        in NEUTRAL, in SPELLINGS, or as a setting
  a field that changes nothing          in HARMLESS
  another default than transformers'    in DEFAULTS
  biases that follow no shared field    with FIXED_BIASES = True
  a tensor's name, or its prefix        in SCHEMES"""


def check_family(family: type[Family], case: str | None = None) -> None:
    """Raises AssertionError unless a decoder or an encoder computes what transformers does.

    It tries the config `family.TINY[case]`, or each of them: whole, and then without each of its
    fields in turn, where a refusal passes too.
    """
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    assert family.TINY, f"{family.__name__} has no TINY config"
    for name in [case] if case else family.TINY:
        with tempfile.TemporaryDirectory() as folder:
            config = save_tiny(family, family.TINY[name], Path(folder))
            try:
                hold_to_transformers(family, Path(folder), without_each_field(config))
            except AssertionError as error:
                raise AssertionError(f"with TINY[{name!r}], {error}") from None


def save_tiny(family: type[Family], changes: Config, folder: Path) -> dict[str, Any]:
    """Gives the saved config. The weights are uneven enough for every mistake to show."""
    import torch
    from transformers import AutoConfig

    torch.manual_seed(0)
    stated = _TINY | ({} if issubclass(family, Pooled) else _DECODER | _IDS) | dict(changes)
    stated = {key: value for key, value in deepcopy(stated).items() if value is not ...}
    model = _auto_class(family).from_config(AutoConfig.for_model(family.NAME, **stated))
    for name, tensor in model.state_dict().items():
        if re.search(r"(norm|ln_.)\w*\.weight|scalar", name, re.I):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return dict(json.loads((folder / "config.json").read_text()))


def without_each_field(config: Config, path: str = "") -> Iterator[tuple[str, Config]]:
    """Each config that lacks one field, at any depth, after words for it."""
    for key, value in config.items():
        yield f"without {path}{key}", {other: config[other] for other in config if other != key}
        if isinstance(value, dict):
            inner = without_each_field(value, f"{path}{key}.")
            yield from ((words, {**config, key: each}) for words, each in inner)


def hold_to_transformers(
    family: type[Family], folder: Path, others: Iterable[tuple[str, Config]]
) -> int:
    """The folder's config must match. Each of `others` must too, if both sides accept it.

    Returns how many of them were compared.
    """
    from transformers import AutoConfig

    path, results, compared, wrong = folder / "config.json", dict[str, Any](), 0, []
    own = json.loads(path.read_text())
    for words, config in (("as it is saved", own), *others):
        path.write_text(json.dumps(config))
        try:
            spec = _read(family, folder)
        except InputError as error:
            said = "\n".join(str(replace(each, fix=None)) for each in error.problems)
            assert config is not own, f"{family.NAME} refuses its tiny config:\n{said}\n{_DECLARE}"
            continue
        try:
            if (read := repr(vars(AutoConfig.from_pretrained(folder)))) not in results:
                results[read] = _theirs(family, folder)
        except Exception:  # transformers raises no narrower class
            if config is own:
                raise
            continue
        if repr(spec) not in results:
            results[repr(spec)] = _ours(spec, folder)
        compared += config is not own
        distance = (results[read] - results[repr(spec)]).abs().max()
        if not distance < (_STRICT if config is own else _TOLERANCE):
            wrong.append(f"{words}: off by {distance:.2g}")
            if config is own:  # the others would only repeat it
                break
    path.write_text(json.dumps(own))
    assert not wrong, f"{family.NAME} differs from transformers\n" + "\n".join(wrong)
    return compared


def _auto_class(family: type[Family]) -> Any:
    import transformers

    return (
        transformers.AutoModel if issubclass(family, Pooled) else transformers.AutoModelForCausalLM
    )


def _inputs() -> Any:
    import torch

    return torch.randint(4, 384, (1, _TOKENS), generator=torch.Generator().manual_seed(0))


def _theirs(family: type[Family], folder: Path) -> Any:
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # a config that no longer fits gets a report of pages
    try:
        model, found = _auto_class(family).from_pretrained(
            folder, attn_implementation="eager", output_loading_info=True
        )
    finally:
        logging.disable(silenced)
    assert not found["missing_keys"], f"transformers finds no {found['missing_keys']}"
    if issubclass(family, Pooled):
        return model(_inputs())[0].amax(1, keepdim=True).detach()
    return model(_inputs(), use_cache=False).logits.detach()


def _read(family: type[Family], folder: Path) -> Any:
    files = {path.name: path for path in folder.iterdir()}
    params = {"pooling": "max"} if issubclass(family, Pooled) else {}
    found = read_model(files, params, carry_on=True, family=family)
    raise_errors(each for each in found.problems if each.key != "source.tokenizer")
    return found.spec.for_context(_TOKENS)


def _ours(spec: Family, folder: Path) -> Any:
    from edgemake.interpreter.operations import Interpreter
    from edgemake.interpreter.reference import Reader, run_part

    weights = open_weights({path.name: path for path in folder.iterdir()}, spec)
    values = {"tokens": (ids := _inputs()), "attention_mask": ids.new_ones(ids.shape)}
    for part in spec.parts:
        values |= run_part(part, Interpreter(Reader(weights)), values)
    return values[spec.parts[-1].outputs[0]]
