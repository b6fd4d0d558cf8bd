"""A family's methods in PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgemake.families.common.pooled import POOLINGS
from edgemake.graph.layout import Int8Inputs
from edgemake.graph.spec import ModelSpec
from edgemake.runtime.methods import Arrays, Methods

KEPT_BYTES = 1 << 30  # of the weights, from one call to the next


@dataclass(frozen=True)
class GraphOpener:
    """`rounded` names the layers whose inputs are rounded to int8."""

    spec: ModelSpec
    context: int
    rounded: Int8Inputs = ()

    def open(self, files: Mapping[str, Path]) -> Methods:
        """As in the file, only a call's last token gets the logits of a next token."""
        import torch

        from edgemake.checkpoint.weights import open_tensors
        from edgemake.interpreter.operations import Interpreter, Memory
        from edgemake.interpreter.reference import Reader, Values, int8_linear, run_part

        spec, linear = self.spec, int8_linear(self.rounded)
        read = Reader(weights := open_tensors(files, spec), KEPT_BYTES)
        memories, kept = [Memory(self.context) for _ in spec.parts], dict[int, Values]()

        def methods(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
            names = spec.methods[method].inputs
            has_state = "input_pos" in names
            states = [dict(zip(names, map(torch.from_numpy, each), strict=True)) for each in calls]
            for at, part in ((at, p) for at, p in enumerate(spec.parts) if p.method == method):
                held = Reader(weights, torch.inf) if calls[1:] else read
                for values in states:
                    start = int(values.get("input_pos", 0))
                    if is_last := has_state and part.outputs == ("logits",):
                        start, values["x"] = start + values["x"].shape[1] - 1, values["x"][:, -1:]
                    if start and at in kept:
                        values |= kept[at]
                        continue
                    memory = memories[at] if has_state else None
                    interpreter = Interpreter(held, product=linear, start=start, memory=memory)
                    values |= (outputs := run_part(part, interpreter, values))
                    kept.update({at: outputs} if part.graph.of("keep") else {})
            one_row = is_last or part.graph.of(*POOLINGS.values())
            rows = ([values[name] for name in part.outputs] for values in states)
            return [[(x[:, 0] if one_row else x).contiguous().numpy() for x in row] for row in rows]

        in_inference: Methods = torch.inference_mode()(methods)
        return in_inference
