"""From stated parameters to a `Rope`."""

import math
from typing import Any

from edgemake.checkpoint.config import Stated
from edgemake.errors import Problem
from edgemake.graph.spec import Rope

_KINDS = ("default", "linear", "llama3", "longrope")
_LONG_FACTORS = ("rope_scaling_short_factor", "rope_scaling_long_factor")
_LLAMA_3_2 = ((2048, 16), (3072, 28))  # dim and layers of 1B and 3B


def value_of(stated: Stated, name: str, otherwise: Any = None) -> Any:
    found = stated[name].value if name in stated else None
    return otherwise if found is None else found


def announced(stated: Stated, name: str, default: Any, why: str, problems: list[Problem]) -> Any:
    """The stated value, or else a default that the user is told about."""
    if value_of(stated, name) is None:
        message = f"{name} is not stated, so it is taken to be {default:g}, {why}"
        fix = f"set params.{name} to confirm or change it"
        problems.append(Problem(message, fix, severity="warning"))
    return value_of(stated, name, default)


def read_rope(
    stated: Stated, family: str, head_dim: int, size: tuple[int, int], problems: list[Problem]
) -> Rope:
    """`size` is the model's dim and its number of layers."""
    why = "as in Llama 2 (Llama 3 has 500000)"
    theta = announced(stated, "rope_theta", 10000.0, why, problems)
    dim = _turned_channels(stated, family, head_dim, problems)
    kind = _kind(stated, family, problems)

    def needed(name: str) -> Any:
        if value_of(stated, name) is None:
            message = f"{kind} RoPE scaling needs {name}, which is not stated"
            problems.append(Problem(message, f"set params.{name}"))
        return value_of(stated, name, 2)

    if kind == "linear":
        return Rope(theta, dim, "linear", needed("rope_scale_factor"))
    if kind == "llama3":
        # Meta's params.json only says use_scaled_rope.
        default, model = (32.0, "3.2 1B and 3B") if size in _LLAMA_3_2 else (8.0, "3.1 and 3.3")
        factor = announced(stated, "rope_scale_factor", default, f"as in Llama {model}", problems)
        low, high = (
            value_of(stated, "low_freq_factor", 1.0),
            value_of(stated, "high_freq_factor", 4.0),
        )
        if high <= low:
            message = f"high_freq_factor, {high:g}, must be above low_freq_factor, {low:g}"
            problems.append(Problem(message, "correct them; Llama 3 has 4 and 1"))
        original = value_of(stated, "original_max_position_embeddings", 8192)
        return Rope(theta, dim, "llama3", factor, low, high, original)
    if kind == "longrope":
        original = max(2, needed("original_max_position_embeddings"))
        short, long = map(needed, _LONG_FACTORS)
        for name, factors in zip(_LONG_FACTORS, (short, long), strict=True):
            if isinstance(factors, tuple) and len(factors) != dim // 2:
                rest = f": {len(factors)} numbers, but RoPE turns {dim // 2} pairs of a head"
                problems.append(stated[name].problem(rest, "use this model's own config"))
        attention = value_of(stated, "rope_scaling_attention_factor")
        if attention is None:
            stretch = value_of(stated, "rope_scale_factor") or needed("max_seq_len") / original
            attention = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(original))
        return Rope(
            theta,
            dim,
            "longrope",
            original_context=original,
            short_factor=short,
            long_factor=long,
            attention_factor=attention,
        )
    factor = stated.get("rope_scale_factor")
    switched = "rope_type" in stated or "use_scaled_rope" in stated
    if factor and factor.value not in (None, 1) and (factor.file is None or not switched):
        fix = "set params.rope_type to linear or llama3, or remove the factor"
        problems.append(factor.problem(", but no kind of RoPE scaling is turned on", fix))
    return Rope(theta, dim)


def _turned_channels(stated: Stated, family: str, head_dim: int, problems: list[Problem]) -> int:
    share = value_of(stated, "partial_rotary_factor", 1.0)
    dim = int(head_dim * share)
    if share == 1:
        if head_dim % 2:
            message = f"a head has {head_dim} channels, and RoPE needs an even number"
            problems.append(Problem(message, "check n_heads"))
        return dim
    statement = stated["partial_rotary_factor"]
    if dim % 2 or not 0 < dim <= head_dim:
        rest = f", which gives RoPE {dim} of a head's {head_dim} channels"
        problems.append(statement.problem(rest, "give a share that makes an even number of them"))
    elif statement.file and "model_type" in stated and family != "phi3":
        rest = f", which transformers does not apply to a {family} model"
        fix = "set params.partial_rotary_factor to what the model was trained with"
        problems.append(statement.problem(rest, fix))
    return dim


def _kind(stated: Stated, family: str, problems: list[Problem]) -> str:
    kind: str | None = value_of(stated, "rope_type")
    scaled = stated.get("use_scaled_rope")
    if scaled and scaled.value is not None:
        overrides = scaled.file is None and (kind is None or stated["rope_type"].file is not None)
        if overrides or (kind is None and scaled.value):
            return "llama3" if scaled.value else "default"
    if kind is None:
        return "longrope" if any(value_of(stated, name) for name in _LONG_FACTORS) else "default"
    if family == "phi3" and kind in ("su", "yarn"):  # its first names for longrope
        return "longrope"
    if kind not in _KINDS:
        fix = (
            "within the context that the model was trained on, set params.rope_type=default; "
            f"the kinds are {', '.join(_KINDS)}"
        )
        problems.append(stated["rope_type"].problem(", which edgemake does not implement", fix))
    return kind
