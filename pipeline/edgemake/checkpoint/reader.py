"""The task follows from the checkpoint: text, embeddings, reranking, speech or images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgemake.checkpoint import encoder, load, media, modules
from edgemake.checkpoint.load import Checkpoint
from edgemake.errors import InputError, Problem, raise_errors
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.pooled import PooledDecoder
from edgemake.formats.discover import Files, adapter_weights, role_files
from edgemake.formats.faults import collect, refuse
from edgemake.tokenizer.whole import read_whole_tokenizer


def read_model(files: Files, params: Mapping[str, Any], *, carry_on: bool = False) -> Checkpoint:
    """As `read_checkpoint`, for a model of any task."""
    family = encoder.encoder_family(files, params)
    of_media = media.media_family(files, params)
    if not (
        family or of_media or params.get("pooling") or "Pooling" in modules.module_kinds(files)
    ):
        return load.read_checkpoint(files, params, carry_on=carry_on)
    problems: list[Problem] = []
    others = {name: value for name, value in params.items() if name not in modules.PARAMS}
    with collect(problems):
        if role_files(files, "adapter") or adapter_weights(files):
            kind = of_media.NAME if of_media else "an embedding model or a reranker"
            message = f"an adapter cannot be applied to {kind}"
            raise refuse(message, "merge it with PEFT's merge_and_unload, and build that model")
        if of_media:
            found = media.read_media(of_media, files, params, problems)
            return replace(found, problems=tuple(problems) if carry_on else raise_errors(problems))
        stated = modules.read_modules(files, params)
        if family:
            found = _encoder(family, files, others, stated, problems)
        else:
            found = _decoder(files, others, stated, problems)
        tokenizer = read_whole_tokenizer(files, found.spec.vocab_size, _pair_types(found))
        problems += tokenizer.problems
        limits = filter(None, (found.max_context, stated.longest))
        return replace(
            found,
            max_context=min(limits, default=None),
            bos_id=None,
            eos_ids=(),
            tokenizer=tokenizer,
            problems=tuple(problems) if carry_on else raise_errors(problems),
            reading=stated.reading,
        )
    keyed = (p if p.key or p.where else replace(p, key="source.uri") for p in problems)
    raise InputError(*dict.fromkeys(keyed))


def _pair_types(found: Checkpoint) -> int | None:
    spec = found.spec
    return spec.n_types if isinstance(spec, Encoder) and spec.score else None


def _encoder(
    family: type[Encoder],
    files: Files,
    params: Mapping[str, Any],
    stated: modules.Modules,
    problems: list[Problem],
) -> Checkpoint:
    config = encoder.stated_config(files, params)
    encoder.check_config(config, family, problems)
    tensors, weight_files = encoder.read_tensors(files, family, problems)
    spec = encoder.infer_encoder(family, tensors, config, problems)
    if spec.score and (stated.pooling or stated.normalize):
        message = "this model is a reranker, whose score is neither pooled nor normalised"
        raise refuse(message, "remove params.pooling and params.normalize, or modules.json")
    if not spec.score:
        spec = replace(spec, pooling=stated.pooling or "mean", normalize=stated.normalize)
        if not stated.pooling:
            message = "no modules.json states the pooling, so it is taken to be the mean"
            fix = "set params.pooling and params.normalize to confirm or change it"
            problems.append(Problem(message, fix, key="source.uri", severity="warning"))
    return Checkpoint(spec, family.NAME, spec.longest, None, (), weight_files, None, ())


def _decoder(
    files: Files, params: Mapping[str, Any], stated: modules.Modules, problems: list[Problem]
) -> Checkpoint:
    found = load.read_checkpoint(files, params, carry_on=True, headless=True)
    problems += found.problems
    if found.packing:
        message = f"the checkpoint is {found.packing}, and an embedding model is built from floats"
        raise refuse(message, "use the model that it was quantized from")
    decoder = found.spec
    assert isinstance(decoder, Decoder) and stated.pooling
    spec = PooledDecoder(
        dim=decoder.dim,
        n_layers=decoder.n_layers,
        vocab_size=decoder.vocab_size,
        pooling=stated.pooling,
        normalize=stated.normalize,
        decoder=decoder,
    )
    return replace(found, spec=spec)
