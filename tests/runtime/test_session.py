"""`run`, `chat` and the session behind them feed the model what transformers would."""

import json
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import torch
from transformers import PreTrainedTokenizerFast

import shapes
import tiny
from edgemake import api
from edgemake.runtime.generate import Sampling, TextRunner
from edgemake.runtime.pte_runner import PteRunner
from edgemake.tokenizer.load import load_tokenizer

SAYS = " 안🙂न"  # each of its bytes is a token of its own
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if enable_thinking is false %}no thoughts\n{% endif %}assistant:"
)
USER = {"role": "user", "content": "Why?"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model that answers a colon with SAYS and its eos. Its template and tokenizer add a BOS."""
    folder = tmp_path_factory.mktemp("parrot")
    tiny.save_tokenizer(folder)
    PreTrainedTokenizerFast.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    chain, model = load_tokenizer(folder).encode(f":{SAYS}</s>"), tiny.make_model()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= 0.01 if "o_proj" in name or "down_proj" in name else 1
        model.lm_head.weight[chain[1:]] = 2 * model.model.embed_tokens.weight[chain[:-1]]
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    return api.build(None, [f"source.uri={source}"], out=tmp_path_factory.mktemp("built") / "out")


@pytest.fixture(scope="module")
def their_ids(source):
    theirs = PreTrainedTokenizerFast.from_pretrained(source)
    return lambda messages, **arguments: tuple(
        theirs.apply_chat_template(messages, add_generation_prompt=True, **arguments)["input_ids"]
    )


def test_characters_of_several_tokens_come_whole_and_streamed(built, edgemake):
    pieces = []
    done = api.run(built.out, "Say:", on_text=pieces.append)
    assert (pieces, done.text, done.stop) == (list(SAYS), SAYS, "eos")
    assert api.run(built.out, "Say:", max_new_tokens=6).text == SAYS[:2]
    assert edgemake("run", built.out, "--prompt", "Say:").stdout == f"{SAYS}\n"


@pytest.mark.parametrize("name", ["llama2", "gemma", "gpt2"])
def test_streaming_gives_the_text_of_all_the_ids(name, tmp_path):
    shapes.save(tmp_path, name)
    tokenizer, text = load_tokenizer(tmp_path), "Hi 长🙂🙂 नमस्ते\n  the fox 안녕"
    pieces = list(tokenizer.stream(tokenizer.encode(text)))
    assert "".join(pieces) == text and len(pieces) > 8


def test_a_two_turn_chat_feeds_transformers_ids_and_prefills_only_the_new(
    built, their_ids, monkeypatch
):
    calls, feed = [], PteRunner.feed
    monkeypatch.setattr(PteRunner, "feed", lambda *given: calls.append(given) or feed(*given))
    session = api.Session(built.out, system=SYSTEM["content"])
    assert "".join(session.say("Why?")) == SAYS
    first, before = session.last, len(calls)
    assert "".join(session.say("And then?")) == SAYS
    asked = [SYSTEM, USER, {"role": "assistant", "content": SAYS}, USER | {"content": "And then?"}]
    assert session.messages[:-1] == asked
    assert first.prompt_ids == their_ids(asked[:2])
    assert session.last.prompt_ids == (wanted := their_ids(asked))
    held = first.prompt_tokens + first.new_tokens - 1
    assert calls[before][1:] == (list(wanted[held:]), held) and session.last.cached_tokens == held
    assert len({id(runner) for runner, _, _ in calls}) == 1


def test_a_session_whose_history_changes_answers_as_a_new_one(tiny_llama, tmp_path):
    out = api.build(None, [f"source.uri={tiny_llama}"], out=tmp_path / "out").out
    session = api.Session(out, max_new_tokens=8)
    for prompt in ("The quick brown fox jumps", "The quick brown dog", "The quick brown dog"):
        assert session.generate(prompt).text == api.run(out, prompt, max_new_tokens=8).text
    assert session.last.cached_tokens == session.last.prompt_tokens - 1


def test_a_stream_that_a_later_call_has_overtaken_raises_and_harms_nothing(built):
    session, first = api.Session(built.out, max_new_tokens=12), "The quick brown fox jumps"
    wanted, stale = api.run(built.out, first, max_new_tokens=12).text, session.stream(first)
    next(stale)
    other = session.generate("Once upon a time there was a girl")
    with pytest.raises(api.InputError, match="this stream is stale"):
        list(stale)
    assert session.last == other and session.generate(first).text == wanted


def test_there_is_one_bos_and_the_manifest_says_who_adds_it(built, their_ids):
    assert built.manifest["prompt"]["num_bos"] == {"plain": 1, "chat": 0}
    assert any("add_bos_token is false, but" in problem.message for problem in built.problems)
    plain, chat = api.run(built.out, "Say:"), api.run(built.out, "Why?", chat=True)
    assert plain.prompt_ids == api.run(built.out, "<s>Say:").prompt_ids
    assert plain.prompt_ids.count(1) == chat.prompt_ids.count(1) == 1
    native = TextRunner(built.model, built.out / "tokenizer.json")
    done = native.generate("Say:", max_new_tokens=32, bos=True)
    assert (done.prompt_tokens, done.new_tokens) == (plain.prompt_tokens, plain.new_tokens)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps([USER], indent=1).replace("\n", "\r\n"),
        json.dumps({"messages": [USER]}),
        json.dumps(USER) + "\n",
    ],
)
def test_run_takes_messages_a_system_prompt_and_template_arguments(
    built, their_ids, tmp_path, edgemake, text
):
    (file := tmp_path / "chat.json").write_text(text)
    options = ["--system", "Be brief.", "--template-arg", "enable_thinking=false", "--json"]
    done = json.loads(edgemake("run", built.out, "--messages", file, *options).stdout)
    assert tuple(done["prompt_ids"]) == their_ids([SYSTEM, USER], enable_thinking=False)
    assert done["text"] == SAYS


def test_a_prompt_is_normalized_as_the_manifest_tells_an_app_to(built, tmp_path):
    out = shutil.copytree(built.out, tmp_path / "out")
    described = {**built.manifest, "prompt": {"unicode_form": "NFC"}}
    (out / "manifest.json").write_text(json.dumps(described))
    session = api.Session(out)
    assert session.prompt_ids(unicodedata.normalize("NFD", "café")) == session.prompt_ids("café")


def test_a_seed_repeats_a_sample(built):
    options = {"temperature": 1, "top_p": 0.9, "max_new_tokens": 12}
    first, again, other = (api.run(built.out, "Once", seed=s, **options).text for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("top_p", "shares"),
    [(1, [0.15, 0.5, 0.05, 0.3]), (0.7, [0, 0.625, 0, 0.375]), (0.1, [0, 1, 0, 0])],
)
def test_top_p_samples_among_the_fewest_tokens_that_make_it_up(top_p, shares):
    choose, logits = Sampling(0.5, top_p, 0).chooser(), np.log([0.15, 0.5, 0.05, 0.3]) / 2
    counts = np.bincount([choose(logits) for _ in range(3000)], minlength=4)
    assert counts / 3000 == pytest.approx(shares, abs=0.03)
    assert np.array_equal(counts == 0, np.array(shares) == 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to generate from"),
        ({"prompt": "a", "top_p": 0.5}, "no effect at temperature 0"),
        ({"prompt": "a", "temperature": 1, "top_p": 0}, "top-p is 0"),
        ({"prompt": "a", "seed": -1}, "the seed is -1"),
        ({"prompt": "a\udcff"}, "not valid UTF-8"),
        ({"prompt": "a", "template_args": {"enable_thinking": False}}, "no effect on a plain"),
        ({"messages": [USER], "template_args": {"think": 1}}, "(?s)no argument think.*enable_thi"),
        ({"messages": [SYSTEM, USER], "system": "a"}, "have a system prompt already"),
        ({"messages": [USER, USER | {"role": "assistant"}]}, "nothing to answer"),
        ({"messages": ["Why?"], "system": "a"}, "lacks a role"),
        ({"messages": "gone.json"}, "(?s)cannot read.*gone.json"),
    ],
)
def test_a_mistake_is_named(built, arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.run(built.out, **arguments)


def test_chat_takes_a_turn_a_line_and_says_when_the_context_is_full(source, tmp_path):
    overrides = [f"source.uri={source}", "backend=llama2c", "export.context_length=64"]
    out = api.build(None, overrides, out=tmp_path / "out").out

    def chat(lines, *options):
        command = [sys.executable, "-m", "edgemake", "chat", out, *options]
        return subprocess.run(command, input=lines, capture_output=True, text=True)

    done = chat("Why?\r\n\n/reset\nWhy?\n", "--json")
    assert [turn["text"] for turn in json.loads(done.stdout)["turns"]] == [SAYS] * 2
    done = chat("Why?\nWhy not?\nAnd then?\n")
    assert done.stdout.startswith(f"{SAYS}\n") and done.returncode == 2
    assert "error: the context is full" in done.stderr


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {}}}
OSLO = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """It answers anything with a call of weather for Oslo, which is one token."""
    folder = tmp_path_factory.mktemp("caller")
    call = f"<call>{json.dumps(OSLO['function'])}</call>"
    tiny.save_chain(folder, {"Ċ": call, call: "</s>"})
    template = shapes.tool_template("<call>{{ f | tojson }}</call>").replace("<|im_end|>", "</s>")
    (folder / "chat_template.jinja").write_text(template)
    (folder / "tools.json").write_text(json.dumps([WEATHER], indent=1), "utf-8-sig")
    words = [f"source.uri={folder}", "backend=llama2c", "verify.enabled=false"]
    return folder, words, api.build(None, words, out=folder / "out").out


def test_run_gives_the_template_the_tools_and_parses_the_call(caller, edgemake, tmp_path):
    folder, _, out = caller
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    wanted = theirs.apply_chat_template([USER], [WEATHER], add_generation_prompt=True)["input_ids"]
    options = ["--tools", folder / "tools.json", "--prompt", "Why?", "--json"]
    done = json.loads(edgemake("run", out, *options).stdout)
    assert done["prompt_ids"] == wanted and done["tool_calls"] == [{"id": "call00001", **OSLO}]
    record = {"messages": [USER], "tools": json.dumps([WEATHER])}
    (path := tmp_path / "chat.json").write_text(json.dumps(record))
    assert list(api.run(out, messages=path).prompt_ids) == wanted
    assert api.run(out, "Why?", chat=True).tool_calls is None


def test_a_tools_reply_continues_the_conversation(caller):
    folder, _, out = caller
    session = api.Session(out, tools=[WEATHER])
    list(session.say("Why?"))
    with pytest.raises(api.InputError, match="results is 2, and of open tool calls 1"):
        session.reply("a", "b")
    list(session.reply({"rain": True}))
    called = {"role": "assistant", "content": "", "tool_calls": [OSLO]}
    chat = [USER, called, {"role": "tool", "content": '{"rain": true}'}]
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    wanted = theirs.apply_chat_template(chat, [WEATHER], add_generation_prompt=True)["input_ids"]
    assert list(session.last.prompt_ids) == wanted
    words = ["chat", out, "--tools", folder / "tools.json", "--json"]
    lines = b'Why?\n/tool {"rain": true}\n'
    done = subprocess.check_output([sys.executable, "-m", "edgemake", *words], input=lines)
    assert json.loads(done)["turns"][1]["prompt_ids"] == wanted


@pytest.mark.parametrize(("key", "right"), [("city", True), ("town", False)])
def test_a_gate_on_tool_calls_fails_a_model_that_names_the_wrong_argument(
    caller, tmp_path, key, right
):
    call = {"function": {"arguments": f'{{ "{key}":"Oslo" }}', "name": "weather"}}
    answered = {"role": "assistant", "content": None, "tool_calls": [call]}
    rows = [{"messages": [USER, answered], "tools": [WEATHER]}] * 3
    rows += [{"messages": [USER, {"role": "assistant", "content": "Oslo"}], "tools": [WEATHER]}]
    (path := tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [
        *caller[1],
        f"eval.examples={path}",
        "eval.match=contains",
        "gates.min_exact_match=0.7",
    ]
    if right:
        assert api.build(None, words, out=tmp_path / "out").metrics["exact_match"] == 0.75
    else:
        with pytest.raises(api.VerificationError, match="exact_match is 0, under"):
            api.build(None, words, out=tmp_path / "out")
