"""The settings that lm-eval's tasks generate with."""

from types import SimpleNamespace

import pytest

from edgemake.errors import InputError
from edgemake.evaluate.harness import EdgemakeLM


@pytest.fixture(scope="module")
def write(build):
    model = EdgemakeLM(build("backend=llama2c").out)

    def write(**settings):
        request = SimpleNamespace(args=("Once upon", {"until": [], "max_gen_toks": 6} | settings))
        return model.generate_until([request])[0]

    return write


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 1},
        {"num_beams": 1, "length_penalty": 0.6, "early_stopping": True},
        {"repetition_penalty": 1.0, "min_new_tokens": 0, "num_return_sequences": 1},
        {"do_sample": False, "min_p": 0.1},
        {"bad_words_ids": None, "use_cache": True},
    ],
)
def test_a_setting_that_changes_nothing_gives_the_greedy_text(write, settings):
    assert write(**settings) == write() != ""


@pytest.mark.parametrize(
    "settings", [{"num_beams": 4}, {"repetition_penalty": 1.2}, {"min_p": 0.1, "temperature": 1}]
)
def test_a_setting_that_would_change_the_text_is_refused_with_its_value(write, settings):
    with pytest.raises(InputError, match="{}: {}".format(*next(iter(settings.items())))):
        write(**settings)
