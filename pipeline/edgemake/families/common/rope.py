"""From stated parameters to a `Rope`."""

import math
from dataclasses import replace
from typing import Any

from edgemake.errors import Problem
from edgemake.families.common.stated import Found
from edgemake.graph.rope import Rope

_LONG_FACTORS = ("rope_scaling_short_factor", "rope_scaling_long_factor")
_LLAMA_3_2 = ((2048, 16), (3072, 28))  # dim and layers of 1B and 3B


def read_rope(found: Found, head_dim: int, *, partial: bool) -> Rope:
    """`partial` says whether the family applies partial_rotary_factor."""
    theta = found.announced("rope_theta", 10000.0, "as in Llama 2 (Llama 3 has 500000)")
    kind = _kind(found)
    dim = _turned_channels(found, head_dim, partial, whole=kind == "proportional")
    return _KINDS[kind](found, Rope(theta, dim, kind))


def _needed(found: Found, rope: Rope, name: str) -> Any:
    if found.value(name) is None:
        message = f"{rope.kind} RoPE scaling needs {name}, which is not stated"
        found.problems.append(Problem(message, f"set params.{name}"))
    return found.value(name, 2)


def _default(found: Found, rope: Rope) -> Rope:
    factor = found.stated.get("rope_scale_factor")
    switched = "rope_type" in found.stated or "use_scaled_rope" in found.stated
    if factor and factor.value not in (None, 1) and (factor.file is None or not switched):
        fix = "set params.rope_type to linear, llama3 or yarn, or remove the factor"
        found.object_to("rope_scale_factor", ", but no kind of RoPE scaling is turned on", fix)
    return rope


def _linear(found: Found, rope: Rope) -> Rope:
    return replace(rope, factor=_needed(found, rope, "rope_scale_factor"))


def _proportional(found: Found, rope: Rope) -> Rope:
    share = min(found.value("partial_rotary_factor", 1.0), 1.0)
    return replace(rope, factor=found.value("rope_scale_factor", 1.0), share=share)


def _llama3(found: Found, rope: Rope) -> Rope:
    # Meta's params.json only says use_scaled_rope.
    small = (found.usual["norm"][0], found.n_layers) in _LLAMA_3_2
    default, model = (32.0, "3.2 1B and 3B") if small else (8.0, "3.1 and 3.3")
    factor = found.announced("rope_scale_factor", default, f"as in Llama {model}")
    low, high = found.value("low_freq_factor", 1.0), found.value("high_freq_factor", 4.0)
    if high <= low:
        message = f"high_freq_factor, {high:g}, must be above low_freq_factor, {low:g}"
        found.problems.append(Problem(message, "correct them; Llama 3 has 4 and 1"))
    length = found.stated.get("max_seq_len")  # transformers falls back on that, and Meta on 8192
    usual = length.value if length and length.spelling == "max_position_embeddings" else None
    original = found.value("original_max_position_embeddings", usual or 8192)
    return Rope(rope.theta, rope.dim, "llama3", factor, low, high, original)


def _yarn(found: Found, rope: Rope) -> Rope:
    original = found.value("original_max_position_embeddings") or _needed(
        found, rope, "max_seq_len"
    )
    factor = found.value("rope_scale_factor") or _needed(found, rope, "max_seq_len") / original
    if rope.theta == 1:
        found.object_to("rope_theta", ", with which YaRN has no wavelengths to tell apart")

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    over, under = found.value("rope_mscale"), found.value("rope_mscale_all_dim")
    attention = magnitude(over) / magnitude(under) if over and under else magnitude(1)
    return replace(
        rope,
        factor=factor,
        low_freq_factor=found.value("rope_beta_slow", 1.0),
        high_freq_factor=found.value("rope_beta_fast", 32.0),
        original_context=original,
        attention_factor=found.value("rope_scaling_attention_factor", attention),
        truncate=found.value("rope_truncate", True),
    )


def _longrope(found: Found, rope: Rope) -> Rope:
    original = max(2, _needed(found, rope, "original_max_position_embeddings"))
    short, long = (_needed(found, rope, name) for name in _LONG_FACTORS)
    for name, factors in zip(_LONG_FACTORS, (short, long), strict=True):
        if isinstance(factors, tuple) and len(factors) != rope.dim // 2:
            rest = f": {len(factors)} numbers, but RoPE turns {rope.dim // 2} pairs of a head"
            found.object_to(name, rest)
    attention = found.value("rope_scaling_attention_factor")
    if attention is None:
        stretch = found.value("rope_scale_factor") or _needed(found, rope, "max_seq_len") / original
        attention = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))
    return replace(
        rope,
        original_context=original,
        short_factor=short,
        long_factor=long,
        attention_factor=attention,
    )


_KINDS = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
    "proportional": _proportional,
}


def _turned_channels(found: Found, head_dim: int, partial: bool, whole: bool) -> int:
    name = "partial_rotary_factor"
    share = 1 if whole else found.value(name, 1.0)
    dim = int(head_dim * share)
    if share == 1:
        if head_dim % 2:
            message = f"a head has {head_dim} channels, and RoPE needs an even number"
            found.problems.append(Problem(message, "check n_heads"))
    elif dim % 2 or not 0 < dim <= head_dim:
        rest = f", which gives RoPE {dim} of a head's {head_dim} channels"
        found.object_to(name, rest, "give a share that makes an even number of them")
    elif found.stated[name].file and "model_type" in found.stated and not partial:
        rest = f", which transformers does not apply to a {found.value('model_type')} model"
        found.object_to(name, rest, f"set params.{name} to what the model was trained with")
    return dim


def _kind(found: Found) -> Any:
    kind, scaled = found.value("rope_type"), found.stated.get("use_scaled_rope")
    if scaled and scaled.value is not None:
        in_a_file = kind is None or found.stated["rope_type"].file is not None
        if (scaled.file is None and in_a_file) or (kind is None and scaled.value):
            return "llama3" if scaled.value else "default"
    if kind is None:
        listed = next((name for name in _LONG_FACTORS if found.value(name)), None)
        if listed and found.stated[listed].file and "." in found.stated[listed].spelling:
            rest = ", but without a rope_type, transformers does not apply it"
            found.object_to(listed, rest, "set params.rope_type to longrope or default")
        return "longrope" if listed else "default"
    if kind not in _KINDS:
        fix = (
            "within the context that the model was trained on, set params.rope_type=default; "
            f"the kinds are {', '.join(_KINDS)}"
        )
        found.object_to("rope_type", ", which edgemake does not implement", fix)
    return kind if kind in _KINDS else "default"
