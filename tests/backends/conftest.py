import numpy as np
import pytest

import encoders
import tiny
from edgemake.build import checking, stages
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.families import FAMILIES
from edgemake.recipe.compose import compose
from plans import publish_plan


def plan_for(engine, source, overrides):
    composed = compose(None, [f"source.uri={source}", *overrides])
    model = checking.load_model(composed, engine.store)
    return stages.plan(checking.check_recipe(composed, model), engine)


@pytest.fixture(scope="module")
def engine(shared_store):
    """One warm worker, as each vendor's compiler takes seconds to import."""
    with Engine(Store(), workers=1) as warm:
        yield warm


@pytest.fixture(scope="module")
def build(engine, tmp_path_factory):
    def run(source, *overrides):
        plan, out = plan_for(engine, source, overrides), tmp_path_factory.mktemp("out") / "artifact"
        return publish_plan(plan, engine.run(plan.wanted), out)

    return run


@pytest.fixture(scope="module")
def planned(engine):
    """The link step of a quantized build, and the files of the weights that it links."""

    def run(source, *overrides):
        plan = plan_for(engine, source, overrides)
        files = engine.run([plan.program.upstream.tensors])[plan.program.upstream.tensors].files
        return plan.program.link, {name: file.path for name, file in files.items()}

    return run


@pytest.fixture(scope="session")
def tokens():
    return np.random.default_rng(0).integers(0, tiny.VOCAB, 64).tolist()


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory, tokens):
    """A checkpoint's folder, and the logits that transformers gives for `tokens`."""
    import torch

    def make(family="llama", **config):
        folder = tmp_path_factory.mktemp(family)
        model = tiny.save_model(folder, family, **config)
        with torch.no_grad():
            return folder, model(torch.tensor([tokens])).logits[0].numpy()

    return make


@pytest.fixture(scope="session")
def llama(make_checkpoint):
    return make_checkpoint()


@pytest.fixture(scope="session")
def windowed(make_checkpoint):
    """QK norm, biases, and a sliding window in the last layer alone."""
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}
    return make_checkpoint("qwen3", head_dim=32, attention_bias=True, **window)


@pytest.fixture(scope="session")
def gemma3(make_checkpoint):
    """gelu, two RoPEs, a window, and a soft cap on the logits."""
    return make_checkpoint("gemma3_text", **FAMILIES["gemma3_text"].TINY["scaled"])


@pytest.fixture(scope="session")
def gemma2(make_checkpoint):
    """A soft cap inside attention."""
    return make_checkpoint("gemma2", **FAMILIES["gemma2"].TINY["caps"])


@pytest.fixture(scope="session")
def gpt2(make_checkpoint):
    return make_checkpoint("gpt2", **FAMILIES["gpt2"].TINY["plain"])


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """An embedder's folder, and transformers' model."""
    model = encoders.save_bert(folder := tmp_path_factory.mktemp("bert"))
    encoders.save_modules(folder, {"pooling_mode_mean_tokens": True})
    return folder, model
