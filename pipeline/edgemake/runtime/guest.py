"""Runs a .pte in another build of ExecuTorch, or on a device: `python guest.py <REQUEST.json`.

That Python has no edgemake, so this imports none of it. It prints an .npz with "answer", which is
JSON, and for a model "logits".
"""

import ctypes
import io
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

import numpy as np

OUTPUTS = "EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT"
_FEWEST_READINGS, _MOST_READINGS, _SECONDS = 3, 20, 1.0


def _bindings(root: Path, name: str) -> Any:
    """An extension module, or None. Its package would import the whole compiler."""
    for path in root.glob(f"extension/{name}.*.so"):
        spec = util.spec_from_file_location(f"executorch.extension.{name.replace('/', '.')}", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return None


def _tensor(values: Any) -> Any:
    """Before 1.6, the bindings take only torch's tensors."""
    return import_module("torch").tensor(values) if "torch" in sys.modules else np.asarray(values)


def _caller(runtime: Any, request: dict[str, Any]) -> Callable[[str, str, list[str]], Any]:
    """It takes a row of a script: a file, a method, and the names of its inputs in "arrays"."""
    arrays = {name: _tensor(values) for name, values in np.load(request["arrays"]).items()}
    modules: dict[str, Any] = {}

    def call(path: str, method: str, names: list[str]) -> Any:
        if path not in modules:
            data = request["data"] if path == request["model"] else None
            modules[path] = runtime._load_for_executorch(path, data)
        return modules[path].run_method(method, [arrays[name] for name in names])

    return call


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _seconds_of_others() -> float:
    """Processor time used by all but this process, where the system tells it."""
    if not (path := Path("/proc/stat")).exists():
        return 0.0
    ticks = sum(map(int, path.read_text().split()[1:4]))
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _timings(runtime: Any, request: dict[str, Any]) -> dict[str, Any]:
    """The seconds of each reading of an input, and of each step of decoding. The first of both is
    a warm-up, and the first reading loads the file."""
    call, before = _caller(runtime, request), _peak_bytes()
    start, others = time.monotonic(), _seconds_of_others()

    def timed(rows: list[Any]) -> float:
        start = time.perf_counter()
        for row in rows:
            call(*row)
        return time.perf_counter() - start

    load, readings = timed(request["reading"]), list[float]()
    while len(readings) < (_MOST_READINGS if sum(readings) < _SECONDS else _FEWEST_READINGS):
        readings.append(timed(request["reading"]))
    steps = [timed(rows) for rows in request["steps"]][1:]
    busy = (_seconds_of_others() - others) / max(time.monotonic() - start, _SECONDS)
    memory = _peak_bytes() - before
    return {"load": load, "readings": readings, "steps": steps, "memory": memory, "busy": busy}


def _logits(runtime: Any, request: dict[str, Any]) -> Any:
    if "script" in request:  # calls of any methods, whose outputs are joined into one row
        call = _caller(runtime, request)
        outputs = (output for row in request["script"] for output in call(*row))
        return np.concatenate([np.from_dlpack(output).flatten() for output in outputs])
    module, rows = runtime._load_for_executorch(request["model"], request["data"]), []
    for tokens, position in request.get("calls", ()):
        for at in range(0, len(tokens), request["chunk"]):
            piece = tokens[at : at + request["chunk"]]
            logits = module.forward([_tensor([piece]), _tensor([position + at])])[0]
        logits = logits.float() if "torch" in sys.modules else logits
        rows.append(np.from_dlpack(logits).reshape(-1, logits.shape[-1])[-1].astype(np.float32))
    return np.stack(rows)


def _ids(request: dict[str, Any]) -> list[list[int]]:
    tokenizer = getattr(import_module("pytorch_tokenizers"), request["tokenizer_class"])()
    tokenizer.load(request["tokenizer"])
    return [list(tokenizer.encode(text, 0, 0)) for text in request["texts"]]


def _generates(root: Path, request: dict[str, Any]) -> bool:
    bindings = _bindings(root, "llm/runner/_llm_runner")
    if has_runner := hasattr(bindings, "TextLLMRunner"):  # from 1.2 on
        runner = bindings.TextLLMRunner(request["model"], request["tokenizer"], request["data"])
        runner.generate("a", bindings.GenerationConfig(max_new_tokens=1, echo=False))
    return has_runner


def _run(request: dict[str, Any]) -> dict[str, Any]:
    root = Path(str(metadata.distribution("executorch").locate_file("executorch")))
    if os.environ.get(OUTPUTS) != "executorch":
        import_module("torch")
    for library in root.parent.glob("torch/lib/libtorch_cpu.dylib"):  # which the kernels need
        ctypes.CDLL(str(library))
    runtime = _bindings(root, "pybindings/_C") or _bindings(root, "pybindings/_portable_lib")
    for pattern in request["kernels"]:
        ctypes.CDLL(str(next(root.glob(pattern))))
    if hasattr(runtime, "_set_option"):  # as in the apps; older wheels have no switch
        runtime._set_option("XnnpackBackend", {"weight_cache_enabled": True})
    answer: dict[str, Any] = {
        "version": metadata.version("executorch"),
        "operators": sorted(runtime._get_operator_names()),
    }
    if "reading" in request:
        answer |= _timings(runtime, request)
    elif request.get("model"):
        answer["logits"] = _logits(runtime, request)
        answer["generated"] = "tokenizer" in request and _generates(root, request)
    return answer


def main() -> None:
    """A tokenizer alone needs no runtime."""
    request, packed = json.load(sys.stdin), io.BytesIO()
    with os.fdopen(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # the runtime prints too
        answer = _run(request) if "model" in request or "tokenizer" not in request else {}
        if "tokenizer" in request:
            answer["ids"] = _ids(request)
        arrays = {"logits": answer.pop("logits")} if "logits" in answer else {}
        np.savez(packed, answer=json.dumps(answer), **arrays)
        out.write(packed.getbuffer())


if __name__ == "__main__":
    main()
