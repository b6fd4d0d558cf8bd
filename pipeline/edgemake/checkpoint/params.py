"""Settles a `ModelSpec`: the tensors decide what they can, and the rest must be stated."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from edgemake.checkpoint.assemble import Assembly
from edgemake.checkpoint.config import Stated
from edgemake.checkpoint.contents import is_model_parallel
from edgemake.checkpoint.naming import HUGGING_FACE, META, TORCHTUNE
from edgemake.checkpoint.rope_params import announced, read_rope, value_of
from edgemake.checkpoint.views import same_values
from edgemake.errors import InputError, Problem
from edgemake.formats.faults import refuse, some
from edgemake.graph.spec import LINEARS, ModelSpec

_ONE_MODEL = "check that the files come from one model, and that none is missing"
_LAYER_TYPES = ("full_attention", "sliding_attention")
_HALVES = ("qwen2", "qwen3", "phi3")  # first published in Hugging Face's RoPE order

Shapes = Mapping[str, tuple[int, ...]]


def infer_family(assembly: Assembly, stated: Stated) -> str:
    if family := value_of(stated, "model_type"):
        return str(family)
    if "layers.0.q_norm" in assembly.tensors:
        return "qwen3"
    if "layers.0.q.bias" in assembly.tensors and "layers.0.o.bias" not in assembly.tensors:
        return "qwen2"
    if assembly.fused:
        return "phi3"
    return "mistral" if value_of(stated, "sliding_window") else "llama"


def infer_spec(assembly: Assembly, stated: Stated, problems: list[Problem]) -> ModelSpec:
    """Adds to `problems` what it can carry on past, and raises the rest."""
    family = infer_family(assembly, stated)
    layers, usual = _usual_shapes(assembly, problems)
    vocab_size, dim = usual["embedding"][0], usual["norm"][0]
    _check_last_shard(assembly, usual, stated)
    biases = tuple(name for name in LINEARS if f"{name}.bias" in usual)
    facts = {
        "dim": dim,
        "hidden_dim": usual["gate"][0],
        "n_layers": layers,
        "vocab_size": vocab_size,
        "use_qk_norm": "q_norm" in usual,
        "mlp_bias": "gate" in biases,
    }
    if family not in ("qwen2", "phi3"):  # whose biases follow no field
        facts["attention_qkv_bias"] = "q" in biases
    for name, actual in facts.items():
        _agree(stated, name, actual, problems)
    _note_derived_width(stated, dim, usual["gate"][0], problems)
    if "q_norm" in usual and value_of(stated, "qk_norm_before_rope") is False:
        rest = ", but edgemake implements the norm before RoPE only"
        problems.append(stated["qk_norm_before_rope"].problem(rest, "correct it if it is wrong"))
    head_dim = _head_dim(stated, usual, problems)
    eps = 1e-6 if "model_type" in stated and family != "phi3" or "qwen" in family else 1e-5
    spec = ModelSpec(
        dim=dim,
        hidden_dim=usual["gate"][0],
        n_layers=layers,
        n_heads=usual["q"][0] // head_dim,
        n_kv_heads=usual["k"][0] // head_dim,
        head_dim=head_dim,
        vocab_size=vocab_size,
        norm_eps=announced(stated, "norm_eps", eps, f"the default for {family}", problems),
        rope=read_rope(stated, family, head_dim, (dim, layers), problems),
        tied=_tied(assembly, stated, problems),
        biases=biases,
        qk_norm="q_norm" in usual,
        windows=_windows(stated, family, layers, problems),
        stored_rope_order=_stored_rope_order(assembly, stated, family, problems),
    )
    _check_shapes(assembly, spec, problems)
    return spec


def _usual_shapes(assembly: Assembly, problems: list[Problem]) -> tuple[int, Shapes]:
    """The number of layers, and each kind of tensor's shape in most of them."""
    seen: dict[str, Counter[tuple[int, ...]]] = {}
    layers = 0
    for name, tensor in assembly.tensors.items():
        short = name
        if name.startswith("layers."):
            _, number, short = name.split(".", 2)
            layers = max(layers, int(number) + 1)
        if len(tensor.shape) != (1 if short.endswith(("norm", "bias")) else 2) or 0 in tensor.shape:
            stored = assembly.scheme.stored(name)
            raise refuse(
                f"{stored} has the shape {list(tensor.shape)}, which no such tensor has",
                "save the full model; FSDP and DeepSpeed ZeRO-3 must gather its weights first",
            )
        seen.setdefault(short, Counter())[tensor.shape] += 1
    needed = ("embedding", "norm", *(f"layers.0.{name}" for name in ("q", "k", "gate")))
    if missing := [name for name in needed if name.rpartition(".")[2] not in seen]:
        raise InputError(_missing(assembly, missing))
    return layers, {short: shapes.most_common(1)[0][0] for short, shapes in seen.items()}


