"""Stand-ins for llama_main and executor_runner, with their flags and messages."""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np

from edgemake.runtime import native


def flags(names):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in names.split():
        parser.add_argument(f"--{name}")
    return parser.parse_args(sys.argv[2:])


def llama_main():
    """The wheel's text runner is the one in llama_main, and prints the statistics itself."""
    names = "model_path data_paths tokenizer_path prompt temperature max_new_tokens ignore_eos"
    given, module = flags(f"{names} warmup"), native.text_runner_module()
    runner = module.TextLLMRunner(given.model_path, given.tokenizer_path, given.data_paths)
    config = module.GenerationConfig(max_new_tokens=int(given.max_new_tokens))
    config.temperature = float(given.temperature)
    runner.generate(given.prompt, config)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"RSS after finishing text generation: {peak:f} MiB (0 if unsupported)", file=sys.stderr)


def executor_runner():
    given = flags("model_path data_path method_name inputs output_file print_output num_executions")
    start, count = time.perf_counter(), int(given.num_executions or 1)
    module = native.runtime()._load_for_executorch(given.model_path, given.data_path)
    meta = module.method_meta(given.method_name)
    print(f"Model loaded in {1e3 * (time.perf_counter() - start):f} ms.", file=sys.stderr)
    tensors = [meta.input_tensor_meta(at) for at in range(meta.num_inputs())]
    inputs = [
        np.fromfile(path, {3: "i4", 4: "i8", 6: "f4"}[tensor.dtype()]).reshape(tensor.sizes())
        for path, tensor in zip(given.inputs.split(","), tensors, strict=True)
    ]
    for done in range(1, count + 1):
        start = time.perf_counter()
        outputs = module.run_method(given.method_name, inputs)
        took = 1e3 * (time.perf_counter() - start)
        print(f"Iteration {done} of {count}: {took:f} ms", file=sys.stderr)
    for at, output in enumerate(outputs if given.output_file else ()):
        Path(f"{given.output_file}-{at}.bin").write_bytes(np.from_dlpack(output).tobytes())


if __name__ == "__main__":
    native.do_without_torch()
    globals()[sys.argv[1]]()
