"""What an LLM program promises ExecuTorch's text runner, and what it needs from the app."""

from collections.abc import Container, Mapping
from typing import Any

from edgemake.engine.versions import library_version
from edgemake.errors import Problem
from edgemake.formats.pte.program import Program, Tree
from edgemake.graph.state import states
from edgemake.linker.one_call import TASK, one_call_methods
from edgemake.linker.target import Target
from edgemake.recipe.schema import Export

_LIBRARIES = {
    "llama": "custom_ops",
    "quantized_decomposed": "quantized_kernels",
    "aten": "portable_kernels",
    "dim_order_ops": "portable_kernels",
}
_OWN_METHODS = {
    "forward": None,
    "get_bos_id": "metadata.bos_id",
    "get_eos_ids": "metadata.eos_ids",
    "get_max_seq_len": "export.prefill_chunk",
    "get_max_context_len": "export.context_length",
    "get_vocab_size": None,
    "can_rewind": None,
    "use_kv_cache": None,
    "use_sdpa_with_kv_cache": None,
    "enable_dynamic_shape": "export.dynamic_shape",
}


def most_tokens(export: Export) -> int:
    """How many tokens one call takes."""
    return (export.prefill_chunk or export.context_length) if export.dynamic_shape else 1


def constant_methods(
    target: Target, *, fused_attention: bool, rings: bool = False
) -> dict[str, Any]:
    """`rings` says that a window's cache is shorter than the context, where it can be."""
    export, context = target.export, target.export.context_length
    if target.spec.parts[-1].outputs != ("logits",):
        return one_call_methods(target.spec, context) | {**target.extra}
    kept = states(target.spec.parts, context, most_tokens(export) if rings else context)
    dynamic = min(each.chunk or most_tokens(export) for each in target.spec.methods.values()) > 1
    methods = {
        TASK: None if target.spec.continues_text else target.spec.task,
        "get_bos_id": target.bos_id,
        "get_eos_ids": list(target.eos_ids) or None,
        # Below the context length, the runner no longer stops at the cache's end by itself.
        "get_max_seq_len": most_tokens(export) if dynamic else export.context_length,
        "get_max_context_len": export.context_length,
        "get_vocab_size": target.spec.vocab_size,
        "can_rewind": None if all(state.rewinds for state in kept) else False,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": fused_attention,
        "enable_dynamic_shape": dynamic,
    }
    return {name: value for name, value in methods.items() if value is not None} | {**target.extra}


def _is_constant(value: Any) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return isinstance(value, float | str)


def check_extra(target: Target) -> list[Problem]:
    return check_constants(target.extra)


def check_constants(extra: Mapping[str, Any], taken: Container[str] = ()) -> list[Problem]:
    """Whether `metadata.extra` can be written as constant methods, beside those `taken`."""
    problems = []
    for name, value in extra.items():
        key = f"metadata.extra.{name}"
        items = value if isinstance(value, list | tuple) and value else [value]
        if name in _OWN_METHODS or name in taken:
            fix = f"set {_OWN_METHODS[name]} instead" if _OWN_METHODS.get(name) else "remove it"
            problems.append(Problem(f"{key} is a method that edgemake writes itself", fix, key=key))
        elif not all(map(_is_constant, items)):
            fix = "give a 64-bit integer, a float, true or false, a text, or a list of these"
            problems.append(Problem(f"{key} is {value!r}, which a .pte cannot hold", fix, key=key))
    return problems


def requirements(*methods: Tree) -> dict[str, Any]:
    """The manifest's account of what the runtime must provide."""
    used = (operator for method in methods for operator in method["operators"])
    operators = sorted({f"{o['name']}.{o['overload']}".rstrip(".") for o in used})
    libraries = {_LIBRARIES.get(name.partition("::")[0]) for name in operators}
    return {
        "executorch": library_version("executorch"),
        "backends": sorted({delegate["id"] for m in methods for delegate in m["delegates"]}),
        "kernel_libraries": sorted(filter(None, libraries)),
        "operators": operators,
        "planned_memory_bytes": sum(sum(m["non_const_buffer_sizes"]) for m in methods),
    }


def read_constants(program: Program) -> dict[str, list[Any]]:
    """The outputs of each method that only returns integers."""
    found = {}
    for plan in program.tree["execution_plan"]:
        outputs = [plan["values"][index] for index in plan["outputs"]]
        if all(value["val_type"] == "Int" for value in outputs):
            found[plan["name"]] = [value["val"]["int_val"] for value in outputs]
    return found
