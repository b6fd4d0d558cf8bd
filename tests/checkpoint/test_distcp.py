"""Folders that torch.distributed.checkpoint wrote."""

import random
import shutil
import subprocess
import sys

import pytest
import torch.distributed.checkpoint as dcp

import tiny
from edgemake.errors import InputError
from trainers import assert_same_tensors, said

pytestmark = pytest.mark.filterwarnings("ignore")
# Two ranks. FSDP shards a matrix by its rows, and tensor parallelism some by their columns.
RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

source, out, meeting = sys.argv[1:]
other = os.fork()
dist.init_process_group("gloo", f"file://{meeting}", rank=int(not other), world_size=2)
mesh = init_device_mesh("cpu", (2,))
state = {
    name: distribute_tensor(tensor, mesh, [Shard(int("down" in name))])
    for name, tensor in load_file(source).items()
}
dcp.save({"model": state}, checkpoint_id=out)
dist.barrier()
os._exit(other and os.waitstatus_to_exitcode(os.waitpid(other, 0)[1]))
"""


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    """As transformers lays out a run with FSDP's sharded state dicts."""
    folder = tmp_path_factory.mktemp("sharded") / "run"
    shutil.copytree(tiny_llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    out = folder / "checkpoint-7" / "pytorch_model_fsdp_0"
    arguments = (tiny_llama / "model.safetensors", out, folder.with_name("meeting"))
    subprocess.run([sys.executable, "-c", RANKS, *arguments], check=True, timeout=300)
    return folder


def test_two_ranks_shards_give_the_model(run, tiny_llama, weights_of):
    assert_same_tensors(weights_of(run), weights_of(tiny_llama))


def test_the_optimizer_is_left_out_with_a_note(copy, tiny_llama, weights_of, check):
    (copy / "model.safetensors").unlink()
    state = tiny.make_model().state_dict()
    moments = {f"{name}.{kind}": tensor for name, tensor in state.items() for kind in "mv"}
    dcp.save({"model": state, "optimizer": moments, "step": 3}, checkpoint_id=copy)
    assert_same_tensors(weights_of(copy), weights_of(tiny_llama))
    assert "also holds optimizer, step" in said(check(copy), "note")


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        (".metadata", None, "have no .metadata"),
        ("__1_0.distcp", None, "__1_0.distcp is missing"),
        ("__1_0.distcp", 5000, "__1_0.distcp is truncated"),
        (".metadata", 5000, ".metadata is truncated"),
    ],
)
def test_a_partial_copy_is_named(run, tmp_path, check, name, kept, message):
    file = next(shutil.copytree(run, tmp_path / "run").rglob(name))
    file.write_bytes(file.read_bytes()[:kept]) if kept else file.unlink()
    with pytest.raises(InputError, match=message):
        check(tmp_path / "run")


def test_a_damaged_index_is_refused_or_harmless(run, tmp_path):
    from edgemake.formats.distcp import read_distcp

    files = {file.name: file for file in next(run.rglob(".metadata")).parent.iterdir()}
    whole, choose, refused = files[".metadata"].read_bytes(), random.Random(0), 0
    files[".metadata"] = tmp_path / "index"
    for _ in range(150):
        data = bytearray(whole)
        data[choose.randrange(len(data))] = choose.randrange(256)
        files[".metadata"].write_bytes(data)
        try:
            read_distcp(files)
        except InputError:
            refused += 1
    assert refused > 50