def _missing(assembly: Assembly, names: list[str]) -> Problem:
    stored = [assembly.scheme.stored(name) for name in names]
    return Problem(f"the checkpoint lacks {len(names)} of its tensors: {some(stored)}", _ONE_MODEL)


def _check_last_shard(assembly: Assembly, usual: Shapes, stated: Stated) -> None:
    """Nothing says how many model-parallel shards there are, but too few leave q narrow."""
    rows, dim, count = usual["q"][0], usual["norm"][0], len(assembly.files)
    whole = value_of(stated, "n_heads", 0) * value_of(stated, "head_dim", 0) or dim
    if is_model_parallel(list(assembly.files)) and rows < whole and whole * count % rows == 0:
        raise refuse(
            f"model-parallel shards after {assembly.files[-1]} are missing: "
            f"there should be {whole * count // rows} in all",
            "download or copy them into the same folder",
            f"The query matrices found have {rows} of {whole} rows.",
        )


def _agree(
    stated: Stated, name: str, actual: Any, problems: list[Problem], detail: str | None = None
) -> None:
    if value_of(stated, name, actual) != actual:
        statement, right = stated[name], str(actual).lower()
        fix = f"remove it, or set it to {right}"
        if statement.file:
            fix = f"use this model's own config, or set params.{name}={right}"
        problem = statement.problem(f", but the tensors say {right}", fix)
        problems.append(replace(problem, detail=detail))


