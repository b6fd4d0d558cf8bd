"""An encoder's config and tensors. The tensors give every size but the number of heads."""

import re
from collections.abc import Mapping
from typing import Any

from edgemake.checkpoint.contents import read_shards, union
from edgemake.checkpoint.views import Rows
from edgemake.errors import InputError, Problem
from edgemake.families import ENCODERS
from edgemake.families.common.encoder import ACTIVATIONS, Encoder
from edgemake.families.common.naming import unwrap
from edgemake.families.common.stated import Stated, Statement, read_value
from edgemake.formats.discover import Files, own_files
from edgemake.formats.faults import collect, refuse, some
from edgemake.formats.fields import COUNT, NUMBER, TEXT, TEXTS
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor

_ONE_MODEL = "check that the files come from one model, and that none is missing"
_SPELLINGS = {"n_heads": "num_attention_heads", "norm_eps": "layer_norm_eps"}
_READ = (*_SPELLINGS.values(), "model_type", "hidden_act")
_NEUTRAL = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "quantization_config": None,
}
_SIZES = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "vocab_size": "vocab_size",
}
_HEADS = ("model", "formaskedlm", "forpretraining", "forsequenceclassification")
_SCORES = {"identity": "logit", "sigmoid": "sigmoid"}


def stated_config(files: Files, params: Mapping[str, Any]) -> Stated:
    """The config's fields, and over them the recipe's."""
    stated: Stated = {}
    for name in [name for name in ("params/config.json", "config.json") if name in files][:1]:
        document = read_json(name, files[name])
        stated = {key: Statement(value, key, name, files[name]) for key, value in document.items()}
    return stated | {_SPELLINGS.get(k, k): Statement(v, k, None) for k, v in params.items()}


def encoder_family(files: Files, params: Mapping[str, Any]) -> type[Encoder] | None:
    """None for any other model, and for a config that cannot be read."""
    with collect([]):
        if named := stated_config(files, params).get("model_type"):
            return ENCODERS.get(TEXT.read(named.value))
    return None


