"""Cuts a model into shards, each compiled and cached by itself, and links them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgemake.backends.baked.params import Compile, Delegate, Link, Shard
from edgemake.backends.support import stored_bytes
from edgemake.engine.step import Input, Stage, Step
from edgemake.linker.contract import constant_methods, most_tokens
from edgemake.linker.target import Target

_LINK = Stage("link", "edgemake.backends.baked.link_stage:run", ("executorch",), light=True)
_COMPILER_MEMORY = 700 << 20
_COPIES = 10  # of a shard's stored bytes, that a compiler may hold at once


def _shards(target: Target, shard_mb: float) -> dict[Shard, int]:
    """Each shard with the bytes of its weights."""
    spec, export = target.spec, target.export
    rows, found = most_tokens(export), {}
    sizes = [
        sum(stored_bytes(target, block.prefix + matrix.name) for matrix in block.graph.matrices)
        for block in spec.blocks
    ]
    first = 0
    for stop in range(1, spec.n_layers + 1):
        if stop == spec.n_layers or sum(sizes[first : stop + 1]) > shard_mb * 1e6:
            found[Shard(spec, rows, export.context_length, first, stop)] = sum(sizes[first:stop])
            first = stop
    tail = Shard(spec, rows if export.logits == "all" else 1)
    return found | {tail: stored_bytes(target, "classifier")}


def _link_step(
    target: Target,
    shard_mb: float,
    stage: Stage,
    settings: Any,
    delegate: Delegate,
    inputs: Mapping[str, Input],
) -> Step:
    shards = _shards(target, shard_mb)
    compiled = {
        f"shard{index}": Step(
            stage,
            Compile(shard, settings),
            inputs,
            shard.label,
            memory=_COMPILER_MEMORY + _COPIES * size,
            disk=size,
        )
        for index, (shard, size) in enumerate(shards.items())
    }
    export, constants = target.export, constant_methods(target, fused_attention=False)
    params = Link(tuple(shards), delegate, export.dtype, export.logits == "all", constants)
    size = sum(shards.values()) + stored_bytes(target, "embedding")
    return Step(_LINK, params, {"tensors": inputs["tensors"], **compiled}, disk=size)


def link_steps(
    target: Target,
    shard_mb: float,
    stage: Stage,
    settings: Any,
    delegate: Delegate,
    inputs: Mapping[str, Input],
) -> tuple[Step, Step | None]:
    """The link, and its twin with all logits if that would be quicker to score.

    `stage` compiles each shard from `settings` and from `inputs`, which include "tensors".
    """
    link = _link_step(target, shard_mb, stage, settings, delegate, inputs)
    if target.export.logits == "all" or most_tokens(target.export) == 1:
        return link, None
    scoring = replace(target, export=replace(target.export, logits="all"))
    twin = _link_step(scoring, shard_mb, stage, settings, delegate, inputs)
    return link, replace(twin, label="all-logits twin")
