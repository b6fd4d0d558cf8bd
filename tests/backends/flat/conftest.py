import itertools

import pytest

import flat_models
from edgemake.build import stages


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return flat_models.save_float(tmp_path_factory.mktemp("untied"))


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return flat_models.save_float(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture
def build(tmp_path):
    folders = (tmp_path / f"out{index}" for index in itertools.count())

    def run(source, *overrides):
        overrides = [f"source.uri={source}", *overrides]
        return stages.build(None, overrides, out=next(folders), root=tmp_path)

    return run


@pytest.fixture
def check(tmp_path):
    return lambda source, *overrides: stages.check(
        None, [f"source.uri={source}", *overrides], root=tmp_path
    )