def read_tensors(
    files: Files, family: type[Encoder], problems: list[Problem]
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """By canonical name, and the files that hold them."""
    shards, tensors, unknown = read_shards(own_files(files)), {}, []
    problems += [note for shard in shards.values() for note in shard.notes]
    for name, tensor in union(shards).items():
        plain = unwrap(name).removeprefix(f"{family.NAME}.")
        plain = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", plain))  # TensorFlow's
        if any(re.fullmatch(pattern, plain) for pattern in family.DROPPED.values()):
            continue
        if isinstance(tensor, Stored) and tensor.dtype not in FLOAT_DTYPES:
            message = f"the weights are already quantized: {name} is {tensor.dtype}"
            raise refuse(message, "use the float model, and let edgemake quantize that")
        if (canonical := family.SCHEME.canonical(plain)) and canonical not in tensors:
            tensors[canonical] = tensor
        else:
            unknown.append(name)
    if unknown:
        raise refuse(
            f"{family.NAME} has no place for {len(unknown)} of the tensors: {some(unknown)}",
            "remove them if they are left from training; merge an adapter before building",
        )
    return tensors, tuple(shards)


def as_built(tensors: Mapping[str, Tensor], spec: Encoder) -> dict[str, Tensor]:
    return {**tensors, "types": Rows(tensors["types"], 0, spec.n_types)}


def _choice(stated: Statement, word: str, options: Mapping[str, str]) -> str:
    if word not in options:
        fix = f"use a model with one of {', '.join(options)}"
        raise InputError(stated.problem(", which edgemake does not implement", fix))
    return options[word]


def _score(stated: Stated, tensors: Mapping[str, Tensor]) -> str | None:
    """A reranker gives transformers' logit, unless its config names a function of that."""
    if "score" not in tensors:
        return None
    if (labels := tensors["score"].shape[:1]) != (1,):
        raise refuse(
            f"this model is a classifier of {labels[0] if labels else 0} labels",
            "use an embedding model, or a reranker, which has one label",
        )
    named = stated.get("sbert_ce_default_activation_function")
    function = named and named.value
    if (newer := stated.get("sentence_transformers")) and isinstance(newer.value, dict):
        named, function = newer, newer.value.get("activation_fn") or function
    if not (named and function):
        return "logit"
    return _choice(named, str(function).rpartition(".")[2].lower(), _SCORES)


def check_config(stated: Stated, family: type[Encoder], problems: list[Problem]) -> None:
    for name, each in stated.items():
        if name in _NEUTRAL and each.value not in (None, _NEUTRAL[name]):
            problems.append(each.problem(", which edgemake does not implement", "use a plain BERT"))
        elif each.file is None and name not in (*_READ, *_NEUTRAL):
            fix = f"remove it; {family.NAME} takes pooling, normalize, {', '.join(_SPELLINGS)}"
            problems.append(each.problem(", but edgemake has no such parameter", fix))
        elif name == "auto_map":
            rest = ", custom code that is never run and may compute something else"
            problems.append(each.problem(rest, f"remove auto_map if it is a plain {family.NAME}"))
    for kind in read_value(stated, "architectures", TEXTS, ())[:1]:
        if kind.removeprefix(family.CLASSES.lower()) not in _HEADS:
            rest = ", which is neither an embedding model nor a reranker"
            raise InputError(stated["architectures"].problem(rest, "use one of those"))


def _missing(family: type[Encoder], names: list[str]) -> InputError:
    stored = some([family.SCHEME.stored(name) for name in names])
    return refuse(f"the checkpoint lacks {len(names)} of its tensors: {stored}", _ONE_MODEL)


def infer_encoder(
    family: type[Encoder], tensors: Mapping[str, Tensor], stated: Stated, problems: list[Problem]
) -> Encoder:
    """It pools as a reranker does; an embedder's modules say otherwise."""
    sizing = ("embedding", "positions", "types", "layers.0.up")
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    if missing := [n for n in sizing if len(shapes.get(n, ())) != 2 or 0 in shapes[n]]:
        raise _missing(family, missing)
    (vocab_size, dim), score = shapes["embedding"], _score(stated, tensors)
    heads = read_value(stated, "num_attention_heads", COUNT, None)
    if not heads or dim % heads:
        message = f"num_attention_heads is {heads or 'not stated'}, and the width is {dim}"
        raise refuse(message, "set params.n_heads to the model's, which divides the width")
    activation = read_value(stated, "hidden_act", TEXT, None)
    spec = family(
        dim=dim,
        n_layers=1 + max(int(n.split(".")[1]) for n in shapes if n.startswith("layers.")),
        vocab_size=vocab_size,
        pooling="cls",
        hidden_dim=shapes["layers.0.up"][0],
        n_heads=heads,
        norm_eps=read_value(stated, "layer_norm_eps", NUMBER, 1e-12),
        activation=_choice(stated["hidden_act"], activation, ACTIVATIONS)
        if activation
        else ACTIVATIONS["gelu"],
        n_positions=shapes["positions"][0],
        n_types=shapes["types"][0] if score else 1,
        score=score,
    )
    for name, own in _SIZES.items():
        if read_value(stated, name, COUNT, actual := getattr(spec, own)) != actual:
            problems.append(stated[name].problem(f", but the tensors say {actual}", _ONE_MODEL))
    built, expected = as_built(tensors, spec), spec.shapes()
    if missing := [name for name in expected if name not in built]:
        raise _missing(family, missing)
    if wrong := [family.SCHEME.stored(n) for n in expected if built[n].shape != expected[n]]:
        raise refuse(f"the shapes of {some(wrong)} do not fit the other tensors", _ONE_MODEL)
    if unused := [n for n in built if n not in expected and not n.startswith("pooler")]:
        names = some([family.SCHEME.stored(name) for name in unused])
        raise refuse(f"{family.NAME} has no use for {names}", _ONE_MODEL)
    return spec
