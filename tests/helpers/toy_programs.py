"""A toy language model, exported with each signature that tools give their .pte files.

It has a cache and depends on every earlier token and its position, yet lowers in about a second.
"""

import functools

import torch

from tiny import VOCAB

CONTEXT = 12


class Toy(torch.nn.Module):
    def __init__(self, logits="all", dtype=torch.float32):
        super().__init__()
        random = torch.Generator().manual_seed(0)
        self.logits, self.dtype = logits, dtype
        self.table = torch.nn.Parameter(torch.randn(VOCAB, 8, generator=random))
        self.classifier = torch.nn.Parameter(torch.randn(8, VOCAB, generator=random))
        self.mixing = torch.nn.Parameter(torch.rand(CONTEXT, CONTEXT, generator=random).tril())
        self.register_buffer("cache", torch.zeros(CONTEXT, 8))

    def forward(self, tokens, position=None):
        places = torch.arange(tokens.shape[1]) + (0 if position is None else position[:1])
        rows = torch.nn.functional.embedding(tokens[0], self.table)
        if position is None:
            cache = torch.zeros(CONTEXT, 8).index_put((places,), rows)
        else:
            cache = self.cache.index_put_((places,), rows)
        logits = (self.mixing[places] @ cache @ self.classifier).to(self.dtype)
        return logits[None] if self.logits == "all" else logits[-1:]


def expected_logits(tokens):
    with torch.no_grad():
        return Toy()(torch.tensor([tokens]))[0].numpy()


@functools.cache
def program(chunk=4, dynamic=True, cache=True, logits="all", half=False, external=False):
    """ExecuTorch's program manager for the toy."""
    from executorch.exir import ExecutorchBackendConfig, to_edge

    model = Toy(logits, torch.float16 if half else torch.float32)
    inputs = (torch.ones(1, chunk, dtype=torch.long), torch.tensor([0]))[: 1 + cache]
    shapes = ({1: torch.export.Dim("tokens", max=chunk)}, None)[: 1 + cache]
    with torch.no_grad():
        exported = torch.export.export(model, inputs, dynamic_shapes=shapes if dynamic else None)
    metadata = {"get_max_context_len": CONTEXT, "get_eos_ids": [2, 3], "get_bos_id": 1}
    edge = to_edge(exported, constant_methods=metadata)
    return edge.to_executorch(ExecutorchBackendConfig(external_constants=external))


def save(folder, **signature):
    made = program(**signature)
    path = folder / "model.pte"
    path.write_bytes(made.buffer)
    if signature.get("external"):
        made.write_tensor_data_to_file(str(folder))
        next(folder.glob("*.ptd")).rename(folder / "model.ptd")
    return path
