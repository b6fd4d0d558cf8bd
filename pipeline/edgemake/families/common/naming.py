"""Each way of naming a model's tensors, as a table. A tensor is used, dropped or reported."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


@dataclass(frozen=True)
class Scheme:
    """Module names against canonical ones. Where two share a canonical name, the first is usual."""

    layers: str
    outer: Mapping[str, str]
    block: Mapping[str, str]
    name: str = "Hugging Face"
    rope_order: Literal["halves", "pairs"] = "halves"
    weight: str = "weight"  # what a norm calls its parameter
    prefix: str = ""  # usual before all but the classifier
    bare: tuple[str, ...] = ()  # canonical names whose entry is a tensor's, not a module's
    # Other networks in the checkpoint, by the prefix of their canonical names. Theirs is required.
    towers: Mapping[str, "Scheme"] = field(default_factory=dict)

    def canonical(self, stored: str) -> str | None:
        """`stored` is unwrapped."""
        for prefix, tower in self.towers.items():
            if stored.startswith(tower.prefix) and (name := tower.canonical(stored)):
                return prefix + name
        prefix, table, stored = "", self.outer, unwrap(stored.removeprefix(self.prefix))
        layers = re.escape(unwrap(self.layers))
        if match := re.fullmatch(rf"{layers}\.(0|[1-9][0-9]{{0,3}})\.(.+)", stored):
            prefix, table, stored = f"layers.{match[1]}.", self.block, match[2]
        if table.get(stored) in self.bare:
            return prefix + table[stored]
        module, _, parameter = stored.rpartition(".")
        if (short := table.get(module)) is None:
            return None
        if parameter in ("bias", "beta"):  # beta and gamma are TensorFlow's
            return f"{prefix}{short}.bias"
        return prefix + short if parameter in (self._parameter(short), "gamma") else None

    def stored(self, canonical: str) -> str:
        """The usual name in this scheme, for messages."""
        name = canonical.removesuffix(".bias")
        *layer, short = name.split(".")
        table = self.block if layer else self.outer
        if layer[:1] not in ([], ["layers"]) or short not in table.values():
            prefix = max(
                (each for each in self.towers if name.startswith(each)), key=len, default=""
            )
            tower = self.towers.get(prefix)
            return tower.stored(canonical.removeprefix(prefix)) if tower else canonical
        module = next(module for module, known in table.items() if known == short)
        prefix = f"{self.layers}.{layer[1]}." if layer else ""
        prefix = prefix if short in ("classifier", "score") else self.prefix + prefix
        if short in self.bare:
            return prefix + module
        return f"{prefix}{module}.{self._parameter(short) if name == canonical else 'bias'}"

    def _parameter(self, short: str) -> str:
        return self.weight if short.endswith("norm") else "weight"


_HF_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.qkv_proj": "qkv",
    "self_attn.o_proj": "o",
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.gate_up_proj": "gate_up",
    "mlp.down_proj": "down",
}
HUGGING_FACE = Scheme(
    "layers",
    {"embed_tokens": "embedding", "norm": "norm", "lm_head": "classifier"},
    _HF_BLOCK,
    prefix="model.",
)
META = Scheme(
    "layers",
    {"tok_embeddings": "embedding", "norm": "norm", "output": "classifier"},
    {
        "attention_norm": "attn_norm",
        "attention.wq": "q",
        "attention.wk": "k",
        "attention.wv": "v",
        "attention.wo": "o",
        "attention.q_norm_fn": "q_norm",
        "attention.k_norm_fn": "k_norm",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "gate",
        "feed_forward.w3": "up",
        "feed_forward.w2": "down",
    },
    "Meta",
    "pairs",
)
TORCHTUNE = Scheme(
    "layers",
    {"tok_embeddings": "embedding", "norm": "norm", "output": "classifier"},
    {
        "sa_norm": "attn_norm",
        "attn.q_proj": "q",
        "attn.k_proj": "k",
        "attn.v_proj": "v",
        "attn.output_proj": "o",
        "attn.q_norm": "q_norm",
        "attn.k_norm": "k_norm",
        "mlp_norm": "ffn_norm",
        "mlp.w1": "gate",
        "mlp.w3": "up",
        "mlp.w2": "down",
    },
    "torchtune",
    "pairs",
    weight="scale",
)
SCHEMES = (HUGGING_FACE, META, TORCHTUNE)


def hugging_face(
    block: Mapping[str, str], outer: Mapping[str, str] | None = None, **changes: Any
) -> tuple[Scheme]:
    """The one scheme of a family whose names differ from Llama's by these."""

    def merged(own: Mapping[str, str], usual: Mapping[str, str]) -> dict[str, str]:
        return {**own, **{key: name for key, name in usual.items() if key not in own}}

    block, outer = merged(block, HUGGING_FACE.block), merged(outer or {}, HUGGING_FACE.outer)
    return (replace(HUGGING_FACE, block=block, outer=outer, **changes),)


# Buffers that follow from the parameters, and are computed again.
DROPPED = {
    "RoPE frequencies": r"(.*\.)?(rotary_emb\.(original_)?inv_freq|rope\.freqs)",
    "RoPE tables": r"(.*\.)?(freqs_(cos|sin|cis)|rotary_emb\.(cos|sin)_cached)",
    "attention masks": r"(.*\.)?((causal_)?mask|attn\.(masked_)?bias)",
    "KV caches": r"(.*\.)?([kv]_cache|cache_[kv]|cache_pos)",
}
# What a checkpoint may hold beside its text model.
TOWERS = re.compile(
    r"(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp"
    r"|vision_model|connector)\."
)

# DistributedDataParallel, torch.compile, FSDP, activation checkpointing, PEFT, and transformers.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|_fsdp_wrapped_module|base_model|model|language_model|text_model"
    r"|transformer)\.)+"
    r"|(?<=\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer|original_module)\."
)


def unwrap(stored: str) -> str:
    """A tensor's name without what training wrappers add to it."""
    return _WRAPPERS.sub("", stored)


def drop_rule(name: str) -> str | None:
    return next((rule for rule, names in DROPPED.items() if re.fullmatch(names, name)), None)


def best_scheme(names: Iterable[str], schemes: Sequence[Scheme]) -> Scheme:
    listed = list(names)
    for scheme in schemes:
        if all(scheme.canonical(name) for name in listed):
            return scheme
    return max(schemes, key=lambda scheme: sum(bool(scheme.canonical(name)) for name in listed))
