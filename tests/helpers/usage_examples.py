"""The examples in an artifact's USAGE.md, and its expected.json."""

import contextlib
import json
import re


def examples(built):
    """By language, of a build or of the page's text."""
    text = built if isinstance(built, str) else (built.out / "USAGE.md").read_text()
    return dict(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))


def python_example(built, name="example"):
    """What it defines. Named __main__, it also prints its own sample's result."""
    defined = {"__name__": name}
    with contextlib.chdir(built.out):
        exec(examples(built)["python"], defined)
    return defined


def expected(built):
    return json.loads((built.out / "expected.json").read_bytes())


def save_resnet(folder, kind):
    """Its processor crops the centre of a larger picture."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate("abc")))
    getattr(transformers, f"ResNet{kind}")(config).eval().save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.8}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder
