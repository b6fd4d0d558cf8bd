"""llama.cpp as a peer, through the `llama-cpp-python` and `gguf` packages, which you install."""

import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import peer


def _name(theirs: str, layers: int) -> str:
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    return str(names.get_name(theirs, try_suffixes=(".weight",)))


def write_gguf(checkpoint: Path, path: Path) -> None:
    """A Llama in fp16, without a tokenizer."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((checkpoint / "config.json").read_text())
    writer, layers = gguf.GGUFWriter(path, "llama", use_temp_file=True), config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for shard in sorted(checkpoint.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            tensor = peer.in_pairs(config, name, tensor)
            stored = tensor.half() if tensor.dim() == 2 else tensor.float()
            writer.add_tensor(_name(name, layers), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def importance(model: Any, windows: Any) -> dict[str, Any]:
    """llama.cpp's importance matrix for a transformers model: each column's mean square input."""
    import torch

    found: dict[str, Any] = {}

    def record(name: str, x: Any) -> None:
        found[name] = found.get(name, 0) + x[0].square().mean(0).numpy() / len(windows)

    layers, linears = model.config.num_hidden_layers, model.model.named_modules(prefix="model")
    hooks = [
        module.register_forward_pre_hook(
            lambda _, inputs, name=name: record(_name(f"{name}.weight", layers), *inputs)
        )
        for name, module in linears
        if isinstance(module, torch.nn.Linear)
    ]
    with torch.inference_mode():
        for window in windows:
            model.model(window[None])
    for hook in hooks:
        hook.remove()
    return found


def quantize(source: Path, kind: str, columns: Mapping[str, Any]) -> Path:
    import llama_cpp

    params, path = llama_cpp.llama_model_quantize_default_params(), source.with_stem(kind)
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    entries = [
        (name.encode(), values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), len(values))
        for name, values in columns.items()
    ]
    if entries:  # an empty one ends them
        params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}")
    return path


class LlamaRunner:
    """edgemake's `Runner`, with llama.cpp's own defaults and a thread for each core."""

    def __init__(self, path: Path, context: int) -> None:
        import llama_cpp

        self._api = api = llama_cpp
        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        params = api.llama_context_default_params()
        params.n_ctx = params.n_batch = context
        params.n_threads = params.n_threads_batch = os.cpu_count()
        self._context = api.llama_init_from_model(model, params)
        self._batch = api.llama_batch_init(context, 0, 1)
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Any:
        api, batch = self._api, self._batch
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, position, -1)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at] = token, position + at
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            batch.logits[at] = every or at == len(tokens) - 1
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = (len(tokens) if every else 1, self._vocab)
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), shape).copy()
