"""What a file of this route is compared with. Planning imports this, so torch comes in late."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from edgemake.formats.discover import Files
from edgemake.routes.exported.params import MODEL, Network
from edgemake.runtime.methods import Arrays, Methods, open_methods


def _methods(model: Any) -> Methods:
    import torch

    from edgemake.routes.exported.network import explained

    def methods(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        with torch.no_grad(), explained("the model fails on an input", "check the input", model):
            return [[y.numpy().copy() for y in model(*map(torch.tensor, each))] for each in calls]

    return methods


@dataclass(frozen=True)
class FloatOpener:
    """The model's own code, on the source's weights."""

    network: Network

    def open(self, files: Files) -> Methods:
        from edgemake.routes.exported.network import load

        return _methods(load(self.network, files, []))


@dataclass(frozen=True)
class ProgramOpener:
    """The quantized graph. Unless it `rounds`, its activations stay float."""

    rounds: bool

    def open(self, files: Files) -> Methods:
        from edgemake.routes.exported import program

        model = program.load(files).module(check_guards=False)
        for node in () if self.rounds else model.graph.nodes:
            if "dequantize_" in str(node.target) and ".quantize_" in str(node.args[0].target):
                node.replace_all_uses_with(node.args[0].args[0])
        model.graph.eliminate_dead_code()
        model.recompile()
        return _methods(model)


@dataclass(frozen=True)
class FileOpener:
    """Another tool's file has no model behind it, and can only be held to itself."""

    def open(self, files: Files) -> Methods:
        from edgemake.errors import Problem, VerificationError
        from edgemake.runtime.native import native_output

        def methods(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
            with native_output() as printed:
                try:
                    return own(method, calls)
                except RuntimeError as error:
                    detail = "\n".join([str(error), *printed().splitlines()[-5:]])
            fix = "check the inputs' shapes; `edgemake inspect` says what the file needs"
            raise VerificationError(Problem("ExecuTorch cannot run the file", fix, detail))

        own = open_methods(files[MODEL])
        return methods
