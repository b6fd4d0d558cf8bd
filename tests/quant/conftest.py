import pytest

from edgemake.build.checking import check_recipe, load_model
from edgemake.engine.step import Job
from edgemake.engine.store import Store
from edgemake.recipe.compose import compose


@pytest.fixture(scope="session")
def checked(tmp_path_factory):
    """Checks a checkpoint folder with overrides, as a build does."""
    root = tmp_path_factory.mktemp("project")

    def check(folder, *overrides):
        composed = compose(None, [f"source.uri={folder}", *overrides], root=root)
        return check_recipe(composed, load_model(composed, Store()))

    return check


@pytest.fixture(scope="session")
def run_here(tmp_path_factory):
    """Runs a step and those that it needs in this process, with no cache: (files, result)."""
    import pkgutil

    def run(step):
        if isinstance(step, dict):
            return {name: file.path for name, file in step.items()}, {}
        inputs = {name: run(each) for name, each in step.inputs.items()}
        files, results = ({name: done[i] for name, done in inputs.items()} for i in (0, 1))
        out = tmp_path_factory.mktemp(step.stage.name)
        job = Job(step.params, files, results, out, lambda done, total: None)
        result = pkgutil.resolve_name(step.stage.run)(job)
        return {path.name: path for path in out.iterdir()}, result

    return run


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Threads only wait for each other on matrices this small."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
