"""The link stage: the CPU's prologue, then one delegate call for each compiled shard."""

from collections import Counter
from typing import Any

from edgemake.backends.baked.params import BLOB, Link
from edgemake.backends.baked.prologue import prologue
from edgemake.backends.delegation import delegation
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.formats.pte.program import Blob
from edgemake.linker.assembly import Assembly, Axis, Delegate, Value, zeroed_state
from edgemake.linker.contract import requirements
from edgemake.linker.link import Instance, Method, link


def _call(a: Assembly, job: Job[Link], index: int, values: dict[str, Value]) -> Value:
    graph, delegate = job.params.shards[index].graph(), job.params.delegate
    inputs, pasts = [values[node.name] for node in graph.of("input")], graph.of("past")
    caches, rows = [], []
    if delegate.cache_type:
        caches = [zeroed_state(delegate.cache_type, *past.shape) for past in pasts]
        rows = [Value(delegate.cache_type, past.arguments[0].shape) for past in pasts]
    elif pasts:
        inputs.append(values["slots"])
    result = Value("FLOAT", graph.nodes[-1].shape)
    path, compiled = job.files[f"shard{index}"][BLOB], job.results[f"shard{index}"]
    settings = {key: bytes.fromhex(value) for key, value in sorted(compiled["settings"].items())}
    settings |= {key: value.encode() for key, value in delegate.requests.items()}
    blob = Blob.in_file(path, 0, path.stat().st_size)
    a.steps.append(Delegate(delegate.id, blob, settings, [*inputs, *caches, *rows, result]))
    for past, cache, new in zip(pasts, caches, rows, strict=False):
        places = [*[None] * past.axis, values["positions"]]
        a.kernel("aten::index_put_", cache, places, new, False, cache)
    return result


def _logits(a: Assembly, job: Job[Link], x: Value, count: Value) -> Value:
    *blocks, tail = job.params.shards
    rows, spec = blocks[0].rows, tail.spec
    if tail.rows < rows:
        x = a.tensor_of(
            "aten::slice_copy.Tensor_out", (x, 2, -1, rows, 1), "FLOAT", 1, 1, 1, spec.dim
        )
    every = _call(a, job, len(blocks), {"final": x})
    if not job.params.all_logits:
        return a.reshape(every, 1, spec.vocab_size)
    logits = Value("FLOAT", (1, Axis("tokens", rows), spec.vocab_size))
    every = a.reshape(every, *logits.bounds)
    a.kernel("aten::slice_copy.Tensor_out", every, 1, 0, count, 1, logits, logits)
    return logits


def run(job: Job[Link]) -> dict[str, Any]:
    params, a = job.params, Assembly()
    values, weights = prologue(a, params, open_tensors(job.files["tensors"], params.shards[0].spec))
    for index, shard in enumerate(params.shards[:-1]):
        x = values[f"hidden_{shard.stop}"] = _call(a, job, index, values)
    part = a.program([_logits(a, job, x, values["count"])])
    instance = Instance(part, ("tokens", "input_pos"), ("logits",), weights)
    (forward,) = link(job.out / "model.pte", {"forward": Method([instance])}, params.constants)
    nodes = [node for shard in params.shards for node in shard.graph().nodes]
    delegated = Counter(str(node.op) for node in nodes if node.op not in ("input", "past"))
    report = {"delegation": delegation(forward, delegated)}
    if params.delegate.requests:
        report["requested"] = params.delegate.requests
    return {"runtime": requirements(forward) | job.results["shard0"]["runtime"] | report}
