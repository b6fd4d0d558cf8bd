"""A fine-tune saved with torch.save, and the export_llama flags of another model.

benchmarks/state_dict.py builds this case at TinyLlama's size.
"""

import json

import pytest
import torch

from checkpoint_forms import Original
from edgemake.build import stages
from edgemake.commands.importer.importing import import_recipe
from edgemake.errors import InputError

FLAGS = "-X --xnnpack-extended-ops -qmode 8da4w -d fp16 --embedding-quantize 4,32"
IDS = {"get_bos_id": 128000, "get_eos_ids": [128009, 128001, 128006, 128007]}


def test_check_names_the_ids_and_nothing_false(tiny_llama, tmp_path, monkeypatch):
    original = Original(tiny_llama)
    torch.save(original.state, tmp_path / "tuned.pth")
    params = original.params() | {"multiple_of": 64, "use_scaled_rope": False, "vocab_size": 384}
    (tmp_path / "params.json").write_text(json.dumps(params))
    monkeypatch.chdir(tmp_path)
    arguments = f"-c tuned.pth -p params.json {FLAGS}".split()
    import_recipe([*arguments, "--metadata", json.dumps(IDS)], name="tuned")

    with pytest.raises(InputError) as raised:
        stages.check("tuned")
    said = [(problem.severity, problem.message) for problem in raised.value.problems]
    assert [message for severity, message in said if severity == "error"] == [
        "metadata.bos_id is 128000, but this model has 384 tokens",
        "metadata.eos_ids is [128009, 128001, 128006, 128007], but this model has 384 tokens",
    ]
    assert [message for severity, message in said if severity == "warning"] == [
        "there is no tokenizer, so none is shipped"
    ]
    recipe = stages.check("tuned", ["metadata.bos_id=1", "metadata.eos_ids=[2]"]).recipe
    assert (recipe["export"]["dtype"], recipe["quant"]["embedding"]["bits"]) == ("fp16", 4)
