import pytest

import encoders
import media_models
from edgemake import api


def _made(factory, kind):
    folder = factory.mktemp(kind)
    return folder, encoders.save_bert(folder, kind)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """Its folder, and transformers' model."""
    folder, model = _made(tmp_path_factory, "BertModel")
    pooling = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    encoders.save_modules(folder, pooling, prompts={"query": "what ", "document": ""})
    return folder, model


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return _made(tmp_path_factory, "BertForSequenceClassification")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    def build(source, *words):
        return api.build(None, [f"source.uri={source}", *words], out=tmp_path_factory.mktemp("out"))

    return build


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    """Its folder, and transformers' model and feature extractor."""
    folder = tmp_path_factory.mktemp("whisper")
    return folder, *media_models.save_whisper(folder)


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """Its folder, and transformers' model and processor."""
    folder = tmp_path_factory.mktemp("smolvlm")
    return folder, *media_models.save_smolvlm(folder)
