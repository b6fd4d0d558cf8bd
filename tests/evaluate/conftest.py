import functools

import pytest

from edgemake.build import checking, stages
from edgemake.commands import evaluate as measure
from edgemake.engine.scheduler import Engine
from edgemake.engine.store import Store
from edgemake.evaluate.steps import DEFAULT_TEXT
from edgemake.recipe.compose import compose
from plans import publish_plan


@pytest.fixture(scope="module")
def engine(shared_store):
    with Engine(Store(shared_store), workers=1) as warm:
        yield warm


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_llama):
    """A project with the tiny checkpoint in it, and a text of over 1,263 tokens."""
    root = tmp_path_factory.mktemp("project")
    (root / "recipes").mkdir()
    (root / "model").mkdir()
    for file in tiny_llama.iterdir():
        (root / "model" / file.name).write_bytes(file.read_bytes())
    (root / "text.txt").write_text(DEFAULT_TEXT.read_text()[:2400])
    return root


@pytest.fixture(scope="module")
def build(engine, project):
    @functools.cache
    def run(*overrides):
        composed = compose(None, [f"source.uri={project / 'model'}", *overrides], root=project)
        checked = checking.check_recipe(composed, checking.load_model(composed, engine.store))
        plan = stages.plan(checked, engine)
        out = project / "artifacts" / str(run.cache_info().misses)
        return publish_plan(plan, engine.run(plan.wanted), out)

    return run


@pytest.fixture(scope="module")
def evaluate(engine, project):
    return functools.partial(
        measure.evaluate, engine=engine, text=project / "text.txt", speed=False
    )
