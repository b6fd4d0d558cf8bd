"""Files inside the ExecuTorch wheel, found without importing it. None of them is public API."""

import importlib.util
from pathlib import Path

from edgemake.errors import EdgemakeError, Problem

FLATC = "data/bin/flatc"
PROGRAM_SCHEMA = "schema/program.fbs"
DATA_SCHEMA = "extension/flat_tensor/serialize/flat_tensor.fbs"
XNNPACK_SCHEMA = "backends/xnnpack/serialization/schema.fbs"
LLM_KERNELS = "extension/llm/custom_ops/libcustom_ops_aot_lib.*"
QUANTIZED_KERNELS = "kernels/quantized/libquantized_ops_aot_lib.*"
TEXT_RUNNER = "extension/llm/runner/_llm_runner.*.so"


def wheel_file(pattern: str) -> Path:
    spec = importlib.util.find_spec("executorch")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob(pattern)):
            return path
    raise EdgemakeError(
        Problem(
            f"the installed ExecuTorch has no {pattern}",
            fix="install the version that edgemake needs: pip install 'executorch==1.6.*'",
        )
    )
