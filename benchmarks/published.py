"""Published models' shapes, by the name of their recipe: a model_type, and its config's fields."""

from typing import Any

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def _shape(kind: str, sizes: tuple[int, ...], **fields: Any) -> tuple[str, dict[str, Any]]:
    return kind, dict(zip(_SIZES, sizes, strict=True)) | fields


def _gemma4(period: int, sizes: tuple[int, ...], **fields: Any) -> tuple[str, dict[str, Any]]:
    types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (sizes[2] // period)
    return _shape("gemma4_text", sizes, layer_types=types, final_logit_softcapping=30.0, **fields)


_LLAMA2 = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_QWEN = {"tie_word_embeddings": True, "rope_theta": 1e7, "eos_token_id": 248044}
_LFM2 = {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_auto_adjust_ff_dim": False}

SHAPES = {
    "tinyllama": _shape("llama", (2048, 5632, 22, 32, 4, 32000), **_LLAMA2),
    "llama2-7b": _shape("llama", (4096, 11008, 32, 32, 32, 32000), **_LLAMA2),
    "gemma2-2b": _shape("gemma2", (2304, 9216, 26, 8, 4, 256000)),
    "gemma3-270m": _shape("gemma3_text", (640, 2048, 18, 4, 1, 262144), sliding_window=512),
    "gemma3-1b": _shape("gemma3_text", (1152, 6912, 26, 4, 1, 262144), sliding_window=512),
    "gemma3-4b": _shape("gemma3_text", (2560, 10240, 34, 8, 4, 262208), sliding_window=1024),
    "gemma4-e2b": _gemma4(
        5, (1536, 6144, 35, 8, 1, 262144), num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
    "gemma4-e4b": _gemma4(6, (2560, 10240, 42, 8, 2, 262144), num_kv_shared_layers=18),
    "qwen3_5-0_8b": _shape(
        "qwen3_5_text", (1024, 3584, 24, 8, 2, 248320), linear_num_value_heads=16, **_QWEN
    ),
    "qwen3_5-2b": _shape(
        "qwen3_5_text", (2048, 6144, 24, 8, 2, 248320), linear_num_value_heads=16, **_QWEN
    ),
    "qwen3_5-4b": _shape("qwen3_5_text", (2560, 9216, 32, 16, 4, 248320), **_QWEN),
    "lfm2-350m": _shape("lfm2", (1024, 4608, 16, 16, 8, 65536), **_LFM2),
    "lfm2-700m": _shape("lfm2", (1536, 6912, 16, 24, 8, 65536), **_LFM2),
    "lfm2-1_2b": _shape("lfm2", (2048, 8192, 16, 32, 8, 65536), **_LFM2),
    "lfm2_5-350m": _shape("lfm2", (1024, 4608, 16, 16, 8, 65536), **_LFM2),
    "lfm2_5-1_2b": _shape("lfm2", (2048, 8192, 16, 32, 8, 65536), **_LFM2),
    "lfm3-1_7b": _shape("lfm3", (2048, 7680, 24, 16, 4, 128000)),
    "smollm3-3b": _shape("smollm3", (2048, 11008, 36, 16, 4, 128256)),
    "olmo2-1b": _shape("olmo2", (2048, 8192, 16, 16, 16, 100352), max_position_embeddings=4096),
    "ministral3-3b": _shape(
        "ministral3", (3072, 9216, 26, 32, 8, 131072), tie_word_embeddings=True
    ),
}


def describe(name: str, layers: int | None = None) -> tuple[Any, dict[str, tuple[int, ...]]]:
    """transformers' config, and the shapes of the tensors that it would save."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, fields = SHAPES[name]
    config = AutoConfig.for_model(
        kind, **fields | ({"num_hidden_layers": layers} if layers else {})
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    return config, shapes
