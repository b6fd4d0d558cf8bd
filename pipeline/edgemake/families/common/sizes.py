"""A decoder's sizes: the tensors decide what they can, and the rest must be stated."""

from collections import Counter
from typing import TYPE_CHECKING, Any, Literal

from edgemake.errors import InputError, Problem, refuse
from edgemake.families.common.naming import META, TORCHTUNE, Scheme
from edgemake.families.common.stated import ONE_MODEL, Found
from edgemake.formats.views import same_values

if TYPE_CHECKING:
    from edgemake.families.common.decoder import Decoder


def read_sizes(family: "type[Decoder]", found: Found) -> dict[str, Any]:
    usual = found.usual
    _check_last_shard(found)
    in_blocks = (name for name in family.SCHEMES[0].block.values() if not name.endswith("norm"))
    biases = tuple(name for name in dict.fromkeys(in_blocks) if f"{name}.bias" in usual)
    sizes = {
        "dim": usual["norm"][0],
        "hidden_dim": usual["up"][0],
        "n_layers": found.n_layers,
        "vocab_size": usual["embedding"][0],
    }
    facts = sizes | {"use_qk_norm": "q_norm" in usual}
    if not family.FIXED_BIASES:
        facts |= {"attention_qkv_bias": "q" in biases, "mlp_bias": "up" in biases}
    for name, actual in facts.items():
        found.agree(name, actual)
    _note_derived_width(found, sizes["dim"], sizes["hidden_dim"])
    if "q_norm" in usual and found.value("qk_norm_before_rope") is False:
        rest = ", but edgemake implements the norm before RoPE only"
        found.object_to("qk_norm_before_rope", rest, "correct it if it is wrong")
    eps = family.EPS["model_type" not in found.stated]
    return {
        **sizes,
        **_heads(found, *family.attention_rows(found)),
        **family.read_settings(found),
        "norm_eps": found.announced("norm_eps", eps, f"the default for {family.NAME}"),
        "tied": _tied(found),
        "biases": biases,
        "qk_norm": "q_norm" in usual,
        "stored_rope_order": _stored_rope_order(found.stored.scheme, found, family),
    }


def _check_last_shard(found: Found) -> None:
    """Nothing says how many model-parallel shards there are, but too few leave q narrow."""
    rows, dim, count = found.usual["q"][0], found.usual["norm"][0], len(found.stored.shards)
    whole = found.value("n_heads", 0) * found.value("head_dim", 0) or dim
    if count and rows < whole and whole * count % rows == 0:
        raise refuse(
            f"model-parallel shards after {found.stored.shards[-1]} are missing: "
            f"there should be {whole * count // rows} in all",
            "download or copy them into the same folder",
            f"The query matrices found have {rows} of {whole} rows.",
        )


def _note_derived_width(found: Found, dim: int, actual: int) -> None:
    multiple = found.value("multiple_of")
    if multiple and found.value("hidden_dim") is None:
        width = int(found.value("ffn_dim_multiplier", 1) * int(8 * dim / 3))
        if (width := -(-width // multiple) * multiple) != actual:
            rest = f", which gives a hidden_dim of {width}; the tensors' {actual} is used"
            found.object_to("multiple_of", rest, None, "note")


def _heads(found: Found, q: int, k: int, shown: int | None) -> dict[str, int]:
    def fits(width: float) -> bool:
        return width >= 1 and width % 1 == 0 and q % width == 0 and k % width == 0

    if q % k or not q:
        raise refuse(f"q has {q} rows, which is no multiple of k's {k}", ONE_MODEL)
    rules = {"n_heads": lambda n: q / n, "head_dim": float, "n_kv_heads": lambda n: k / n}
    widths = {name: rule(n) for name, rule in rules.items() if (n := found.value(name))}
    # The tensors decide if they can; then the width that most statements agree on.
    votes = Counter(width for width in widths.values() if fits(width))
    if shown and fits(shown):
        width = shown
    elif votes:
        width = int(votes.most_common(1)[0][0])
    elif widths:
        rest = f", which does not divide q's {q} rows and k's {k} into heads of one width"
        raise InputError(*(found.stated[name].problem(rest, "correct it") for name in widths))
    else:
        likely = " or ".join(f"{q // n} (heads {n} wide)" for n in (64, 128) if fits(n))
        raise refuse(
            "the number of attention heads is not stated, and the tensors cannot tell it",
            "put the model's config.json or params.json beside the weights, name it in "
            "source.params, or set params.n_heads",
            f"Models of this size usually have {likely}." if likely else None,
        )
    basis = [str(found.stated[name]) for name, each in widths.items() if each == width]
    detail = ", and ".join([f"q has {q} rows, k has {k}", *basis[:1]]) + "."
    sizes = {"n_heads": q // width, "head_dim": width, "n_kv_heads": k // width}
    for name, actual in sizes.items():
        found.agree(name, actual, detail)
    return sizes


def _tied(found: Found) -> bool:
    """A stored copy of the embedding counts as tied, so every form of a model builds alike."""
    key, name = "tie_word_embeddings", found.stored.scheme.stored("classifier")
    if "classifier" in (tensors := found.stored.tensors):
        tied = same_values(tensors["embedding"], tensors["classifier"])
        if found.value(key) and not tied:
            fix = f"set params.{key}=false to use it"
            found.object_to(key, f", but {name} differs from the embedding", fix)
        return tied
    if found.value(key) is False:
        fix = f"save the model with its head, or set params.{key}=true"
        found.object_to(key, f", but there is no {name}", fix)
    elif found.value(key) is None:
        message = f"there is no {name}, so the embedding also serves as the classifier"
        found.problems.append(Problem(message, severity="note"))
    return True


def _stored_rope_order(
    scheme: Scheme, found: Found, family: "type[Decoder]"
) -> Literal["halves", "pairs"] | None:
    said = found.stated.get("use_hf_rope")
    # torchtune keeps Hugging Face's order for some families, and Meta's for the others.
    halves = (scheme is TORCHTUNE and family.HALVES) or scheme.rope_order == "halves"
    if said and said.value not in (None, halves):
        if said.file and scheme is not META:
            rest = f", which is for Meta's names; these are {scheme.name} names, in their own order"
            found.object_to("use_hf_rope", rest, "set params.use_hf_rope to insist", "note")
        else:
            halves = said.value
    elif scheme is META and not family.PAIRS and not (said and said.value is not None):
        message = f"this {family.NAME} model has Meta's tensor names, and use_hf_rope is not stated"
        fix = (
            "set params.use_hf_rope=true if its tensors were only renamed, as ExecuTorch's "
            "converters of Qwen and Granite do, or false if the rows of q and k were reordered"
        )
        detail = "Nothing else tells the order of those rows, and the wrong one spoils the text."
        found.problems.append(Problem(message, fix, detail, key="params.use_hf_rope"))
    order: Literal["halves", "pairs"] = "halves" if halves else "pairs"
    return None if order == scheme.rope_order else order
