"""A stand-in for a GPU. Its tensors are computed on the CPU, but keep a GPU's rules: they do not
mix with the CPU's, and NumPy cannot read them. It says nothing of a GPU's kernels or memory."""

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")  # the only other device that every build of torch knows
_CPU = torch.device("cpu")
_aten = torch.ops.aten
# As on CUDA, these take the CPU's tensors as sources or as indices.
_CROSSING = {_aten.copy_, _aten.index, _aten.index_put_, _aten._index_put_impl_}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        made = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        made.held = held
        return made

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("used outside SecondDevice")


class SecondDevice(TorchDispatchMode):
    """`calls` counts the operations that ran on it."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        there = [x for x in tensors if isinstance(x, Elsewhere)]
        here = [x for x in tensors if not isinstance(x, Elsewhere) and x.dim()]
        if there and here and func.overloadpacket not in _CROSSING:
            raise RuntimeError(f"{func} got tensors on two devices")
        asked = [x for x in leaves if isinstance(x, torch.device)]
        stays = asked == [DEVICE] if asked else bool(there)
        bare = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs or {}))
        bare, named = tree_map_only(torch.device, lambda _: _CPU, bare)
        result = func(*bare, **named)
        if not stays:
            return result
        self.calls += 1
        if torch.Tag.inplace_view in func.tags:  # the wrapper's shape must follow
            with no_dispatch():
                func(*args, **named)
        given = {id(x): x for x in here if there} | {id(x.held): x for x in there}
        with torch.inference_mode(False):
            return tree_map_only(
                torch.Tensor, lambda x: given[id(x)] if id(x) in given else Elsewhere(x), result
            )
