"""The Python API takes what a notebook's user passes, and prints what such a user can read."""

import re
import typing

import pytest

from edgemake import api


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: api.build(outt="a"), "unexpected keyword argument 'outt'"),
        (lambda: api.evaluate(), "missing a required argument: 'artifact'"),
        (lambda: api.evaluate("a", tokens="many"), "tokens cannot be 'many'"),
        (lambda: api.run(None, "a"), "artifact cannot be None"),
        (lambda: api.Session(4), "artifact cannot be 4"),
        (lambda: api.Session("a", tempature=1), "unexpected keyword argument 'tempature'"),
        (lambda: api.inspect(["a"]), "cannot be ['a']"),
        (lambda: api.check("smollm2", root=7), "root cannot be 7"),
    ],
)
def test_a_wrong_argument_is_an_input_error(call, said):
    with pytest.raises(api.InputError, match=re.escape(said)):
        call()


def test_a_dict_is_a_recipe_one_text_is_an_override_and_the_result_prints_briefly(tiny_llama):
    found = api.check({"source": {"uri": tiny_llama}}, "export.context_length=64")
    assert found.recipe["export"]["context_length"] == 64
    assert "family='llama'" in repr(found) and len(repr(found)) < len(repr(vars(found))) / 2


def test_no_function_returns_any():
    functions = (getattr(api, name) for name in api.__all__ if name.islower())
    assert all(typing.get_type_hints(each)["return"] is not typing.Any for each in functions)
