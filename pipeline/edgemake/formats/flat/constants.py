"""What the stock runners have compiled in, and what a user must set for a given file."""

import math
from collections.abc import Mapping
from typing import Any

from edgemake.formats.flat.layout import STOCK_EPS, STOCK_THETA, Header
from edgemake.formats.flat.tokenizer import BOS, EOS

RS_POSITIONS = 2048
STOCK: Mapping[str, Any] = {
    "rope_theta": STOCK_THETA,
    "norm_eps": STOCK_EPS,
    "bos_id": BOS,
    "eos_ids": [EOS],
}
# Where each runner has them. llama2.rs reads its epsilon from the file, and never stops early.
_PLACES = {
    "llama2.c": {
        "rope_theta": "forward()",
        "norm_eps": "rmsnorm()",
        "bos_id": "encode(), decode() and generate()",
        "eos_ids": "encode() and chat()",
    },
    "llama2.rs": {"rope_theta": "rope() of src/models.rs", "bos_id": "START of src/tokenizer.rs"},
}
_RS_NAMES = ("DIM", "HIDDEN_DIM", "ATTN_GROUPS", "N_LAYERS", "N_HEADS", "SEQ_LEN", "VOCAB_SIZE")
_RS_SIZES = {
    (4096, 11008, 1, 32, 32, RS_POSITIONS, 32000): "7B",
    (5120, 13824, 1, 40, 40, RS_POSITIONS, 32000): "13B",
    (8192, 28672, 8, 80, 64, RS_POSITIONS, 32000): "70B",
}
RS_ROPE_FAULT = (
    "llama2.rs at 2ca8f3d turns each head in place, so its logits differ from the model's until "
    "rope() in src/models.rs reads both halves before it writes either"
)


def show(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else "none" if value is None else str(value)


def runner_changes(runner: str, constants: Mapping[str, Any]) -> dict[str, str]:
    """For each constant in which the stock runner differs, what to change there."""
    changes = {}
    for name, place in _PLACES[runner].items():
        stock, needed = STOCK[name], constants[name]
        # An epsilon that has been through float32 is still the same epsilon.
        if not (
            math.isclose(stock, needed, rel_tol=1e-6) if type(stock) is float else stock == needed
        ):
            changes[name] = f"change {name} from {show(stock)} to {show(needed)} in {place}"
    return changes


def rust_settings(header: Header) -> dict[str, Any]:
    """How llama2.rs must be compiled to read the file."""
    h = header
    groups = h.n_heads // h.n_kv_heads
    values = (h.dim, h.hidden_dim, groups, h.n_layers, h.n_heads, h.seq_len, h.vocab_size)
    features = [_RS_SIZES.get(values, "7B")]
    if header.group_size:
        features += ["quantized", f"group_{header.group_size}"]
    return {
        "cargo_features": features,
        "constants_rs": dict(zip(_RS_NAMES, values, strict=True)),
        "stock_size": values in _RS_SIZES,
    }


def describe_rust_settings(settings: Mapping[str, Any]) -> str:
    build = f"build llama2.rs with --features {','.join(settings['cargo_features'])}"
    if settings["stock_size"]:
        return build
    values = ", ".join(f"{name} = {value}" for name, value in settings["constants_rs"].items())
    return f"{build}, after setting {values} in the 7B section of src/constants.rs"
