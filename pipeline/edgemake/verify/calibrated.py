"""The stage that holds calibrated weights to the checkpoint's, by what they compute.

A method may move scales between tensors, and let one layer undo another's error, so weights cannot
be compared. The residual stream can: after each sublayer, against what plain rounding does to it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgemake.engine.step import Job
from edgemake.graph.layout import Int8Inputs, Layout
from edgemake.graph.patterns import groups
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.interpreter import reference
from edgemake.quant.orders import open_both
from edgemake.verify.expected_logits import probe_tokens
from edgemake.verify.rounding import fail, step_sizes
from edgemake.verify.steps import Quantization

_TOKENS = 48
_ALLOWED, _FLOOR = 2.0, 2e-3  # times plain rounding's error, and beyond that


@dataclass(frozen=True)
class _PlainlyRounded:
    weights: Weights
    layout: Layout

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        values = self.weights.read(name, rows)
        if name not in self.layout:
            return values
        steps = np.maximum(step_sizes(values, self.layout[name]), 1e-30)[..., None]
        rounded = np.round(values.reshape(*steps.shape[:2], -1) / steps) * steps
        return rounded.reshape(values.shape).astype(np.float32, copy=False)


def _writers(spec: ModelSpec) -> set[str]:
    """The matrices that write the residual stream, whose rows no method transforms."""
    found = set()
    for block in spec.blocks:
        sharing = groups(block.graph)
        folded = {
            name for group in sharing for name in (*group.scaled, *group.ordered, *group.values)
        }
        alone = (group.names[0] for group in sharing if len(group.names) == 1)
        found |= {block.prefix + name for name in alone if name not in folded}
    return {name for name in found if spec.weights[name].shape[0] == spec.dim}


@torch.no_grad()
def verify(job: Job[Quantization]) -> dict[str, Any]:
    params, spec = job.params, job.params.spec
    original, quantized = open_both(job.files, spec)
    tokens = torch.from_numpy(probe_tokens(job.files, spec.vocab_size, min(_TOKENS, spec.longest)))[
        None
    ]
    exact: dict[str, Tensor] = {}
    writers = _writers(spec)

    def errors(weights: Weights, rounded: Int8Inputs = ()) -> dict[str, float]:
        """The median token's relative error. The first weights given are the exact ones."""
        found, product, stream = {}, reference.int8_linear(rounded), torch.zeros(())

        def note(name: str, y: Tensor) -> None:
            wanted = exact.setdefault(name, y)
            distance = (y - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-20)
            found[name] = float(distance.median())

        def linear(name: str, x: Tensor, weight: Tensor) -> Tensor:
            nonlocal stream
            y = product(name, x, weight)
            if name in writers:
                note(name, stream := stream + y)
            return y

        hidden = reference.hidden_states(spec, weights, tokens, _TOKENS, linear=linear)
        logits = reference.logits(spec, weights, hidden, linear=linear)
        note("classifier", logits - logits.mean(-1, keepdim=True))
        return found

    errors(original)
    explained = errors(_PlainlyRounded(original, params.layout), params.rounded)
    ratios = []
    for name, error in errors(quantized).items():
        if not error <= (limit := _ALLOWED * explained[name] + _FLOOR):
            fix = "calibrate on more tokens; if it happens again, report it with the recipe"
            fail(f"model's output at {name}", error, limit, fix)
        ratios.append(error / limit)
    check = "each layer's output is as near to the checkpoint's as this scheme explains"
    return {"checks": [check], "figures": {"share_of_limit": max(ratios)}}
