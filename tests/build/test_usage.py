"""USAGE.md's examples, and what React Native ExecuTorch expects of an artifact."""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgemake import api
from edgemake.tasks import usage_text
from edgemake.tasks.common import usage
from edgemake.tokenizer.chat import render
from edgemake.tokenizer.load import load_tokenizer
from system import system_program

TEMPLATE = (
    '\n{{ bos_token }}{% for m in messages %}[{{ m.role }}] "${{ m.content }}{{ eos_token }}\n'
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
PACKAGES = ("react-native-executorch@0.10.2", "@huggingface/jinja@0.5", "typescript@5")


@pytest.fixture(scope="module")
def source(tiny_llama, tmp_path_factory):
    """Its template is in a file of its own, as transformers saves it today."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def built(source):
    return api.build(None, [f"source.uri={source}"], out=source.parent / "out")


def examples(text):
    return dict(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))


def test_the_page_has_the_exact_prompt_and_an_example_for_each_platform(built, source):
    text = (built.out / "USAGE.md").read_text()
    found, prompt = examples(text), load_tokenizer(source).chat(MESSAGES)
    assert list(found) == ["kotlin", "swift", "tsx", "cpp", "python"]
    assert ast.parse(found["python"]).body[-1].value.args[0].value == prompt
    for words in ("| Stop ids | `[2]` |", "chat prompt | 0 |", "`backend_xnnpack`", "`custom_ops`"):
        assert words in text
    assert text.count("not compiled") == 3


def test_an_example_is_left_out_where_its_package_cannot_load_the_model(built):
    def languages(backend):
        runtime = built.manifest["runtime"] | {"backends": [backend]}
        return list(examples(usage_text(built.manifest | {"runtime": runtime})))

    assert languages("QnnBackend") == ["kotlin", "cpp"]
    assert languages("CoreMLBackend") == ["swift", "tsx", "cpp"]


def test_kotlin_asks_for_the_release_that_can_add_a_bos(built):
    def least(count):
        prompt = built.manifest["prompt"] | {"num_bos": {"plain": count}, "formats": {}}
        return re.search(
            r"android`, version (\S+)", usage_text(built.manifest | {"prompt": prompt})
        )[1]

    assert (least(0), least(1)) == ("1.0", "1.2")


@given(st.text(st.sampled_from('a"\\$`\n\x00é{}')))
def test_any_text_stays_one_string(text):
    literal = usage.literal(text, "python")
    assert ast.literal_eval(literal) == text and not set("$`\n") & set(literal)


def test_the_python_example_runs(built):
    script = examples((built.out / "USAGE.md").read_text())["python"]
    said = subprocess.check_output([sys.executable, "-c", script], cwd=built.out)
    fed = len(load_tokenizer(built.out).encode(load_tokenizer(built.out).chat(MESSAGES)))
    assert f'"prompt_tokens":{fed},'.encode() in said


def test_the_config_alone_gives_the_prompt_with_no_variable_for_a_token(built, source):
    template = json.loads((built.out / "tokenizer_config.json").read_text())["chat_template"]
    assert render(template, MESSAGES, {}, prompt=True) == load_tokenizer(source).chat(MESSAGES)


def test_react_natives_profile_passes_a_default_build_and_names_what_another_lacks(
    built, source, tmp_path
):
    verdict = api.inspect(built.out, runtime="react-native").verdict
    assert (verdict.failures, verdict.warnings) == ((), ())
    words = [f"source.uri={source}", "export.external_weights=true", "verify.enabled=false"]
    out = api.build(None, words, out=tmp_path).out
    shutil.copy(source / "tokenizer_config.json", out)
    failures = str(api.inspect(out, runtime="react-native").verdict.failures)
    assert "takes no .ptd" in failures and "has no chat_template" in failures


@pytest.mark.slow
def test_react_natives_own_package_takes_the_example_and_the_template(built, source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "package.json").write_text("{}")
    done = run(
        system_program("npm"), "install", "--ignore-scripts", "--legacy-peer-deps", *PACKAGES
    )
    assert done.returncode == 0, done.stderr
    example = examples((built.out / "USAGE.md").read_text())["tsx"]
    (tmp_path / "right.tsx").write_text(example)
    (tmp_path / "wrong.tsx").write_text(example.replace("maxNewTokens", "maxTokens"))
    options = "--noEmit --strict --skipLibCheck --target esnext --moduleResolution bundler"
    said = run("node_modules/.bin/tsc", *options.split(), "right.tsx", "wrong.tsx").stdout
    assert {line.partition("(")[0] for line in said.splitlines()} == {"wrong.tsx"}, said

    script = """
        const [config, messages] = process.argv.slice(1).map((text) => JSON.parse(text));
        const template = new (require('@huggingface/jinja').Template)(config.chat_template);
        process.stdout.write(template.render({ messages, add_generation_prompt: true }));
    """
    config = (built.out / "tokenizer_config.json").read_text()
    done = run("node", "-e", script, config, json.dumps(MESSAGES))
    assert done.stdout == load_tokenizer(source).chat(MESSAGES), done.stderr
