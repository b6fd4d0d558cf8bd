"""What the backends share whose compilers bake the weights into a blob.

The parts with matrices are cut into shards, each compiled and cached by itself from its static
form. That takes microseconds to write, where tracing and lowering take seconds, and no operation
can be left on the CPU unnoticed: a compiler takes the whole graph or fails.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgemake.backends.cpu import COMPILE, linking
from edgemake.backends.cpu.params import Settings
from edgemake.backends.support import on_device, stored_bytes
from edgemake.engine.step import Input, Stage, Step
from edgemake.graph.ops import Node, Part
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.graph.static import REWRITTEN, static
from edgemake.linker.contract import constant_methods, most_tokens
from edgemake.linker.stage import Linking
from edgemake.linker.target import Target

# What all three compilers have, with the operations that only the static form has.
OPERATIONS = (
    *("linear", "norm", "mean", "reshape", "slice", "add", "subtract", "multiply", "scale"),
    *("gain", "bias", "sigmoid", "tanh", "gelu", "exact_gelu", *REWRITTEN),
)
BLOB = "delegate.bin"
_LINK = Stage("link", "edgemake.backends.baked.link_stage:run", ("executorch",), light=True)
_COMPILER_MEMORY = 700 << 20
_COPIES = 10  # of a shard's stored bytes, that a compiler may hold at once


def operand(weights: Weights, node: Node) -> Floats:
    """The constant of a scale, a gain, a bias or a norm."""
    if node.weights:
        return weights.read(node.weights[0].name)
    return np.array([node.value] if node.op == "scale" else [1] * node.shape[3], np.float32)


@dataclass(frozen=True)
class Shard:
    """What one delegate computes: the model's parts from `first` up to `stop`."""

    spec: ModelSpec
    first: int
    stop: int
    rows: int  # tokens a call
    past: int = 0  # positions in each cache

    @property
    def label(self) -> str:
        if self.stop - self.first > 1:
            return f"blocks {self.first - 1}-{self.stop - 2}"
        return f"block {self.first - 1}" if self.spec.parts[self.first].is_block else "classifier"

    def static(self) -> Part:
        return static(self.spec.parts[self.first : self.stop], OPERATIONS, self.rows, self.past)


@dataclass(frozen=True)
class Compile:
    """A compile stage writes BLOB, and returns "settings" (the delegate's compile specs, in hex),
    "runtime" (what the app must ship), and "verified" (what runs it, then what stays unchecked)."""

    shard: Shard
    settings: Any  # the compiler's own frozen dataclass


@dataclass(frozen=True)
class Delegate:
    """How a backend's blobs are called. They take a graph's inputs and then its caches, and give
    the caches' new rows and then the result."""

    id: str
    cache_type: str | None  # None: it keeps the caches itself, and takes `slots` in their place
    float_mask: bool = False  # a mask is added to the scores, where it would be true or false
    requests: dict[str, str] = field(default_factory=dict)  # compile specs that only loading reads


@dataclass(frozen=True)
class Link(Linking):
    shards: tuple[Shard, ...]
    delegate: Delegate
    last_only: bool


def _shards(target: Target, shard_mb: float, last_only: bool) -> dict[Shard, int]:
    """Each shard with the bytes of its weights. Only blocks share one."""
    spec, places, rows = target.spec, on_device(target.spec), most_tokens(target.export)
    past, parts = target.export.context_length * ("input_pos" in spec.inputs), spec.parts
    sizes = [sum(stored_bytes(target, p.prefix + m.name) for m in p.graph.matrices) for p in parts]
    found, first = {}, places.start
    for stop in range(first + 1, places.stop + 1):
        joins = stop in places and parts[stop].is_block
        if not joins or sum(sizes[first : stop + 1]) > shard_mb * 1e6:
            own = (rows, past) if parts[first].is_block else (1 if last_only else rows, 0)
            found[Shard(spec, first, stop, *own)], first = sum(sizes[first:stop]), stop
    return found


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
    spec, export = target.spec, target.export
    last_only = spec.parts[-1].outputs == ("logits",) and export.logits == "last"
    shards = _shards(target, shard_mb, last_only)
    on_cpu = Settings(False, "fp32", export.context_length, most_tokens(export), table=export.dtype)
    shared, steps = linking(
        target,
        on_cpu,
        lambda params, label: Step(COMPILE, params, label=label),
        constant_methods(target, fused_attention=False),
        without=on_device(spec),
    )
    for index, (shard, size) in enumerate(shards.items()):
        params, memory = Compile(shard, settings), _COMPILER_MEMORY + _COPIES * size
        steps[f"shard{index}"] = Step(stage, params, inputs, shard.label, memory, size)
    last_only &= len(spec.parts) - 1 in on_device(spec)
    joining = Link(**vars(shared), shards=tuple(shards), delegate=delegate, last_only=last_only)
    disk = sum(shards.values()) + sum(stored_bytes(target, n) for n in spec.shapes("table"))
    link = Step(_LINK, joining, {"tensors": inputs["tensors"], **steps}, disk=disk)
    if not last_only or most_tokens(export) == 1:
        return link, None
    scoring = replace(target, export=replace(export, logits="all"))
    twin, _ = link_steps(scoring, shard_mb, stage, settings, delegate, inputs)
    return link, replace(twin, label="all-logits twin")
