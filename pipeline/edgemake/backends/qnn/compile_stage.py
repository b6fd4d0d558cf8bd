"""The compile stage: QNN prepares one shard as a context binary for one chip."""

import hashlib
import json
from typing import Any

from edgemake.backends.baked import BLOB, Compile
from edgemake.backends.qnn import Settings
from edgemake.backends.qnn.chips import HEXAGON
from edgemake.backends.qnn.encodings import RANGES
from edgemake.backends.qnn.translate import Translator
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job
from edgemake.errors import EdgemakeError, Problem
from edgemake.runtime import vendor_libraries
from edgemake.runtime.native import native_output, runtime

_SIGNATURE = slice(4, 12)  # in the header that ExecuTorch puts before the context binary


def _options(settings: Settings) -> bytes:
    from executorch.backends.qualcomm.serialization import qc_schema
    from executorch.backends.qualcomm.utils import utils

    (spec,) = utils.generate_qnn_executorch_compiler_spec(
        qc_schema.QcomChipset[settings.chip],
        utils.generate_htp_compiler_spec(use_fp16=not settings.quantized),
    )
    return bytes(spec.value)


def run(job: Job[Compile]) -> dict[str, Any]:
    shard, settings = job.params.shard, job.params.settings
    weights, seen = open_tensors(job.files["tensors"], shard.spec), None
    if settings.quantized:
        seen = json.loads(job.files["ranges"][RANGES].read_text())["ranges"]
    with native_output() as log:
        # Compiling exposes Qualcomm's symbols as running does, and this process may verify next.
        runtime()
        vendor_libraries.preload(["QnnBackend"])
        from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as api

        options, build = _options(settings), api.GetQnnSdkBuildId("libQnnHtp.so")
        operations = Translator(
            api, shard.static().graph, weights, seen, settings.cache_bits
        ).translate()
        manager, blob = api.QnnManager(options), bytearray()
        try:
            if manager.InitBackend() == manager.InitContext(["forward"]) == api.Error.Ok:
                blob = bytearray(manager.Compile(["forward"], [operations]))
        finally:
            manager.Destroy()
        errors = [line for line in log().splitlines() if line.startswith("[ERROR]")]
    if not blob:
        raise EdgemakeError(
            Problem(
                f"QNN could not compile {shard.label} for {settings.chip}",
                detail="\n".join(errors[-8:]),
                fix="lower backend.shard_mb, export.context_length or export.prefill_chunk",
            )
        )
    # The runtime tells contexts apart by this field, which ExecuTorch fills with the time.
    blob[_SIGNATURE] = hashlib.sha256(blob[_SIGNATURE.stop :]).digest()[:8]
    (job.out / BLOB).write_bytes(blob)
    hexagon = f"V{HEXAGON[settings.chip]}"
    names = ["Htp", "System", f"Htp{hexagon}Stub", f"Htp{hexagon}Skel"]
    needs = {
        "soc": settings.chip,
        "hexagon": hexagon.lower(),
        "version": ".".join(build.removeprefix("v").split(".")[:3]),
        "libraries": ["libqnn_executorch_backend.so", *(f"libQnn{name}.so" for name in names)],
    }
    return {
        "settings": {"qnn_compile_spec": options.hex()},
        "runtime": {"qnn": needs},
        "verified": [f"Qualcomm's x86 HTP emulator (QNN {needs['version']}), as {settings.chip}"],
    }
