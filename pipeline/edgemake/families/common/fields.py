"""The fields of a config that all decoders share: read, harmless or refused."""

import re
from typing import Any

from edgemake.formats.fields import (
    AMOUNT,
    COUNT,
    FLAG,
    IDS,
    INDEX,
    NUMBER,
    NUMBERS,
    TEXT,
    TEXTS,
    Kind,
)

# A parameter's name (Meta's, else ExecuTorch's or Hugging Face's), kind and other spellings.
# "rope." stands for the objects rope_scaling and rope_parameters.
FIELDS: dict[str, tuple[Kind, tuple[str, ...]]] = {
    "model_type": (TEXT, ()),
    "dim": (COUNT, ("hidden_size",)),
    "hidden_dim": (COUNT, ("intermediate_size",)),
    "multiple_of": (COUNT, ()),
    "ffn_dim_multiplier": (NUMBER, ()),
    "n_layers": (COUNT, ("num_hidden_layers",)),
    "n_heads": (COUNT, ("num_attention_heads",)),
    "n_kv_heads": (COUNT, ("num_key_value_heads",)),
    "head_dim": (COUNT, ()),
    "vocab_size": (COUNT, ()),
    "norm_eps": (NUMBER, ("rms_norm_eps",)),
    "max_seq_len": (COUNT, ("max_position_embeddings", "max_sequence_length", "max_context_len")),
    "tie_word_embeddings": (FLAG, ("tied_embeddings",)),
    "attention_qkv_bias": (FLAG, ("attention_bias",)),
    "mlp_bias": (FLAG, ()),
    "use_qk_norm": (FLAG, ()),
    "qk_norm_before_rope": (FLAG, ()),
    "sliding_window": (COUNT, ()),
    "use_sliding_window": (FLAG, ()),
    "max_window_layers": (INDEX, ()),
    "layer_types": (TEXTS, ()),
    "use_hf_rope": (FLAG, ()),
    "rope_theta": (NUMBER, ("rope.rope_theta", "rope_freq_base")),
    "partial_rotary_factor": (NUMBER, ("rope.partial_rotary_factor",)),
    "rope_type": (TEXT, ("rope.rope_type", "rope.type")),
    "use_scaled_rope": (FLAG, ()),
    "rope_scale_factor": (NUMBER, ("rope.factor", "rope_scaling_factor")),
    "low_freq_factor": (NUMBER, ("rope.low_freq_factor",)),
    "high_freq_factor": (NUMBER, ("rope.high_freq_factor", "rope_high_freq_factor")),
    "original_max_position_embeddings": (COUNT, ("rope.original_max_position_embeddings",)),
    "rope_scaling_short_factor": (NUMBERS, ("rope.short_factor",)),
    "rope_scaling_long_factor": (NUMBERS, ("rope.long_factor",)),
    "rope_scaling_attention_factor": (NUMBER, ("rope.attention_factor",)),
    "rope_beta_fast": (NUMBER, ("rope.beta_fast",)),
    "rope_beta_slow": (NUMBER, ("rope.beta_slow",)),
    "rope_mscale": (AMOUNT, ("rope.mscale",)),
    "rope_mscale_all_dim": (AMOUNT, ("rope.mscale_all_dim",)),
    "rope_truncate": (FLAG, ("rope.truncate",)),
    "bos_id": (INDEX, ("bos_token_id",)),
    "eos_ids": (IDS, ("eos_token_id",)),
}
SPELLINGS = {other: name for name, (_, others) in FIELDS.items() for other in (name, *others)}
LOCAL = "local_"  # before the name of a RoPE field: it is that of the layers with a window
ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
# The spellings that transformers reads of any family. A family's DEFAULTS name its others.
TRANSFORMERS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "  # noqa: SIM905
    "head_dim vocab_size max_position_embeddings tie_word_embeddings attention_bias mlp_bias "
    "sliding_window rope_theta partial_rotary_factor original_max_position_embeddings "
    "bos_token_id eos_token_id".split()
)
DEFAULTS = {"attention_bias": False, "mlp_bias": False}

# Fields that change the maths, with the values that leave it as the decoder has it. So does null.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "act_fn": ("silu",),
    "norm_type": ("rmsnorm",),
    "attention_type": ("mha", "static"),
    "model_architecture": ("llamaforcausallm",),
    **dict.fromkeys(("is_causal", "use_ffn_norm", "qk_norm_affine"), (True,)),
    **dict.fromkeys(("apply_embedding", "apply_output"), (True,)),
    **dict.fromkeys(
        "embedding_multiplier residual_multiplier logits_scaling logit_scale scale_emb "  # noqa: SIM905
        "embedding_scale_factor scale_query_by".split(),
        (1,),
    ),
    **dict.fromkeys(
        "alibi attention_chunk_size attention_multiplier attn_logit_softcapping clip_qkv "  # noqa: SIM905
        "cross_attention_layers dual_chunk_attention_config final_logit_softcapping "
        "headwise_attn_output_gate input_prune_map is_encoder_decoder add_cross_attention "
        "kv_lora_rank lm_head_bias local_rope_theta lora_args moe moe_args no_rope_layer_interval "
        "no_rope_layers norm_zero_centered_gamma normalize_tok_embeddings num_experts "
        "num_kv_shared_layers num_local_experts output_bias output_linear_intermediate_dim "
        "output_prune_map output_soft_cap_temp parallel_attn post_attention_norm post_ffn_norm "
        "quantization_args query_pre_attn_scalar rms_norm_add_unit_offset rope_interleaved "
        "rope_local_base_freq scale_depth sliding_window_pattern text_config use_attn_o_gate "
        "use_attn_o_norm use_bidirectional_attention use_ffn_learnable_scales use_mrope use_q_gate "
        "use_residual_gate vision_config vision_encoder".split(),
        (False,),
    ),
}

# For training, generation or bookkeeping. Quantization is known by the tensors.
HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_version)|(torch_)?dtype|initializer_range|use_cache|pretraining_tp"
    r"|(pad|unk|sep)_token_id|is_llama_config|transformers\.js_config|quantization(_config)?"
    r"|unsloth_.*|max_batch_size|use_kv_cache|use_sdpa_with_kv_cache_op|enable_dynamic_shape"
    r"|generate_full_logits|attn_implementation|gradient_checkpointing|output_(attentions"
    r"|hidden_states)|return_dict|id2label|label2id|cache_implementation|interpolate_factor"
    r"|full_attn_mod|(bos|eos)_(idx|count)|max_length|temperature|top_[kp]|do_sample|device"
    r"|rope\.max_position_embeddings"
    # transformers 4 writes all its defaults into a nested config.
    r"|.*_penalty|(encoder_)?no_repeat_ngram_size|num_(beams|beam_groups|return_sequences)"
    r"|chunk_size_feed_forward|early_stopping|is_decoder|min_length|output_scores|pruned_heads"
    r"|remove_invalid_values|return_dict_in_generate|tf_legacy_loss|tie_encoder_decoder"
    r"|torchscript|typical_p|use_bfloat16"
)
