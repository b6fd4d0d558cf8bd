"""Runs a .pte in another build of ExecuTorch: `python guest.py REQUEST.json OUT_FOLDER`.

That Python has no edgemake, so this imports none of it. It writes logits.npy, the last row of
each call, and answer.json.
"""

import ctypes
import json
import os
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

import numpy as np


def _bindings(root: Path, name: str) -> Any:
    """An extension module, or None. Its package would import the whole compiler."""
    for path in root.glob(f"extension/{name}.*.so"):
        spec = util.spec_from_file_location(f"executorch.extension.{name.replace('/', '.')}", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return None


def _logits(runtime: Any, request: dict[str, Any]) -> Any:
    # Before 1.6, the bindings take only torch's tensors.
    tensor = import_module("torch").tensor if "torch" in sys.modules else np.array
    module, rows = runtime._load_for_executorch(request["model"], request["data"]), []
    if "script" in request:  # calls of any methods, whose outputs are joined into one row
        arrays, modules = np.load(request["arrays"]), {request["model"]: module}
        for path, method, names in request["script"]:
            modules[path] = modules.get(path) or runtime._load_for_executorch(path)
            outputs = modules[path].run_method(method, [tensor(arrays[name]) for name in names])
            rows += [np.from_dlpack(output).flatten() for output in outputs]
        return np.concatenate(rows)
    for tokens, position in request.get("calls", ()):
        for at in range(0, len(tokens), request["chunk"]):
            piece = tokens[at : at + request["chunk"]]
            logits = module.forward([tensor([piece]), tensor([position + at])])[0]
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


def _run(request: dict[str, Any], out: Path) -> dict[str, Any]:
    root = Path(str(metadata.distribution("executorch").locate_file("executorch")))
    if os.environ.get("EXECUTORCH_PYBINDINGS_TENSOR_OUTPUT") != "executorch":
        import_module("torch")
    runtime = _bindings(root, "pybindings/_C") or _bindings(root, "pybindings/_portable_lib")
    for pattern in request["kernels"]:
        ctypes.CDLL(str(next(root.glob(pattern))))
    if hasattr(runtime, "_set_option"):  # as in the apps; older wheels have no switch
        runtime._set_option("XnnpackBackend", {"weight_cache_enabled": True})
    answer: dict[str, Any] = {
        "version": metadata.version("executorch"),
        "operators": sorted(runtime._get_operator_names()),
    }
    if request.get("model"):
        np.save(out / "logits.npy", _logits(runtime, request))
        answer["generated"] = "tokenizer" in request and _generates(root, request)
    return answer


def main(request: dict[str, Any], out: Path) -> None:
    """A tokenizer alone needs no runtime."""
    answer = _run(request, out) if "model" in request or "tokenizer" not in request else {}
    if "tokenizer" in request:
        answer["ids"] = _ids(request)
    (out / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
