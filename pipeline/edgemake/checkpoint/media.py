"""The configs, tensors and tokenizer of a model that listens or looks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from edgemake.checkpoint import load
from edgemake.checkpoint.assemble import LEFT_OUT
from edgemake.checkpoint.contents import read_shards, union
from edgemake.checkpoint.encoder import stated_config
from edgemake.checkpoint.load import Checkpoint
from edgemake.checkpoint.views import same_values
from edgemake.errors import InputError, Problem
from edgemake.families import MEDIA
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.media import Media
from edgemake.families.common.naming import unwrap
from edgemake.families.common.stated import Stated, Statement
from edgemake.formats.discover import PREPROCESSORS, Files, own_files
from edgemake.formats.faults import collect, refuse, some
from edgemake.formats.fields import TEXT
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import FLOAT_DTYPES, Stored, Tensor
from edgemake.graph.spec import Floats
from edgemake.tokenizer.info import TokenizerInfo, read_tokenizer

_ONE_MODEL = "check that the files come from one model, and that none is missing"
_CONFIGS = (("config.json",), ("generation_config.json",), PREPROCESSORS)
_PROCESSORS = ("feature_extractor", "image_processor")  # objects of processor_config.json
_OUTPUT = "output.classifier"  # a classifier that is stored outside the decoder, if at all


@dataclass(frozen=True)
class _Computed:
    values: Floats

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, start: int, stop: int) -> Floats:
        return self.values[start:stop].copy()


def media_family(files: Files, params: Mapping[str, Any]) -> type[Media] | None:
    """None for any other model, and for a config that cannot be read."""
    with collect([]):
        if named := stated_config(files, params).get("model_type"):
            return next((f for f in MEDIA.values() if TEXT.read(named.value) in f.TYPES), None)
    return None


def _stated(files: Files, params: Mapping[str, Any], family: type[Media]) -> Stated:
    stated: Stated = {}
    for kind in _CONFIGS:
        given = [f"params/{name}" for name in kind if f"params/{name}" in files]
        for name in given or [name for name in kind if name in files]:
            fields = read_json(name, files[name])
            for key in _PROCESSORS:
                fields |= inner if isinstance(inner := fields.pop(key, None), dict) else {}
            for key, value in list(fields.items()):
                inner = value if isinstance(value, dict) else {}
                fields |= {f"{key}.{each}": inner[each] for each in inner}
            named = ((key, value) for key, value in fields.items() if value is not None)
            stated |= {key: Statement(value, key, name, files[name]) for key, value in named}
    own = {key: Statement(value, key, None) for key, value in params.items()}
    fix = f"remove it; {family.NAME} takes {', '.join(family.PARAMS)}"
    if unknown := [each for key, each in own.items() if key not in (*family.PARAMS, "model_type")]:
        raise InputError(*(s.problem(", but edgemake has no such parameter", fix) for s in unknown))
    return stated | own


def read_tensors(files: Files, family: type[Media]) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """By canonical name, without those of a text model inside; and the files that hold them."""
    shards, tensors, unknown = read_shards(own_files(files)), {}, []
    prefixes = tuple(scheme.prefix for scheme in family.SCHEMES.values())
    for name, tensor in union(shards).items():
        if not (plain := unwrap(name)).startswith(prefixes):
            continue  # the text model's reader uses it or reports it
        if isinstance(tensor, Stored) and tensor.dtype not in FLOAT_DTYPES:
            message = f"the weights are already quantized: {name} is {tensor.dtype}"
            raise refuse(message, "use the float model, and let edgemake quantize that")
        found = [
            prefix + short
            for prefix, scheme in family.SCHEMES.items()
            if plain.startswith(scheme.prefix)
            if (short := scheme.canonical(plain.removeprefix(scheme.prefix)))
        ]
        if found and found[0] not in tensors:
            tensors[found[0]] = tensor
        else:
            unknown.append(name)
    if unknown:
        raise refuse(
            f"{family.NAME} has no place for {len(unknown)} of the tensors: {some(unknown)}",
            "remove them if they are left from training; merge an adapter before building",
        )
    if "embedding" in tensors:
        tensors["classifier"] = tensors.pop(_OUTPUT, tensors["embedding"])
    return tensors, tuple(shards)


def computed_tensors(spec: Media) -> dict[str, Tensor]:
    return {name: _Computed(values) for name, values in spec.computed().items()}


def _as_stored(family: type[Media], names: list[str]) -> str:
    def stored(name: str) -> str:
        prefix = max((each for each in family.SCHEMES if name.startswith(each)), key=len)
        return family.SCHEMES[prefix].stored(name.removeprefix(prefix))

    return some([name if name == "classifier" else stored(name) for name in names])


def _infer(
    family: type[Media], tensors: Mapping[str, Tensor], stated: Stated, decoder: Decoder | None
) -> Media:
    def refuse_any(names: list[str], message: str) -> None:
        if names:
            raise refuse(message.format(_as_stored(family, names)), _ONE_MODEL)

    lacks, unfit = "the checkpoint lacks {}", "the shapes of {} do not fit the other tensors"
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    refuse_any([name for name in family.SIZING if name not in shapes], lacks)
    ranks = family.SIZING.items()
    refuse_any([n for n, rank in ranks if len(shapes[n]) != rank or 0 in shapes[n]], unfit)
    spec = family.read(stated, shapes, decoder)
    others = {*spec.computed(), *(decoder.shapes() if decoder else ())}
    expected = {name: shape for name, shape in spec.shapes().items() if name not in others}
    shapes |= {name: (s[0], math.prod(s[1:])) for name, s in shapes.items() if len(s) > 2}
    refuse_any([name for name in expected if name not in shapes], lacks)
    refuse_any([name for name in expected if shapes[name] != expected[name]], unfit)
    refuse_any([name for name in shapes if name not in expected], "the model has no use for {}")
    if decoder:
        return spec
    return replace(spec, tied=same_values(tensors["embedding"], tensors["classifier"]))


def _text_model(family: type[Decoder], files: Files, problems: list[Problem]) -> Checkpoint:
    text = load.read_checkpoint(files, {}, carry_on=True)
    problems += [each for each in text.problems if not each.message.startswith(LEFT_OUT)]
    if text.packing or type(text.spec) is not family:
        message = f"the text model is {text.packing or text.family}, not a float {family.NAME}"
        raise refuse(message, "use a model whose text model is that")
    return text


def _chat(tokenizer: TokenizerInfo, messages: list[dict[str, Any]]) -> str:
    from edgemake.tokenizer.chat import render

    settings = tokenizer.settings
    return render(settings.template or "", messages, settings.named, prompt=True)


def read_media(
    family: type[Media], files: Files, params: Mapping[str, Any], problems: list[Problem]
) -> Checkpoint:
    stated = _stated(files, params, family)
    text = _text_model(family.TEXT_FAMILY, files, problems) if family.TEXT_FAMILY else None
    if not files.keys() & {*PREPROCESSORS}:
        message = f"there is no {PREPROCESSORS[0]}, so {family.NAME}'s usual settings are taken"
        fix = "save the model's processor beside it, with save_pretrained"
        problems.append(Problem(message, fix, key="source.uri", severity="warning"))
    tensors, weight_files = read_tensors(files, family)
    decoder = text.spec if text else None
    assert decoder is None or isinstance(decoder, Decoder)
    spec = _infer(family, tensors, stated, decoder)
    tokenizer = text.tokenizer if text else read_tokenizer(files)
    if not tokenizer or tokenizer.kind != "huggingface":
        message = f"{family.NAME} needs a tokenizer.json, and there is none"
        raise InputError(Problem(message, "name the model's own", key="source.tokenizer"))
    if not text:
        problems += load.check_tokenizer(replace(tokenizer, problems=()), spec)
        limit = spec.vocab_size if tokenizer.size > spec.vocab_size else None
        tokenizer = replace(tokenizer, limit=limit)
    spec = spec.with_template(partial(_chat, tokenizer))
    problems += spec.notes(stated)
    bos_id, eos_ids = spec.ids(stated)
    bos_id = tokenizer.bos_id if bos_id is None else bos_id
    eos_ids = tuple(dict.fromkeys((*eos_ids, *tokenizer.eos_ids)))
    if not eos_ids or max(bos_id or 0, *eos_ids) >= spec.vocab_size:
        message = f"the ids {bos_id} and {list(eos_ids)} cannot open and end this model's text"
        raise refuse(message, "use this model's own generation_config.json and tokenizer")
    longest = text.max_context if text else spec.longest
    return Checkpoint(spec, family.NAME, longest, bos_id, eos_ids, weight_files, tokenizer, ())
