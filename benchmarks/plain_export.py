"""The script that ExecuTorch's manual leads to: plain_export.py CHECKPOINT OUT.pte [SAMPLES.npz]

A text classifier gets 8da8w with 8-bit tables. With samples, an image classifier gets 8a8w.
"""

import sys
from pathlib import Path


def main(checkpoint: str, out: str, samples: str | None = None) -> None:
    import executorch.kernels.quantized  # noqa: F401
    import numpy as np
    import torch
    import transformers
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    class Logits(torch.nn.Module):
        def __init__(self, kind: type) -> None:
            super().__init__()
            self.model = kind.from_pretrained(checkpoint).eval()

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(*inputs).logits

    if samples:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        pictures = torch.from_numpy(np.load(samples)["pixel_values"])
        model, example = Logits(transformers.AutoModelForImageClassification), (pictures[:1],)
        settings = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
        model = torch.export.export(model, example).module()
        model = prepare_pt2e(model, xnnpack.XNNPACKQuantizer().set_global(settings))
        with torch.no_grad():
            for picture in pictures:
                model(picture[None])
        program = torch.export.export(convert_pt2e(model), example)
    else:
        from torchao import quantization as ao

        model = Logits(transformers.AutoModelForSequenceClassification)
        for module in model.modules():  # with one, the lookup finds no kernel
            module.padding_idx = None
        tables = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
        ao.quantize_(model, tables, lambda module, _: isinstance(module, torch.nn.Embedding))
        ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0)))
        example = tuple(torch.ones(1, 64, dtype=torch.int64) for _ in range(2))
        tokens = {1: torch.export.Dim.DYNAMIC(max=512)}
        program = torch.export.export(model, example, dynamic_shapes=((tokens, tokens),))
    edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    fused = exir.ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True)
    with Path(out).open("wb") as file:
        edge.to_executorch(fused).write_to_file(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
