"""Whether a model's KV cache can be fp16, judged from its weights. It imports no torch.

A norm's output has a known length, whatever the text. That bounds every key and value that a
matrix makes from it, so the answer holds for texts that no probe would try.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from edgemake.checkpoint.weights import open_weights
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Input, Job, Stage, Step
from edgemake.engine.store import Store
from edgemake.graph.ops import Part
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.linker.target import Target
from edgemake.recipe.schema.backend import CpuOptions
from edgemake.routes.protocol import output_of

_BOUND = Stage("cache-range", f"{__name__}:bound_caches", ("numpy",), light=True)
_LIMIT = 65504 / 4  # with room for RoPE's factors, an adapter, and what `guided` folds in
_NORMS = ("norm", "layer_norm")


def _largest(part: Part, index: int, weights: Weights) -> float:
    """What no value of that node can exceed."""
    nodes = part.graph.nodes
    node = nodes[index]

    def tensors(at: int) -> tuple[Floats, Floats]:
        """A node's weight and bias, which are 1 and 0 where it has none."""
        found = [weights.read(part.prefix + weight.name) for weight in nodes[at].weights]
        ones = np.ones(nodes[at].shape[-1], np.float32)
        return found[0] if found else ones, found[1] if found[1:] else 0 * ones

    if node.op in ("cache", "reshape", "slice", "scale", "rope"):
        factor = {"scale": abs(node.value), "rope": math.sqrt(2)}.get(node.op, 1)
        return factor * _largest(part, node.inputs[0], weights)
    if node.op in _NORMS:
        gain, bias = tensors(index)
        return float((np.abs(gain) * math.sqrt(len(gain)) + np.abs(bias)).max())
    if node.op == "linear" and nodes[node.inputs[0]].op in _NORMS:
        (matrix, bias), (gain, shift) = tensors(index), tensors(node.inputs[0])
        shifts = np.abs(np.einsum("ij,j->i", matrix, shift) + bias)
        lengths = np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, gain * gain) * len(gain))
        return float((lengths + shifts).max())
    return math.inf


def bound_caches(job: Job[ModelSpec]) -> dict[str, Any]:
    weights, parts = open_weights(job.files["weights"], job.params), job.params.parts
    caches = ((part, index) for part in parts for index in part.graph.of("cache"))
    return {"fits": all(_largest(*cache, weights) <= _LIMIT for cache in caches)}


def with_half_cache(target: Target, weights: Input, store: Store) -> Target:
    """`target` with an fp16 cache, if it is a quantized text model and its recipe names none."""
    options, export = target.options, target.export
    if not (
        isinstance(options, CpuOptions)
        and (options.name, options.kv_cache_bits) == ("xnnpack", None)
        and (export.dtype, export.link) == ("fp32", True)
        and target.scheme != "none"
        and target.spec.continues_text
    ):
        return target
    step = Step(_BOUND, target.spec, {"weights": weights}, memory=8 * target.spec.dim**2)
    with Engine(store) as engine:
        fits = output_of(engine.run([step]), step).result["fits"]
    return replace(target, options=replace(options, kv_cache_bits=16 if fits else 32))
