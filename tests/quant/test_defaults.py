import pytest

import tiny
from edgemake.build.stages import check


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("tied")
    tiny.save_model(root / "tied", tie_word_embeddings=True)
    tiny.save_model(root / "wordy", tie_word_embeddings=True, vocab_size=1024)
    tiny.save_model(root / "untied")
    deep = {"num_hidden_layers": 24, "vocab_size": 4096}
    tiny.save_model(root / "deep", tie_word_embeddings=True, **deep)
    tiny.save_model(root / "deep-untied", **deep)
    return lambda name, *words: check(
        None, [f"source.uri={root / name}", "quant=8da4w", *words], root=root
    )


def test_a_tied_table_is_stored_once_unless_the_recipe_says_otherwise(checked):
    default, stated = checked("tied"), checked("tied", "quant.classifier.bits=8")
    assert (default.recipe, default.file_bytes) == (stated.recipe, stated.file_bytes)
    assert default.file_bytes < checked("tied", "quant.classifier.bits=4").file_bytes


@pytest.mark.parametrize(
    "words",
    [
        "untied",
        "wordy",  # the table is over a third of what a token reads
        "tied quant.embedding.bits=4",
        "tied quant.embedding.group_size=32",
        "tied quant.classifier.group_size=64",
        "tied quant.rules=[{match:classifier,bits:4}]",
        "tied export.link=false",
        "tied backend=vulkan quant=4w",
        "tied quant=none",
    ],
)
def test_the_classifier_stays_as_the_blocks_where_sharing_would_not_pay(checked, words):
    assert checked(*words.split()).recipe["quant"]["classifier"]["bits"] is None


def test_a_deep_model_spends_some_of_the_shared_tables_bytes_on_its_first_block(checked):
    default = checked("deep")
    rules = {rule["match"]: rule["bits"] for rule in default.recipe["quant"]["rules"]}
    assert rules == {f"layers.0.{name}": 8 for name in ["q", "k", "v", "o", "gate", "up", "down"]}
    others = (checked("deep", word) for word in ("quant.rules=[]", "quant.classifier.bits=4"))
    assert next(others).file_bytes < default.file_bytes < next(others).file_bytes


@pytest.mark.parametrize(
    "words",
    [
        "tied",
        "deep-untied",
        "deep-untied quant.classifier.bits=8",
        "deep quant.rules=[]",
        "deep quant.classifier.bits=4",
        "deep quant=8da8w",
        "deep quant.budget_mb=5",
        "deep export.link=false",
    ],
)
def test_the_first_block_stays_as_the_others(checked, words):
    assert not checked(*words.split()).recipe["quant"]["rules"]
