"""Tiny checkpoints made without torch: float with a SentencePiece tokenizer, GPTQ and AWQ."""

import io
import json

import numpy as np
from safetensors.numpy import save_file

import tiny

PROJECTIONS = {
    **{kind: f"self_attn.{kind}_proj" for kind in "qkvo"},
    **{kind: f"mlp.{kind}_proj" for kind in ("gate", "up", "down")},
}


def save_sentencepiece(folder, **options):
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": tiny.VOCAB,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
    }
    sentences = iter(tiny.TEXT.split(". "))
    SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, **settings | options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def float_tensors(config, seed=0):
    random = np.random.RandomState(seed)  # this generator's stream is frozen across versions
    dim, hidden = config["hidden_size"], config["intermediate_size"]
    kv = dim // config["num_attention_heads"] * config["num_key_value_heads"]
    sizes = [
        (dim, dim),
        (kv, dim),
        (kv, dim),
        (dim, dim),
        (hidden, dim),
        (hidden, dim),
        (dim, hidden),
    ]
    shapes = {"model.embed_tokens": (config["vocab_size"], dim), "model.norm": (dim,)}
    for layer in range(config["num_hidden_layers"]):
        block = dict(zip(PROJECTIONS.values(), sizes, strict=True))
        block |= {"input_layernorm": (dim,), "post_attention_layernorm": (dim,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    return {
        f"{name}.weight": (
            random.normal(0, shape[1] ** -0.5, shape)
            if shape[1:]
            else random.uniform(0.5, 1.5, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }


def configuration(**changes):
    family = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu"}
    return family | tiny.LLAMA | {"rope_theta": 10000.0, "max_position_embeddings": 2048} | changes


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True, parents=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    save_sentencepiece(folder)
    return folder


def save_float(folder, seed=0, **changes):
    config = configuration(**changes)
    return save(folder, float_tensors(config, seed), config)


def pack_words(values, bits=4, order=None):
    """Along the last axis, the first value lowest."""
    each = values.astype(np.uint32).reshape(len(values), -1, 32 // bits)
    words = np.zeros(each.shape[:2], np.uint32)
    for place, index in enumerate(order or range(32 // bits)):
        words |= each[..., index] << np.uint32(bits * place)
    return words.view(np.int32)


def save_packed(
    folder, form="gptq", *, bits=4, group=32, sym=False, desc_act=False, factors=(1,), **changes
):
    """`form` is gptq, gptqmodel (v1 as that library writes it), gptq_v2 or awq.

    Returns each linear's weights by canonical name. Unless `sym`, every zero point occurs.
    The scales of each matrix are multiplied by `factors`, which repeat.
    """
    random, config = np.random.RandomState(1), configuration(**changes)
    tensors, weights, top = float_tensors(config), {}, 2**bits
    for layer in range(config["num_hidden_layers"]):
        for kind, module in PROJECTIONS.items():
            prefix = f"model.layers.{layer}.{module}"
            rows, columns = tensors.pop(f"{prefix}.weight").shape
            g_idx = np.arange(columns, dtype=np.int32) // (group if group > 0 else columns)
            groups = g_idx[-1] + 1
            g_idx = random.permutation(g_idx) if desc_act else g_idx
            q = random.randint(top, size=(columns, rows))
            zeros = random.permutation(groups * rows).reshape(groups, rows) % top
            zeros = np.full_like(zeros, top // 2) if sym else zeros
            scales = (random.uniform(1, 3, zeros.shape) / top / columns**0.5).astype(np.float16)
            scales *= np.resize(factors, scales.shape)
            weight = scales[g_idx].astype(np.float32) * (q - zeros[g_idx]).astype(np.float32)
            weights[f"layers.{layer}.{kind}"] = weight.T
            parts = {"qweight": pack_words(q.T, bits).T, "qzeros": pack_words(zeros, bits)}
            if form == "awq":
                order = [0, 2, 4, 6, 1, 3, 5, 7]
                parts = {"qweight": pack_words(q, 4, order), "qzeros": pack_words(zeros, 4, order)}
            elif form == "gptq":
                parts["qzeros"] = pack_words((zeros - 1) % top, bits)
                parts["bias"] = np.zeros(rows, np.float16)
            elif form == "gptqmodel":
                parts["qzeros"] -= pack_words(np.ones_like(zeros), bits)
            parts |= {"scales": scales} if form == "awq" else {"scales": scales, "g_idx": g_idx}
            tensors |= {f"{prefix}.{k}": np.ascontiguousarray(v) for k, v in parts.items()}
    settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    if form == "awq":
        settings = {"bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    elif form == "gptqmodel":
        settings["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}
    elif form == "gptq_v2":
        settings["checkpoint_format"] = form
    if form != "gptq":
        config["quantization_config"] = settings | {"quant_method": form[:4]}
    save(folder, tensors, config)
    if form == "gptq":
        (folder / "quantize_config.json").write_text(json.dumps(settings))
    return weights
