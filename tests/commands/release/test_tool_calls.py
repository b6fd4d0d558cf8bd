"""A release of the real Granite 350M, gated on 50 model-written tool calls."""

import json

import pytest

from edgemake import api
from projects import isolated_tools, make_project, rebuild, tags  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.real_model]

CITIES = ("Oslo", "Lima", "Cairo", "Kyoto", "Denver", "Porto", "Nairobi", "Perth", "Riga", "Quito")
ASKED = [
    *((f"What is the weather in {each}?", "get_weather", {"city": each}) for each in CITIES),
    *((f"Is it raining in {each} now?", "get_weather", {"city": each}) for each in CITIES),
    *((f"How warm is {each} today?", "get_weather", {"city": each}) for each in CITIES),
    *((f"Set a timer for {n} minutes.", "set_timer", {"minutes": n}) for n in range(2, 32, 3)),
    *((f"Start a {n} minute timer.", "set_timer", {"minutes": n}) for n in range(5, 55, 5)),
]
RECIPE = """
defaults: [granite4-350m]
export: {context_length: 512}
eval: {examples: calls.jsonl}
gates: {min_exact_match: 0.9}
"""


def tool(name, argument, kind):
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def write_calls(path, place="city", count=50):
    """The model is told that get_weather takes `place`. The wanted calls always have a city."""
    tools = [tool("get_weather", place, "string"), tool("set_timer", "minutes", "integer")]
    with path.open("w") as file:
        for question, name, arguments in ASKED[:count]:
            call = {"type": "function", "function": {"name": name, "arguments": arguments}}
            turns = [{"role": "user", "content": question}]
            turns += [{"role": "assistant", "tool_calls": [call]}]
            print(json.dumps({"messages": turns, "tools": json.dumps(tools)}), file=file)


def test_granite_is_released_on_its_calls_and_not_with_a_wrong_argument(tmp_path):
    (root := tmp_path / "models").mkdir()
    write_calls(root / "calls.jsonl")
    make_project(root, None, tmp_path / "storage", RECIPE)
    api.release("chat", "1.0.0", root=root)
    metrics = json.loads((root / "artifacts/chat/metrics.json").read_text())
    print(metrics)
    assert metrics["examples"] == 50 and tags(root) == ["chat@v1.0.0"]
    write_calls(root / "calls.jsonl", "town", 5)
    with pytest.raises(api.VerificationError, match="exact_match is 0, under"):
        rebuild(root, RECIPE)
