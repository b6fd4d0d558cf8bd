"""The stage that digests what a .pte computes: all its bytes but the metadata's methods.

Steps that only run the model are keyed by this digest in place of the file's, so a change of
metadata does not repeat them. It is taken from the file as written, and trusts no linker.
"""

import hashlib
import json
from typing import Any

from edgemake.engine.step import Job
from edgemake.formats.pte.program import read_program


def fingerprint(job: Job[tuple[str, ...]]) -> dict[str, Any]:
    """The params name the methods to leave out."""
    digests = {}
    for name, path in sorted(job.files["model"].items()):
        tree, start = None, 0
        if name.endswith(".pte") and (program := read_program(path)).data_start:
            kept = [m for m in program.tree["execution_plan"] if m["name"] not in job.params]
            tree, start = program.tree | {"execution_plan": kept}, program.data_start
        hasher = hashlib.sha256(json.dumps(tree).encode())
        with path.open("rb") as file:
            file.seek(start)
            while chunk := file.read(1 << 22):
                hasher.update(chunk)
        digests[name] = hasher.hexdigest()
    return {"files": digests, "linked": job.results["model"]}
