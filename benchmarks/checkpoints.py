"""The checkpoints that benchmarks build: the real small one, and random ones of real shapes."""

import json
import re
from itertools import groupby
from pathlib import Path

import numpy as np

from published import describe

_SMOLLM2 = {
    "135M": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "360M": "a10cc1512eabd3dde888204e902eca88bddb4951",
}
_POOL = 1 << 22


def smollm2(size: str = "135M") -> Path:
    from huggingface_hub import snapshot_download

    name, revision = f"HuggingFaceTB/SmolLM2-{size}-Instruct", _SMOLLM2[size]
    patterns = ["config.json", "generation_config.json", "tokenizer*.json", "*.safetensors"]
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def write_random(folder: Path, shape: str, layers: int | None, seed: int) -> None:
    """One shard a layer. No two tensors are equal, so none can be stored once."""
    import torch
    from safetensors.torch import save_file

    (config, shapes), random = describe(shape, layers), np.random.default_rng(seed)
    # Drawing from a pool of normal values is several times faster than making each anew.
    pool = torch.from_numpy(random.standard_normal(_POOL, np.float32))

    def tensor(size: tuple[int, ...]) -> torch.Tensor:
        if len(size) != 2:
            return torch.from_numpy(
                random.uniform(0.8, 1.2, size) / (size[2:] or (1,))[0]
            ).bfloat16()
        runs = (pool * size[1] ** -0.5).bfloat16().unfold(0, size[1], 1)
        return runs[torch.from_numpy(random.integers(0, len(runs), size[0]))]

    folder.mkdir(parents=True)
    shards = [
        [*names] for _, names in groupby(shapes, lambda name: re.findall(r"layers\.\d+", name))
    ]
    places: dict[str, str] = {}
    for index, names in enumerate(shards, 1):
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor(shapes[name]) for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    index_file = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index_file))
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
