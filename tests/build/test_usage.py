"""A language model's USAGE.md and expected.json, and what React Native expects of its artifact."""

import ast
import json
import re
import shutil
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors

import shapes
import tiny
from edgemake import api
from edgemake.commands.release.card import model_card
from edgemake.runtime.generate import TextRunner
from edgemake.tasks import usage_text
from edgemake.tasks.common import usage
from edgemake.tokenizer.chat import render
from edgemake.tokenizer.for_apps import chat_formats, session_fault, with_any_date
from edgemake.tokenizer.load import load_tokenizer
from usage_examples import examples, expected, python_example

TURNS = '{% for m in messages %}[{{ m.role }}] "${{ m.content|trim }}{{ eos_token }}\n{% endfor %}'
OPENING = "{% if add_generation_prompt %}[assistant]{% endif %}"
TEMPLATE = "\n{{ bos_token }}{{ strftime_now('%d %b %Y') }}{{ mood }}" + TURNS + OPENING
QUESTION, LANGUAGES = "Why is the sky blue?", ["kotlin", "swift", "tsx", "cpp", "python"]
MESSAGES = [{"role": "user", "content": QUESTION}]
SYSTEM = 'Answer in "JSON" {user}\n```$x'
CHUNKED = ["export.context_length=96", "export.prefill_chunk=16"]


