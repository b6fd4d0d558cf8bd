import pytest

import tiny
from edgemake.build.stages import check


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("tied")
    tiny.save_model(root / "tied", tie_word_embeddings=True)
    tiny.save_model(root / "wordy", tie_word_embeddings=True, vocab_size=1024)
    tiny.save_model(root / "untied")
    return lambda name, *words: check(None, [f"source.uri={root / name}", *words], root=root)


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
        "tied backend=vulkan",
        "tied quant=none",
    ],
)
def test_the_classifier_stays_as_the_blocks_where_sharing_would_not_pay(checked, words):
    assert checked(*words.split()).recipe["quant"]["classifier"]["bits"] is None
