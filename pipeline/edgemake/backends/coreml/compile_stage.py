"""The compile stage: one shard as a Core ML package, in the form that ExecuTorch embeds."""

import hashlib
import json
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

import coremltools as ct

from edgemake.backends.baked import BLOB, Compile
from edgemake.backends.coreml import METADATA, MODEL, PACKAGE, ROOT, SPECIFICATIONS
from edgemake.backends.coreml.packages import write_archive
from edgemake.backends.coreml.translate import Translator
from edgemake.checkpoint.weights import open_tensors
from edgemake.engine.step import Job


def _make_repeatable(package: Path, spec: Any) -> None:
    """Take out the date and the random ids that coremltools writes."""
    spec.description.metadata.userDefined.clear()
    (package / MODEL).write_bytes(spec.SerializeToString(deterministic=True))
    path = package / "Manifest.json"
    manifest = json.loads(path.read_text())
    items = manifest["itemInfoEntries"]
    ids = {old: str(uuid.uuid5(uuid.NAMESPACE_URL, items[old]["path"])).upper() for old in items}
    manifest["itemInfoEntries"] = {ids[old]: item for old, item in items.items()}
    manifest["rootModelIdentifier"] = ids[manifest["rootModelIdentifier"]]
    path.write_text(json.dumps(manifest, sort_keys=True))


def _identifier(package: Path) -> str:
    """The device caches a compiled model under this, so it must change with the content."""
    hasher = hashlib.sha256()
    for path in sorted(filter(Path.is_file, package.rglob("*"))):
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return f"executorch_{uuid.UUID(bytes=hasher.digest()[:16])}"


def run(job: Job[Compile]) -> dict[str, Any]:
    shard, settings = job.params.shard, job.params.settings
    weights = open_tensors(job.files["tensors"], shard.spec)
    version = SPECIFICATIONS[settings.minimum_os]
    model = ct.convert(
        Translator(weights, settings).translate(shard.static().graph),
        convert_to="mlprogram",
        minimum_deployment_target=ct.target(version),
        compute_precision=ct.precision.FLOAT32,  # which leaves every type as it was written
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
    )
    spec = model.get_spec()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / ROOT
        folder.mkdir()
        shutil.move(model.package_path, folder / PACKAGE)
        _make_repeatable(folder / PACKAGE, spec)
        metadata = {
            "inputNames": [feature.name for feature in spec.description.input],
            "outputNames": [feature.name for feature in spec.description.output],
            "identifier": _identifier(folder / PACKAGE),
        }
        (folder / METADATA).write_text(json.dumps(metadata))
        write_archive(folder, job.out / BLOB)
    specs = {
        "min_deployment_target": str(version),
        "model_compute_precision": settings.dtype.replace("fp", "float"),
        "model_type": "model",
    }
    needs = {
        "minimum_os": settings.minimum_os,
        "precision": settings.dtype,
        "kv_cache": "Core ML state" if settings.stateful else "ExecuTorch buffers",
    }
    return {
        "settings": {key: value.encode().hex() for key, value in specs.items()},
        "runtime": {"coreml": needs},
        "verified": ["Core ML, on the build machine"],
    }