@pytest.fixture(scope="module")
def source(tiny_llama, tmp_path_factory):
    """Its template is in a file of its own, as transformers saves it today."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(folder, *words):
        words = [f"source.uri={folder}", "quant=none", *CHUNKED, *words]
        return api.build(None, words, out=tmp_path_factory.mktemp("out"))

    return build


@pytest.fixture(scope="module")
def built(build, source):
    return build(source)


def page(built):
    return (built.out / "USAGE.md").read_text()


def with_template(source, folder, template):
    folder = shutil.copytree(source, folder / "model")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_the_page_has_a_greedy_example_for_each_platform(built):
    assert list(found := examples(built)) == LANGUAGES
    for words in ("| Stop ids | `[2]` |", "chat prompt | 0 |", "`backend_xnnpack`", "`custom_ops`"):
        assert words in page(built)
    for language in LANGUAGES[:-1]:
        assert re.search(r"temperature(\(0f\)|( =|:) 0\b)", found[language])
    assert page(built).count("neither compiled nor run") == 1


def test_an_example_is_left_out_where_its_package_cannot_load_the_model(built):
    def languages(backend):
        runtime = built.manifest["runtime"] | {"backends": [backend]}
        return list(examples(usage_text(built.manifest | {"runtime": runtime})))

    assert languages("QnnBackend") == ["kotlin", "cpp"]
    assert languages("CoreMLBackend") == ["swift", "tsx", "cpp"]


@given(st.text(st.sampled_from('a"\\$`\n\x00é{}')))
def test_any_text_stays_one_string(text):
    literal = usage.literal(text, "python")
    assert ast.literal_eval(literal) == text and not set("$`\n") & set(literal)


def test_the_python_example_gives_runs_answer_and_stops_at_the_end_of_the_cache(built):
    ask = python_example(built)["ask"]
    for question in (QUESTION, f" {tiny.TEXT[:100]}\n"):
        done = api.run(built.out, question, chat=True)
        assert done.context_full and ask(question) == done.text.strip() != ""
    with pytest.raises(ValueError, match="fills the context"):
        ask(tiny.TEXT * 2)


def test_examples_without_a_count_of_tokens_expect_the_runner_to_overrun_a_chunked_file(built):
    runner = TextRunner(built.model, built.out / "tokenizer.json")
    with pytest.raises(RuntimeError):
        runner.generate(QUESTION, max_new_tokens=128)
    room = 96 - len(load_tokenizer(built.out).encode(QUESTION))
    assert runner.generate(QUESTION, max_new_tokens=room).new_tokens == room
    recipe = built.manifest["recipe"]
    whole = recipe | {"export": recipe["export"] | {"prefill_chunk": None}}
    found, plain = examples(built), examples(usage_text(built.manifest | {"recipe": whole}))
    assert all("catch" in found[name] and "catch" not in plain[name] for name in LANGUAGES[:2])
    assert "96 - ids->size()" in found["cpp"] and "remainingTokens" in found["tsx"]


def test_a_base_model_gets_its_bos_in_every_language(tiny_llama, build, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    found = examples(built := build(folder))
    done = api.run(built.out, "Once upon a time")
    assert python_example(built)["ask"]("Once upon a time") == done.text
    assert expected(built)["ids"] == list(done.prompt_ids) and done.prompt_ids[0] == 1
    # Android's 1.2 reads the count from the config, and later ones from the constructor.
    assert "String?, 1, 0)" in found["kotlin"] and ".seqLen(96).numBos(1)" in found["kotlin"]
    assert "maxNewTokens" not in found["kotlin"] and "android`, version 1.2" in page(built)
    assert "bosCount = 1" in found["swift"] and "num_bos = 1" in found["cpp"]
    assert "tsx" not in found  # its runner can add none


def test_the_cpp_example_prints_once_and_names_a_whole_configuration(built):
    cpp = examples(built)["cpp"]
    assert cpp.count("std::cout") == 1 and "config.warming = true" in cpp
    assert "`cmake --preset llm`" in page(built)


def test_no_stop_token_reaches_a_reply_or_the_expected_text(build, tmp_path):
    words = ["]", "<Air>", "<scatters>", "<end>", "<more>"]
    tiny.save_chain(tmp_path, dict(zip(words, [*words[1:], "<more>"], strict=True)))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert expected(build(tmp_path))["text"] == "<Air><scatters><end><more>"
    stop = load_tokenizer(tmp_path).encode("<end>")[0]
    built = build(tmp_path, f"metadata.eos_ids=[2,{stop}]")
    assert "reference" not in {each.stage for each in built.stages if each.status == "ran"}
    assert python_example(built)["ask"](QUESTION) == expected(built)["text"] == "<Air><scatters>"
    assert all('"</s>", "<end>"' in examples(built)[name] for name in LANGUAGES[:-1])


def test_every_example_tells_todays_date(built):
    assert "{date:%d %b %Y}" in built.manifest["prompt"]["formats"]["user"]
    assert "2024" not in page(built)
    found = examples(built)
    assert '"%1\\u0024td %1\\u0024tb %1\\u0024tY".format(' in found["kotlin"]
    assert all('today("%d %b %Y")' in found[name] for name in ("swift", "cpp"))
    prompt = re.search("prompt = (.*)", found["python"])[1]
    assert time.strftime("%d %b %Y") in eval(prompt, {"time": time, "question": ""})
    assert "23 Nov 2031" in expected(built)["fed"] and "2031" in expected(built)["input"]["date"]


def test_a_date_that_the_template_computes_with_is_not_passed_off_as_todays():
    template = "{{ strftime_now('%Y')|int - 1 }}"
    assert with_any_date(lambda now: render(template, [], {}, prompt=True, now=now)) == "2023"


def gated(folder, *systems):
    rows = [
        {
            "messages": [
                {"role": "system", "content": system},
                {"role": "user", "content": f"Q{at}"},
                {"role": "assistant", "content": "A"},
            ],
            "chat_template_kwargs": {"mood": "calm"},
        }
        for at, system in enumerate(systems)
    ]
    (folder / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [f"eval.examples={folder / 'dev.jsonl'}", "export.context_length=128"]


def test_what_all_gated_examples_share_ships(source, build, tmp_path):
    built = build(source, *gated(tmp_path, SYSTEM, SYSTEM), "eval.max_new_tokens=9")
    prompt, options = built.manifest["prompt"], {"template_args": {"mood": "calm"}}
    assert (prompt["system"], prompt["template_args"]) == (SYSTEM, {"mood": "calm"})
    done = api.run(built.out, QUESTION, system=SYSTEM, max_new_tokens=9, **options)
    assert python_example(built)["ask"](QUESTION) == done.text.strip()
    assert SYSTEM in expected(built)["fed"]
    # `run --chat`, a session and `chat` feed the ids that the app does, unless told otherwise.
    session = api.Session(built.out)
    "".join(session.say(QUESTION))
    command = [sys.executable, "-m", "edgemake", "chat", built.out, "--json"]
    (turn,) = json.loads(subprocess.check_output(command, input=QUESTION, text=True))["turns"]
    fed = api.run(built.out, QUESTION, chat=True).prompt_ids
    assert fed == session.last.prompt_ids == (*turn["prompt_ids"],) == done.prompt_ids
    for own in ({"system": "Other"}, {"chat": True, "template_args": {"mood": "wild"}}, {}):
        assert api.run(built.out, QUESTION, max_new_tokens=1, **own).prompt_ids != fed
    for language, example in examples(built).items():
        assert usage.literal(SYSTEM, language)[1:-1] in example and "calm" in example
    record = {"name": "a", "version": "1", "files": {}, "toolchain": {}, "metrics": {}}
    assert usage.code(SYSTEM) in model_card(record | {"manifest": built.manifest})
    assert build(source, *gated(tmp_path, SYSTEM, "Other")).manifest["prompt"]["system"] is None


def test_a_model_that_was_gated_without_its_template_is_asked_without_it(source, build, tmp_path):
    (path := tmp_path / "dev.jsonl").write_text('{"prompt": "Once", "completion": " upon"}')
    built = build(source, f"eval.examples={path}", "eval.template=false")
    assert python_example(built)["ask"](QUESTION) == api.run(built.out, QUESTION).text
    assert not any("[assistant]" in example for example in examples(built).values())


def test_the_formats_show_a_tool_call_if_the_template_takes_tools(source, tmp_path):
    folder = with_template(source, tmp_path, shapes.tool_template("<call>{{ f|tojson }}</call>"))
    formats = chat_formats(load_tokenizer(folder))
    assert formats["the model's call of the tool"].startswith('<call>{"name": "weather"')
    assert "weather;" in formats["with a tool"] and "Rain" in formats["after the tool's reply"]
    assert "with a tool" not in chat_formats(load_tokenizer(source))


def test_the_config_alone_gives_the_prompt_with_no_variable_for_a_token(built, source):
    template = json.loads((built.out / "tokenizer_config.json").read_text())["chat_template"]
    assert render(template, MESSAGES, {}, prompt=True) == load_tokenizer(source).chat(MESSAGES)


def test_react_natives_profile_passes_a_default_build_and_names_what_another_lacks(
    built, source, build
):
    verdict = api.inspect(built.out, runtime="react-native").verdict
    assert (verdict.failures, verdict.warnings) == ((), ())
    external = build(source, "export.external_weights=true", "verify.enabled=false")
    assert not (external.out / "expected.json").exists()
    ask = python_example(external)["ask"]
    assert ask(QUESTION) == api.run(external.out, QUESTION, chat=True).text.strip()
    shutil.copy(source / "tokenizer_config.json", external.out)
    failures = str(api.inspect(external.out, runtime="react-native").verdict.failures)
    assert "takes no .ptd" in failures and "has no chat_template" in failures


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (TURNS + OPENING.replace("{% endif", "{% else %}</s>{% endif"), "not monotonic"),
        (TURNS.replace("] ", "]{{ '<think>' if loop.last and loop.index > 1 }}"), "not monotonic"),
        (
            "{{ messages[0].content }} Th{{ 'e' if add_generation_prompt }}",
            "wrong token ids",
        ),
    ],
)
def test_a_template_that_react_natives_session_cannot_take_is_found(
    source, tmp_path, template, said
):
    assert said in session_fault(load_tokenizer(with_template(source, tmp_path, template)), True)


def test_a_file_that_cannot_rewind_is_kept_from_react_natives_session(build, tmp_path):
    tiny.save_model(tmp_path, "mistral", sliding_window=24)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    built = build(tmp_path, "verify.enabled=false")
    (warning,) = api.inspect(built.out, runtime="react-native").verdict.warnings
    assert "cannot rewind" in warning.message and "without `resetOnTurn`" in page(built)


@pytest.mark.slow
def test_expected_json_is_the_same_with_other_kernels(source, tmp_path, edgemake):
    other = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "OMP_NUM_THREADS": 1}
    for name, env in (("a", {}), ("b", other | {"EDGEMAKE_CACHE": tmp_path / "store"})):
        edgemake("build", f"source.uri={source}", "--out", tmp_path / name, env=env)
    for name in ("expected.json", "USAGE.md", "manifest.json"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
