"""Every option of ExecuTorch's exporter: its key in an LlmConfig, its flags and its default.

Importing the exporter's own parser would import torch, so a test holds this table to it.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """`why` says why a recipe has no such key. A `moot` option is not missed."""

    key: str
    flags: str = ""
    default: Any = None
    kind: type = str
    why: str = ""
    moot: bool = False


def _switch(key: str, flags: str = "", why: str = "", *, moot: bool = False) -> Option:
    return Option(key, flags, False, bool, why, moot)


_PREQUANTIZED = "SpinQuant and QAT checkpoints are not read; give the float checkpoint"
_FLOAT_CACHE = "only xnnpack in fp32 has an int8 KV cache, with scales found as it runs"
_PRUNING = "a recipe cuts the vocabulary with export.vocabulary, not with a map"
_DEBUGGING = "it serves to debug the exporter"
_TORCHAO = "there is no backend for torchao's own kernels"
_OWN_GRAPH = "edgemake lays out the graph itself"
_OWN_TEXT = "set quant.calibration.text to a file, or let the model write its own text"
_METHODS = "a program has one forward method"
_ADAPTER = "the adapter's adapter_config.json states it"
_NNCF = "NNCF is not used; quant.method=gptq is the calibrated method"
_NO_BACKEND = "edgemake has no such backend"

_ALL = (
    Option("base.model_class", "--model", "llama3"),
    Option("base.params", "-p --params"),
    Option("base.checkpoint", "-c --checkpoint"),
    Option("base.tokenizer_path", "-t --tokenizer_path"),
    Option("base.metadata", "-m --metadata"),
    Option("base.lora_config.adapter_checkpoint", "--adapter_checkpoint"),
    Option("base.lora_config.adapter_config", "--adapter_config", why="no adapter is given"),
    Option("base.lora_config.lora_rank", "", 0, int, _ADAPTER),
    Option("base.lora_config.lora_alpha", "", 0, int, _ADAPTER),
    Option("base.lora_config.target_modules", "", [], list, _ADAPTER),
    Option("base.lora_config.adapter_quant", why="an adapter is merged, then quantized"),
    Option("base.use_lora", "-lora --use_lora", 0, int, _PREQUANTIZED),
    Option("base.preq_mode", "--preq_mode", why=_PREQUANTIZED),
    Option("base.preq_group_size", "--preq_group_size", 32, int, _PREQUANTIZED),
    Option("base.preq_embedding_quantize", "--preq_embedding_quantize", "8,0", why=_PREQUANTIZED),
    Option("model.dtype_override", "-d --dtype-override", "fp32"),
    Option("model.enable_dynamic_shape", "--disable_dynamic_shape", True, bool),
    _switch("model.use_kv_cache", "-kv --use_kv_cache"),
    _switch(
        "model.use_sdpa_with_kv_cache",
        "--use_sdpa_with_kv_cache",
        "the backend decides how attention runs",
        moot=True,
    ),
    _switch("model.use_shared_embedding", "--use_shared_embedding", _TORCHAO),
    _switch("model.expand_rope_table", "--expand_rope_table", _OWN_GRAPH, moot=True),
    Option("model.use_attention_sink", "--use_attention_sink", why="the KV cache never evicts"),
    Option("model.output_prune_map", "--output_prune_map", why=_PRUNING),
    Option("model.input_prune_map", "--input_prune_map", why=_PRUNING),
    _switch("model.quantize_kv_cache", "--quantize_kv_cache", _FLOAT_CACHE),
    _switch("model.static_quantize_kv_cache", "--static_quantize_kv_cache", _FLOAT_CACHE),
    Option(
        "model.static_quantize_kv_cache_scale",
        "--static_quantize_kv_cache_scale",
        1 / 127,
        float,
        _FLOAT_CACHE,
    ),
    Option("model.local_global_attention", "--local_global_attention", None, list),
    _switch(
        "model.use_moe_quantized_op", "--use_moe_quantized_op", "mixtures of experts are not built"
    ),
    Option("export.max_seq_length", "--max_seq_length", 128, int),
    Option("export.max_context_length", "--max_context_length", 128, int),
    Option(
        "export.output_dir", "-o --output-dir", ".", why="give the folder to `edgemake build --out`"
    ),
    Option("export.output_name", "-n --output_name"),
    Option(
        "export.so_library",
        "-s --so_library",
        why="the quantized operators are found without it",
        moot=True,
    ),
    _switch("export.export_only", "--export_only", "a build always ends in a .pte"),
    Option("export.foundation_weights_file"),
    Option("export.lora_weights_file", why="an adapter is merged into the weights"),
    _switch("debug.profile_memory", "--profile_memory", _DEBUGGING),
    Option("debug.profile_path", "-prof --profile_path", why=_DEBUGGING),
    _switch("debug.generate_etrecord", "--generate_etrecord", "a linked program has no ETRecord"),
    _switch("debug.generate_full_logits", "--generate_full_logits"),
    _switch("debug.verbose", "-v --verbose", "`edgemake build -v` does that", moot=True),
    Option("multimethod.methods", "", [], list, _METHODS),
    _switch("multimethod.share_mutable_buffers", "", _METHODS),
    Option("quantization.qmode", "-qmode --quantization_mode"),
    Option("quantization.embedding_quantize", "-E --embedding-quantize"),
    Option("quantization.pt2e_quantize", "--pt2e_quantize", why="another option sets the scheme"),
    Option("quantization.group_size", "-G --group_size", None, int, "this scheme has no groups"),
    Option("quantization.use_spin_quant", "-sq --use_spin_quant", why=_PREQUANTIZED),
    _switch("quantization.use_qat", "-qat --use_qat", _PREQUANTIZED),
    Option("quantization.quantize_scope", "", "full", why=_NO_BACKEND),
    Option("quantization.calibration_tasks", "--calibration_tasks", None, list, _OWN_TEXT),
    Option(
        "quantization.calibration_limit",
        "--calibration_limit",
        None,
        int,
        "quant.calibration.tokens is the amount of text",
    ),
    Option(
        "quantization.calibration_seq_length",
        "--calibration_seq_length",
        None,
        int,
        "quant.calibration.tokens is the amount of text",
    ),
    Option(
        "quantization.calibration_data", "--calibration_data", "Once upon a time", why=_OWN_TEXT
    ),
    Option("quantization.use_hqq", "", True, bool, "this scheme has no scale search", moot=True),
    _switch("backend.xnnpack.enabled", "-X --xnnpack", "a recipe has one backend"),
    Option(
        "backend.xnnpack.extended_ops",
        "--xnnpack-extended-ops",
        True,
        bool,
        "all that XNNPACK can run is delegated to it",
    ),
    _switch(
        "backend.xnnpack.enable_bf16", "--xnnpack-enable-bf16", "export.dtype alone sets the type"
    ),
    _switch("backend.coreml.enabled", "--coreml", "a recipe has one backend"),
    _switch(
        "backend.coreml.enable_state",
        "--coreml-enable-state",
        "backend.minimum_os decides that",
        moot=True,
    ),
    _switch("backend.coreml.preserve_sdpa", "--coreml-preserve-sdpa", _OWN_GRAPH, moot=True),
    Option(
        "backend.coreml.quantize",
        "--coreml-quantize",
        why="another option sets the scheme, or the backend is not coreml",
    ),
    Option("backend.coreml.ios", "--coreml-ios", 15, int, "the backend is not coreml"),
    Option(
        "backend.coreml.compute_units",
        "--coreml-compute-units",
        "cpu_only",
        why="the backend is not coreml",
    ),
    _switch("backend.vulkan.enabled", "-V --vulkan", "a recipe has one backend"),
    _switch("backend.vulkan.force_fp16", "--vulkan-force-fp16", "export.dtype alone sets the type"),
    _switch("backend.qnn.enabled", "--qnn", "a recipe has one backend"),
    _switch("backend.qnn.use_sha", "--use_qnn_sha", _OWN_GRAPH, moot=True),
    _switch("backend.qnn.use_qnn_sha", "", _OWN_GRAPH, moot=True),
    Option("backend.qnn.soc_model", "--soc_model", "SM8650", why="the backend is not qnn"),
    Option(
        "backend.qnn.optimized_rotation_path",
        "--optimized_rotation_path",
        why="no rotation is read from a file",
    ),
    Option(
        "backend.qnn.num_sharding",
        "--num_sharding",
        0,
        int,
        "backend.shard_mb sets the shards, by size",
    ),
    _switch("backend.openvino.enabled", "--openvino", "a recipe has one backend"),
    Option(
        "backend.openvino.device", "--openvino_device", "CPU", why="OpenVINO builds are for the CPU"
    ),
    Option(
        "backend.openvino.nncf_compression_group_size", "", 32, int, "this scheme has no groups"
    ),
    _switch("backend.openvino.openvino_awq", "--openvino_awq", _NNCF),
    _switch("backend.openvino.openvino_scale_estimation", "--openvino_scale_estimation", _NNCF),
    _switch(
        "backend.torchao.use_torchao_kernels_linear",
        "--use-torchao-kernels-linear --use-torchao-kernels",
        _TORCHAO,
    ),
    _switch(
        "backend.torchao.use_torchao_kernels_tied_embedding",
        "--use-torchao-kernels-tied-embedding",
        _TORCHAO,
    ),
    _switch("backend.tosa.enabled", "", _NO_BACKEND),
    Option("backend.tosa.version", "", "TOSA-1.0+INT", why=_NO_BACKEND),
    _switch("backend.ethosu.enabled", "", _NO_BACKEND),
    Option("backend.ethosu.target", "", "ethos-u85-128", why=_NO_BACKEND),
    Option("backend.ethosu.memory_mode", "", "default", why=_NO_BACKEND),
    Option("backend.ethosu.system_config", "", "default", why=_NO_BACKEND),
    Option("backend.ethosu.extra_flags", "", [], list, _NO_BACKEND),
    _switch("backend.vgf.enabled", "--vgf --arm-vgf", _NO_BACKEND),
    Option("backend.vgf.compile_spec", "--vgf-compile-spec", "TOSA-1.0+INT", why=_NO_BACKEND),
    Option("backend.vgf.compiler_flags", "", [], list, _NO_BACKEND),
    Option("backend.vgf.quantize_scope", "--vgf-quantize-scope", "full", why=_NO_BACKEND),
    _switch("backend.mlx.enabled", "--mlx", _NO_BACKEND),
    _switch("backend.samsung.enabled", "--samsung", _NO_BACKEND),
    Option("backend.samsung.samsung_chipset", "--samsung_chipset", "E9965", why=_NO_BACKEND),
)

OPTIONS = {option.key: option for option in _ALL}
