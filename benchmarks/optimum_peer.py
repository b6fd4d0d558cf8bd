"""Hugging Face's exporter, the second peer. It needs other versions of ExecuTorch and torch, so it
gets an environment of its own."""

import subprocess
import sys
from pathlib import Path

_PINS = ("optimum-executorch==1.1.0", "executorch==1.5.1", "torch==2.16.0", "torchao==0.18.0")
_SETTINGS = (
    "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache "
    "--qlinear 8da4w --qlinear_group_size 32 --qembedding 8w --max_seq_len 1024"
)


def install(work: Path) -> Path:
    """The folder of its environment."""
    uv, home = Path(sys.executable).with_name("uv"), work / "environment"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, home], check=True)
    options = ("--quiet", "--system-certs", "--compile-bytecode", "--python", str(home))
    subprocess.run([uv, "pip", "install", *options, *_PINS], check=True)
    return home


def prepare(checkpoint: Path, work: Path) -> list[str]:
    """Install it, untimed; return the command that writes `work`/model.pte."""
    export = [str(install(work) / "bin/optimum-cli"), "export", "executorch", *_SETTINGS.split()]
    return [*export, "--model", str(checkpoint), "--output_dir", str(work)]
