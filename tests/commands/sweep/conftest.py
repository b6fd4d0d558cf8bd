import json
from types import SimpleNamespace

import pytest

import flat_models
import tiny


@pytest.fixture(scope="session")
def swept(edgemake, tiny_llama, tmp_path_factory):
    """One real sweep of .pte files, by the real command, in a project of its own."""
    root = tmp_path_factory.mktemp("project")
    (root / "recipes").mkdir()
    (root / "recipes" / "tiny.yaml").write_text(
        f"source: {{uri: {json.dumps(str(tiny_llama))}}}\n"
        "eval: {tokens: 256, window: 128}\n"
        "sweep:\n"
        "  over: {quant.group_size: [32, 48]}\n"
        "  where: [size_mb<=1]\n"
    )
    arguments = ("sweep", "tiny", "quant.method=rtn,mse", "--save", "chosen")
    done = edgemake(*arguments, cwd=root)
    out = root / "sweeps" / "tiny"
    results = json.loads((out / "results.json").read_text())
    return SimpleNamespace(root=root, out=out, arguments=arguments, done=done, results=results)


@pytest.fixture(scope="session")
def flat_model(tmp_path_factory):
    """Made without torch. As a .bin it needs no compiler, so a test can have an empty store."""
    folder = tmp_path_factory.mktemp("flat")
    config = flat_models.configuration()
    flat_models.save(folder, flat_models.float_tensors(config), config)
    (folder / "tokenizer.model").unlink()
    tiny.save_tokenizer(folder)
    return folder
