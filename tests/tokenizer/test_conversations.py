"""Conversations as people save them, and tool calls as each family's template writes them."""

import json
import subprocess
import sys

import pytest
from transformers import PreTrainedTokenizerFast

import shapes
from edgemake.errors import InputError
from edgemake.evaluate.examples import PromptParams, encode_example, read_examples
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.text import read_tokens

ARGUMENTS = {"city": "Köln, (Rhein)", "days": 2, "exact": True}
KINDS = {"city": {"type": "string"}, "days": {"type": "integer"}, "exact": {"type": "boolean"}}
SCHEMA = {"name": "weather", "parameters": {"type": "object", "properties": KINDS}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
OTHER = {"type": "function", "function": {"name": "time", "arguments": {"city": "Oslo"}}}
CHAT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"rain": true}'},
    {"role": "assistant", "content": "Yes."},
]
_EACH = "{% for k, v in f.arguments.items() %}"
FORMATS = {
    "tags": '<tool_call>\n{"name": "{{f.name}}", "arguments": {{f.arguments|tojson}}}\n'
    "</tool_call>",
    "bare": '{"name": "{{f.name}}", "parameters": {{f.arguments|tojson}}}',
    "list": "{{'[TOOL_CALLS] [' if loop.first else ', '}}{{f|tojson}}{{']' if loop.last}}",
    "args": "[TOOL_CALLS]{{f.name}}[ARGS]{{f.arguments|tojson}}",
    "python": "<call>{{f.name}}(" + _EACH + "{{k}}={{v|tojson}}, {% endfor %})</call>",
    "xml": "<tool_call>\n<function={{f.name}}>\n"
    + _EACH
    + "<parameter={{k}}>\n{{v}}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
}


def save(folder, call=FORMATS["tags"], **config):
    shapes.save(folder, "smollm2", **config)
    (folder / "chat_template.jinja").write_text(shapes.tool_template(call))
    return load_tokenizer(folder)


def as_openai(message):
    """As a table holds it: with every column, and arguments as a string."""
    function = CALL["function"] | {"arguments": json.dumps(ARGUMENTS)}
    calls = [{"function": function, "id": None}] if "tool_calls" in message else None
    return message | {"content": message["content"] or None, "tool_calls": calls}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "tools": TOOLS},
        {"messages": CHAT, "tools": json.dumps(TOOLS)},
        {"messages": [*map(as_openai, CHAT)], "tools": [json.dumps(TOOLS[0])], "text": None},
        {"prompt": CHAT[:3], "completion": CHAT[3:], "chat_template_kwargs": {"tools": TOOLS}},
    ],
)
def test_examples_and_texts_give_the_template_what_transformers_gives_it(tmp_path, record):
    tokenizer, theirs = save(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    (example,) = read_examples(path)
    asked = theirs.apply_chat_template(CHAT[:3], TOOLS, add_generation_prompt=True)["input_ids"]
    assert encode_example(path, example, tokenizer, PromptParams(4096, True, None)).prompt == asked
    assert (
        read_tokens(path, tokenizer, 4096) == theirs.apply_chat_template(CHAT, TOOLS)["input_ids"]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tools": "weather"}, '"tools" is a string, and not JSON'),
        ({"tools": [{"type": "function"}]}, "tool 1 has no name"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{}]}]}, "message 2 .* has no name"),
    ],
)
def test_a_bad_tool_or_call_is_named(tmp_path, change, cause):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT} | change))
    with pytest.raises(InputError, match=f"(?s){cause}.*chats.jsonl:1"):
        read_examples(path)


@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_read_back_from_each_format_and_malformed_ones_are_not(tmp_path, name):
    from edgemake.tokenizer.tool_calls import call_parser, canonical, written

    tokenizer = save(tmp_path, FORMATS[name])
    parse, prompt = call_parser(tokenizer), tokenizer.chat(CHAT[:1])
    text = written(tokenizer, [CALL, OTHER])
    assert "<|im_end|>" not in text and parse(text, prompt, TOOLS).calls == [CALL, OTHER]
    turned = CALL["function"] | {"arguments": dict(reversed(ARGUMENTS.items()))}
    again = parse(written(tokenizer, [OTHER, {"function": turned}]), prompt, TOOLS)
    assert canonical(again.calls) == canonical([CALL, OTHER])
    assert not parse("It will rain.", prompt, TOOLS).calls
    if name != "xml":  # transformers' parser closes what is left open
        assert not parse(text[:-1], prompt, TOOLS).calls


def test_a_checkpoints_own_response_template_is_transformers_to_apply(tmp_path):
    from edgemake.tokenizer.tool_calls import call_parser

    field = {"open_pattern": r"@(?P<name>\w+) ", "close": ";;", "repeats": True, "content": "json"}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    stated = {"start_anchor": "assistant\n", "fields": {"tool_calls": field, "content": {}}}
    call, text = "@{{f.name}} {{f.arguments|tojson}};;", 'Wait. @time { "city":"Oslo" };;'
    with pytest.raises(InputError, match="no known format"):
        call_parser(save(tmp_path, call))
    reply = call_parser(save(tmp_path, call, response_template=stated))(text, "assistant\n", None)
    assert (reply.content, reply.calls) == ("Wait.", [OTHER])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize(
    ("key", "status", "said"), [("eval.examples", 2, "over 1,048,576"), ("eval.text", 0, "")]
)
def test_one_line_of_30_mb_is_refused_or_read_in_part(tiny_llama, tmp_path, key, status, said):
    long = "the quick fox " * 2_200_000
    record = {"text": long} if key == "eval.text" else {"prompt": long, "completion": "a"}
    (path := tmp_path / "long.jsonl").write_text(json.dumps(record))
    script = (
        "import resource, sys, pathlib, edgemake.api, edgemake.cli.main\n"
        "from edgemake.tokenizer import load, text\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))\n"
        f"path, model = map(pathlib.Path, {[str(path), str(tiny_llama)]})\n"
        f"if {key == 'eval.text'}: assert text.read_tokens(path, load.load_tokenizer(model), 99)\n"
        f"words = [f'source.uri={{model}}', f'{key}={{path}}', 'eval=quick']\n"
        "edgemake.cli.main.main(['check', *words])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == status and said in done.stderr, done.stderr[-999:]
