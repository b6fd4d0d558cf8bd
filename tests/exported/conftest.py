import numpy as np
import pytest
import torch
from PIL import Image

import encoders
from edgemake import api
from edgemake.runtime.methods import open_methods


@pytest.fixture
def project(tmp_path):
    """A project's root, in which recipes are given as overrides."""

    class Project:
        root = tmp_path

        def check(self, *overrides):
            return api.check(None, overrides, root=tmp_path)

        def build(self, *overrides, out="out"):
            return api.build(None, overrides, root=tmp_path, out=tmp_path / out)

        def call(self, built, *inputs):
            return open_methods(built.model)("forward", [inputs])[0]

        def save(self, kind, processor=None, **config):
            """A tiny transformers checkpoint whose weights are large enough to show a fault."""
            import transformers

            torch.manual_seed(0)
            cls = getattr(transformers, kind)
            model = cls(cls.config_class(**config)).eval()
            for name, weight in model.state_dict().items():
                if weight.is_floating_point() and name in dict(model.named_parameters()):
                    if weight.dim() > 1:
                        weight.normal_(0, weight[0].numel() ** -0.5)
                    elif not name.endswith(("bias", "weight")):  # layer scales start near 0
                        weight.uniform_(0.5, 1)
            model.save_pretrained(tmp_path / "model")
            if processor:
                processor.save_pretrained(tmp_path / "model")
            elif "vocab_size" in config:
                encoders.save_word_pieces(tmp_path / "model")
            return model

        def pictures(self, count=4):
            """In data/, with a folder for each of two classes."""
            random, paths = np.random.default_rng(0), []
            for at in range(count):
                paths.append(tmp_path / "data" / f"LABEL_{at % 2}" / f"{at // 2}.png")
                paths[-1].parent.mkdir(parents=True, exist_ok=True)
                blocks = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
                blocks.resize((70, 50), Image.Resampling.BICUBIC).save(paths[-1])
            return paths

    (tmp_path / "recipes").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        yield Project()
