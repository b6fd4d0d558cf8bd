"""ExecuTorch's own exporter, set up to build what edgemake builds."""

import json
import sys
from pathlib import Path
from typing import Any

NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


Tensors = dict[str, Any]


def in_pairs(config: dict[str, Any], name: str, tensor: Any) -> Any:
    """The rows that RoPE turns together are adjacent in Meta's form, and not in halves."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return tensor
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    return tensor.view(-1, 2, half, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)


def _llama(config: dict[str, Any], tensors: Tensors) -> tuple[str, Tensors, dict[str, Any]]:
    state = {}
    for name, tensor in tensors.items():
        tensor = in_pairs(config, name, tensor)
        for theirs, meta in NAMES.items():
            name = name.replace(theirs, meta)
        state[name] = tensor
    state.setdefault("output.weight", state["tok_embeddings.weight"])
    return "llama2", state, {}


def _lfm2(config: dict[str, Any], tensors: Tensors) -> tuple[str, Tensors, dict[str, Any]]:
    from executorch.examples.models.lfm2.convert_weights import lfm_2_to_meta

    return "lfm2_1_2b", lfm_2_to_meta(tensors), _HYBRID | {"layer_types": config["layer_types"]}


def _qwen3_5(config: dict[str, Any], tensors: Tensors) -> tuple[str, Tensors, dict[str, Any]]:
    from executorch.examples.models.qwen3_5.convert_weights import qwen_3_5_to_meta

    same = [key for key in config if key.startswith("linear_")] + ["head_dim", "layer_types"]
    params = _HYBRID | {key: config[key] for key in same}
    params["partial_rotary_factor"] = config["rope_parameters"]["partial_rotary_factor"]
    params |= {"use_q_gate": True, "rms_norm_add_unit_offset": True}
    return "qwen3_5_0_8b", qwen_3_5_to_meta(tensors), params


_HYBRID = {"use_hf_rope": True, "use_qk_norm": True, "qk_norm_before_rope": True}
_FAMILIES = {"llama": _llama, "lfm2": _lfm2, "qwen3_5_text": _qwen3_5}


def prepare(checkpoint: Path, work: Path, context: int = 1024) -> list[str]:
    """Convert a Hugging Face checkpoint to Meta's form, untimed; return the export_llm command."""
    import torch
    from safetensors.torch import load_file

    config, tensors = json.loads((checkpoint / "config.json").read_text()), {}
    for shard in sorted(checkpoint.glob("*.safetensors")):
        tensors |= load_file(shard)
    model_class, state, params = _FAMILIES[config["model_type"]](config, tensors)
    work.mkdir(parents=True, exist_ok=True)
    torch.save(state, work / "weights.pth")
    params |= {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "vocab_size": config["vocab_size"],
        "norm_eps": config.get("rms_norm_eps") or config["norm_eps"],
        "rope_theta": config.get("rope_parameters", config)["rope_theta"],
    }
    (work / "params.json").write_text(json.dumps(params))
    ids = {"get_bos_id": config["bos_token_id"] or 0, "get_eos_ids": [config["eos_token_id"]]}
    settings = {
        "base": {
            "model_class": model_class,
            "checkpoint": str(work / "weights.pth"),
            "params": str(work / "params.json"),
            "metadata": json.dumps(ids),
        },
        "model": {
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": True,
            "dtype_override": "fp32",
            "enable_dynamic_shape": model_class != "qwen3_5_0_8b",  # which takes a token a call
        },
        "quantization": {"qmode": "8da4w", "group_size": 32, "embedding_quantize": "8,0"},
        "export": {
            "max_seq_length": context,
            "max_context_length": context,
            "output_name": str(work / "model.pte"),
        },
        "backend": {"xnnpack": {"enabled": True, "extended_ops": True}},
    }
    (work / "export.yaml").write_text(json.dumps(settings))
    module = "executorch.extension.llm.export.export_llm"
    return [sys.executable, "-m", module, "--config", str(work / "export.yaml")]
