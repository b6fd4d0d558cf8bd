"""What neither runner can compute, and which settings a flat file has no place for."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from edgemake.errors import Problem
from edgemake.families.common.decoder import Decoder
from edgemake.formats.flat.constants import STOCK, runner_changes, show
from edgemake.formats.flat.layout import Header
from edgemake.graph.layout import Format
from edgemake.graph.ops import Graph, operations
from edgemake.graph.rewrites import drop_long_windows
from edgemake.linker.target import Target
from edgemake.recipe.schema import Export
from edgemake.runtime.bin_runner import pattern

_KEYS = {
    "rope_theta": "params.rope_theta",
    "norm_eps": "params.norm_eps",
    "bos_id": "metadata.bos_id",
    "eos_ids": "metadata.eos_ids",
}


def _decoder(target: Target) -> Decoder:
    assert isinstance(target.spec, Decoder)
    return target.spec


def check_kind(target: Target) -> list[Problem]:
    message = f"the {target.options.name} backend cannot build a model that does not generate text"
    problem = Problem(message, "choose a .pte backend, such as backend=xnnpack", key="backend.name")
    return [] if isinstance(target.spec, Decoder) else [problem]


def constants_of(target: Target) -> dict[str, Any]:
    """What a runner must know of the model, and a flat file cannot say."""
    spec = _decoder(target)
    return {
        "rope_theta": float(spec.rope.theta if spec.rope else STOCK["rope_theta"]),
        "norm_eps": float(spec.norm_eps),
        "bos_id": target.bos_id,
        "eos_ids": list(target.eos_ids),
    }


def _plain(graph: Graph, context: int) -> Graph:
    """Without what changes nothing: a window that is never outgrown, and a RoPE scaled by 1."""
    nodes = list(drop_long_windows(graph, context).nodes)
    for at, node in enumerate(nodes):
        if (rope := node.rope) and rope.kind == "linear" and rope.factor == 1:
            nodes[at] = replace(node, rope=replace(rope, kind="default"))
    return replace(graph, nodes=tuple(nodes))


def _features(target: Target, header: Header) -> Iterator[tuple[str, str]]:
    """What the model has, and what the runner does instead. The graphs alone decide."""
    spec, constants = _decoder(target), constants_of(target)
    runners = pattern(header, constants["rope_theta"], constants["norm_eps"]).parts
    if [_plain(part.graph, header.seq_len) for part in spec.parts] == [p.graph for p in runners]:
        return
    found, rope = [], spec.rope
    if lacked := [name for name in operations(spec.parts) if name not in operations(runners)]:
        found.append((f"the operation{'s' * (len(lacked) > 1)} {', '.join(lacked)}", "does not"))
    if rope and rope.kind != "default":
        found.append((f"{rope.kind} RoPE scaling", "has only plain RoPE"))
    if rope and rope.dim != spec.head_dim:
        found.append((f"RoPE on {rope.dim} of a head's {spec.head_dim} channels", "turns them all"))
    if spec.biases:
        found.append((f"biases on {', '.join(spec.biases)}", "has none"))
    if spec.qk_norm:
        found.append(("QK norm", "has none"))
    if spec.head_dim * spec.n_heads != spec.dim:
        found.append(
            (f"a head size of {spec.head_dim}", f"takes dim / n_heads, {spec.dim / spec.n_heads:g}")
        )
    if short := [window for window in spec.windows_used if window < header.seq_len]:
        found.append(
            (f"a sliding window of {short[0]}", f"attends to all {header.seq_len} positions")
        )
    yield from found or [(f"the blocks of {spec.NAME}", "has only Llama 2's")]


def check_model(target: Target, header: Header) -> Iterator[Problem]:
    for has, instead in _features(target, header):
        yield Problem(
            f"this model has {has}, but {header.variant.runner} {instead}",
            "choose a .pte backend, such as backend=xnnpack",
            key="backend.name",
        )


def check_constants(
    target: Target, header: Header, allowed: Collection[str], binding: Collection[str]
) -> Iterator[Problem]:
    """A `binding` constant that differs from the stock runner's is an error unless `allowed`."""
    runner, constants = header.variant.runner, constants_of(target)
    changes = runner_changes(runner, constants)
    needed = ",".join(name for name in changes if name in binding)
    for name, change in changes.items():
        if name in binding and name not in allowed:
            yield Problem(
                f"this model's {name} is {show(constants[name])}, but {runner} fixes it at "
                f"{show(STOCK[name])}",
                f"{change}, and then set 'backend.allow_constants=[{needed}]'",
                "The file has no place for this value, so the stock runner would compute wrongly.",
                key=_KEYS[name],
            )
        else:
            message = f"this file needs a changed {runner}: {change}"
            yield Problem(message, key="backend.allow_constants", severity="warning")


def check_formats(target: Target, header: Header, form: Format | None) -> Iterator[Problem]:
    """The variant's encoded matrices must all be `form`, and the others float."""
    wrong: dict[str, list[str]] = {}
    for name in target.spec.shapes():
        kind = name.rpartition(".")[2]
        if target.layout.get(name) != (form if kind in header.variant.encoded else None):
            wrong.setdefault(f"quant.{name}" if name == kind else "quant.rules", []).append(name)
    for key, names in wrong.items():
        encoded = names[0].rpartition(".")[2] in header.variant.encoded
        stored = f"{form.bits} bits in groups of {form.group_size}" if form and encoded else "float"
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield Problem(
            f"{key} changes {names[0]}{more}, which {header.variant.name} stores only as {stored}",
            f"remove {key}",
            key=key,
        )


def check_settings(target: Target) -> Iterator[Problem]:
    export, default = target.export, Export()
    for name, why in (("dtype", "holds fp32 floats"), ("external_weights", "holds its weights")):
        if getattr(export, name) != getattr(default, name):
            key = f"export.{name}"
            yield Problem(f"{key} cannot be set: a .bin file {why}", f"remove {key}", key=key)
    for name in ("dynamic_shape", "prefill_chunk", "logits", "link"):
        if getattr(export, name) != getattr(default, name):
            key = f"export.{name}"
            yield Problem(f"{key} has no effect on a .bin file", key=key, severity="warning")
    if target.extra:
        message = "a .bin file has no place for metadata.extra, so only the manifest holds it"
        yield Problem(message, key="metadata.extra", severity="warning")


def header_sizes(target: Target) -> tuple[int, int, int, int, int, int]:
    s = _decoder(target)
    return s.dim, s.hidden_dim, s.n_layers, s.n_heads, s.n_kv_heads, s.vocab_size


def blocks_group(target: Target) -> int:
    """The group size that most matrices have; 0 if none has one."""
    sizes = [form.group_size or 0 for form in target.layout.values()]
    return max(sorted(set(sizes)), key=sizes.count, default=0)
