import json
import shutil

import numpy as np
import pytest

from edgemake.build import stages
from edgemake.build.checking import check_recipe, load_model
from edgemake.checkpoint.weights import open_weights
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.recipe.compose import compose
from plans import publish_plan


def _checked(source, overrides):
    composed = compose(None, [f"source.uri={source}", *overrides])
    return check_recipe(composed, load_model(composed, Store()))


@pytest.fixture
def check():
    return lambda source, *overrides: _checked(source, overrides)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Builds on one engine, whose worker starts torch once."""
    with Engine(Store(), workers=1) as engine:

        def run(source, *overrides):
            plan = stages.plan(_checked(source, overrides), engine)
            out = tmp_path_factory.mktemp("built") / "out"
            return publish_plan(plan, engine.run(plan.wanted), out)

        yield run


@pytest.fixture
def weights_of(check):
    """A source's spec and tensors, read from just the files that a stage would be given."""

    def read(source, *overrides):
        model = check(source, *overrides).model
        spec = model.checkpoint.spec
        files = {name: model.fetched.files[name].path for name in model.checkpoint.weight_files}
        weights = open_weights(files, spec)
        # In two pieces, which split a head and a shard.
        return spec, {
            name: np.concatenate([weights.read(name, slice(5)), weights.read(name, slice(5, None))])
            for name in spec.shapes()
        }

    return read


@pytest.fixture
def copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def edit():
    """Change keys of a JSON file. `...` removes one."""

    def change(path, **changes):
        merged = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({k: v for k, v in merged.items() if v is not ...}, indent=1))

    return change
