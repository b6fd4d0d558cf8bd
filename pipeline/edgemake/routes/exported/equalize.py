"""Cross-layer equalization (Nagel et al., 2019), which leaves a model's results as they are.

int8 gives all channels of an activation one range, so a few large channels drown the others.
Scaling a channel down in the convolution that writes it, and up in those that read it, evens
them out.
"""

from collections.abc import Collection
from operator import attrgetter

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten
_CONVOLUTION = aten.conv2d.default
_SCALE_THROUGH = (aten.relu.default, aten.max_pool2d.default)  # f(s * x) = s * f(x) for s > 0
_LARGEST_FACTOR = 256.0


def _readers(node: Node) -> list[Node]:
    through = (_readers(user) if user.target in _SCALE_THROUGH else [user] for user in node.users)
    return [reader for each in through for reader in each]


def _owns_its_tensors(node: Node) -> bool:
    tensors = [each for each in node.args[1:3] if each is not None]
    return all(each.op == "get_attr" and len(each.users) == 1 for each in tensors)


def equalize(model: GraphModule, layers: Collection[Node]) -> None:
    """In place, among `layers`, whose batch norms must have been folded."""
    convolutions = [n for n in model.graph.nodes if n in layers and n.target == _CONVOLUTION]
    plain = {n for n in convolutions if _owns_its_tensors(n) and n.args[6:] in ((), (1,))}
    for node in filter(_owns_its_tensors, convolutions):
        if not (readers := _readers(node)) or not plain.issuperset(readers):
            continue
        kernel, *bias = (attrgetter(n.target)(model) for n in node.args[1:3] if n is not None)
        following = [attrgetter(reader.args[1].target)(model) for reader in readers]
        written = kernel.flatten(1).norm(dim=1) + (bias[0].relu() if bias else 0)
        read = torch.stack([w.abs().amax((0, 2, 3)) / w.abs().max() for w in following]).amax(0)
        factor = (written / read).sqrt().nan_to_num(0, 0)
        factor = (factor / factor.median()).nan_to_num(1, 1)
        # Powers of two, so that no weight is rounded.
        factor = factor.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR).log2().round().exp2()
        for tensor in (kernel, *bias):
            tensor.div_(factor.view(-1, *[1] * (tensor.dim() - 1)))
        for tensor in following:
            tensor.mul_(factor.view(1, -1, 1, 1))
