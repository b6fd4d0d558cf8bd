"""Damages each file of some checkpoints in turn, and reads them under a memory cap.

    python tests/checkpoint/fuzz.py ROUNDS SEED FILE...

A file's folder is its checkpoint; a folder "adapter" in it is the adapter. Anything but a result
or an InputError with a fix ends the run with a traceback.
"""

import json
import random
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path

import psutil

from edgemake.checkpoint.ids import resolve_ids
from edgemake.checkpoint.load import read_model
from edgemake.checkpoint.weights import open_weights
from edgemake.errors import InputError

CAP = 512 << 20
VALUES = [None, True, -1, 0, 3, 2**31, 2**70, 1e300, 0.5, float("nan"), "", "(", "\ud800", "yarn"]
VALUES += [[], [[]], [1], ["a"], [2**40, 2**40], {}, {"a": {}}, {"type": []}, {"(": 1}]


def change_value(value, rng):
    """Replace or remove one value, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = change_value(value[key], rng)
    return value


def damage(name, data, rng):
    if name.endswith(".json") and rng.random() < 0.8:
        return json.dumps(change_value(json.loads(data), rng)).encode()
    if name.endswith(".safetensors") and rng.random() < 0.6:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(change_value(json.loads(data[8:end]), rng)).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]
    data, size = bytearray(data), len(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        # Headers and directories lie at the two ends.
        near = rng.randrange(min(size, 3000))
        at = rng.choice([near, near, size - 1 - near, rng.randrange(size)])
        new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\xff\xff\xff\x7f", b"\0", b"9"])
        data[at : at + (len(new) if rng.random() < 0.9 else 0)] = new
    return bytes(data[: rng.randrange(size)] if rng.random() < 0.05 else data)


def read(folder):
    files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
    checkpoint = read_model(files, {})
    resolve_ids(checkpoint, None, None)
    weights = open_weights({name: files[name] for name in checkpoint.weight_files}, checkpoint.spec)
    for name, shape in checkpoint.spec.shapes().items():
        assert weights.read(name).shape == shape


def fuzz(path, rounds, seed):
    folder = path.parent.parent if path.parent.name == "adapter" else path.parent
    whole, outcomes = path.read_bytes(), Counter()
    read(folder)
    for turn in range(rounds):
        path.write_bytes(damage(path.name, whole, random.Random(f"{seed} {turn}")))
        try:
            read(folder)
            outcomes["read"] += 1
        except InputError as error:
            assert all(p.fix for p in error.problems if p.severity == "error"), error
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"{path}, seed {seed}, round {turn}")
            raise
        finally:
            path.write_bytes(whole)
    return outcomes


if __name__ == "__main__":
    limit = psutil.Process().memory_info().vms + CAP
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    warnings.simplefilter("error", RuntimeWarning)
    rounds, seed, *paths = sys.argv[1:]
    print(json.dumps({path: fuzz(Path(path), int(rounds), seed) for path in paths}))