def _note_derived_width(stated: Stated, dim: int, actual: int, problems: list[Problem]) -> None:
    multiple = value_of(stated, "multiple_of")
    if multiple and value_of(stated, "hidden_dim") is None:
        width = int(value_of(stated, "ffn_dim_multiplier", 1) * int(8 * dim / 3))
        if (width := -(-width // multiple) * multiple) != actual:
            rest = f", which gives a hidden_dim of {width}; the tensors' {actual} is used"
            problems.append(stated["multiple_of"].problem(rest, None, "note"))


def _head_dim(stated: Stated, usual: Shapes, problems: list[Problem]) -> int:
    q, k = usual["q"][0], usual["k"][0]

    def fits(width: float) -> bool:
        return width >= 1 and width % 1 == 0 and q % width == 0 and k % width == 0

    if q % k:
        raise refuse(f"q has {q} rows, which is no multiple of k's {k}", _ONE_MODEL)
    rules = {"n_heads": lambda n: q / n, "head_dim": float, "n_kv_heads": lambda n: k / n}
    widths = {name: rule(n) for name, rule in rules.items() if (n := value_of(stated, name))}
    # The tensors decide if they can; then the width that most statements agree on.
    votes = Counter(width for width in widths.values() if fits(width))
    if "q_norm" in usual and fits(usual["q_norm"][0]):
        width = usual["q_norm"][0]
    elif votes:
        width = int(votes.most_common(1)[0][0])
    elif widths:
        rest = f", which does not divide q's {q} rows and k's {k} into heads of one width"
        raise InputError(*(stated[name].problem(rest, "correct it") for name in widths))
    else:
        likely = " or ".join(f"{q // n} (heads {n} wide)" for n in (64, 128) if fits(n))
        raise refuse(
            "the number of attention heads is not stated, and the tensors cannot tell it",
            "put the model's config.json or params.json beside the weights, name it in "
            "source.params, or set params.n_heads",
            f"Models of this size usually have {likely}." if likely else None,
        )
    basis = [str(stated[name]) for name, found in widths.items() if found == width]
    detail = ", and ".join([f"q has {q} rows, k has {k}", *basis[:1]]) + "."
    _agree(stated, "n_heads", q // width, problems, detail)
    _agree(stated, "head_dim", width, problems, detail)
    _agree(stated, "n_kv_heads", k // width, problems, detail)
    return width


def _tied(assembly: Assembly, stated: Stated, problems: list[Problem]) -> bool:
    """A stored copy of the embedding counts as tied, so every form of a model builds alike."""
    said, name = value_of(stated, "tie_word_embeddings"), assembly.scheme.stored("classifier")
    if "classifier" in assembly.tensors:
        tied = same_values(assembly.tensors["embedding"], assembly.tensors["classifier"])
        if said and not tied:
            rest = f", but {name} differs from the embedding"
            fix = "set params.tie_word_embeddings=false to use it"
            problems.append(stated["tie_word_embeddings"].problem(rest, fix))
        return tied
    if said is False:
        fix = "save the model with its head, or set params.tie_word_embeddings=true"
        problems.append(stated["tie_word_embeddings"].problem(f", but there is no {name}", fix))
    elif said is None:
        message = f"there is no {name}, so the embedding also serves as the classifier"
        problems.append(Problem(message, severity="note"))
    return True


def _windows(
    stated: Stated, family: str, layers: int, problems: list[Problem]
) -> tuple[int | None, ...]:
    window, kinds = value_of(stated, "sliding_window"), value_of(stated, "layer_types")
    in_recipe = "sliding_window" in stated and stated["sliding_window"].file is None
    qwen = "qwen" in value_of(stated, "model_type", "")
    if kinds and (len(kinds) != layers or not set(kinds) <= set(_LAYER_TYPES)):
        rest = f", but it must give each of {layers} layers one of {', '.join(_LAYER_TYPES)}"
        problems.append(stated["layer_types"].problem(rest, "use this model's own config"))
        return ()
    if not value_of(stated, "use_sliding_window", not qwen):
        if in_recipe and window:
            fix = "set params.use_sliding_window=true, or remove it"
            problems.append(stated["sliding_window"].problem(", but windows are turned off", fix))
        return ()
    if "sliding_window" not in stated and (qwen or family == "mistral"):
        window = announced(stated, "sliding_window", 4096, f"the default for {family}", problems)
    if window and family == "llama" and not in_recipe:
        rest = ", which transformers does not apply to a llama model, so it is not used"
        fix = "set params.sliding_window if the model was trained with it"
        problems.append(stated["sliding_window"].problem(rest, fix, "warning"))
        return ()
    if window is None or window >= value_of(stated, "max_seq_len", window + 1):
        return ()
    first = value_of(stated, "max_window_layers", 28 if qwen else 0)
    slides = [kinds[i] == "sliding_attention" if kinds else i >= first for i in range(layers)]
    return tuple(window if on else None for on in slides) if any(slides) else ()


def _stored_rope_order(
    assembly: Assembly, stated: Stated, family: str, problems: list[Problem]
) -> Literal["halves", "pairs"] | None:
    scheme, said = assembly.scheme, stated.get("use_hf_rope")
    # torchtune keeps Hugging Face's order for these families, and Meta's for the others.
    kept = scheme is TORCHTUNE and family in _HALVES
    halves = kept or scheme.rope_order == "halves"
    if said and said.value not in (None, halves):
        if said.file and scheme in (HUGGING_FACE, TORCHTUNE):
            rest = f", which is for Meta's names; these are {scheme.name} names, in their own order"
            problems.append(said.problem(rest, "set params.use_hf_rope to insist", "note"))
        else:
            halves = said.value
    elif scheme is META and family in _HALVES and not (said and said.value is not None):
        message = f"use_hf_rope is not stated, so this {family} model is read in Meta's RoPE order"
        fix = "set params.use_hf_rope=true if its tensors were only renamed, as ExecuTorch does"
        problems.append(Problem(message, fix, severity="warning"))
    order: Literal["halves", "pairs"] = "halves" if halves else "pairs"
    return None if order == scheme.rope_order else order


def _check_shapes(assembly: Assembly, spec: ModelSpec, problems: list[Problem]) -> None:
    expected, tensors = spec.shapes(), assembly.tensors
    if missing := [name for name in expected if name not in tensors and name != "classifier"]:
        problems.append(_missing(assembly, missing))
    wrong = [
        f"{assembly.scheme.stored(name)} is {list(tensor.shape)}, "
        + (f"not {list(expected[name])}" if name in expected else "and has no counterpart for q")
        for name, tensor in tensors.items()
        if tensor.shape != expected.get(name)
    ]
    if wrong:
        message = f"the shapes of {len(wrong)} of the tensors do not fit the others"
        problems.append(Problem(message, _ONE_MODEL, "\n".join(wrong[:6])))
