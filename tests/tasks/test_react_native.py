"""Each React Native example runs on the package from npm, with its native calls on the file."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import react_native
import tiny
from edgemake import api
from edgemake.families import FAMILIES
from media_models import draw, tones, write_wav
from react_native import Native
from usage_examples import examples, save_resnet

pytestmark = pytest.mark.slow

# The publishers' templates, by their names in trl. GPT-2 has none, and OLMo 2's is not there.
TEMPLATES = [
    *(("llama", name) for name in ("llama3_2", "smollm2")),
    *(("phi3", name) for name in ("phi3", "phi4_mini")),
    ("gemma2", "gemma"),
    ("gemma3_text", "gemma3"),
    ("gemma4_text", "gemma4"),
    ("granite", "ibm-granite/granite-4.0-350m"),
    ("granitemoehybrid", "ibm-granite/granite-4.0-350m"),
    ("lfm2", "lfm2"),
    ("lfm3", "lfm3"),
    ("ministral3", "mistral_medium_3_5"),
    ("mistral", "mistral_7b_v0_3"),
    ("olmo2", "tinyllama"),
    ("olmo3", "olmo3_instruct"),
    ("qwen2", "qwen2_5"),
    ("qwen3", "qwen3"),
    ("qwen3_5_text", "qwen3_5_nothink"),
    ("smollm3", "smollm3"),
]
QUESTIONS = ["Why is the sky blue?", "And what is the capital of France?"]
TWO_TURNS = """
    const chat = await app.load(given.dir);
    return [await chat.ask(given.questions[0]), await chat.ask(given.questions[1])];
"""
IN_A_SESSION = """
    const session = await app.rne.createLLMChatSession(
      { tokenizerConfigPath: `${given.dir}/tokenizer_config.json` },
      { generationConfig: { temperature: 0, echo: false, maxNewTokens: 48 } });
    for (const question of given.questions) await session.sendMessage(question);
    return session.getHistory();
"""
LOADED = "const model = await app.load(given.dir);"
PICTURE = "{ ...given.picture, data: Uint8Array.from(given.picture.data) }"


@pytest.fixture(scope="module")
def npm(tmp_path_factory):
    return react_native.install(tmp_path_factory.mktemp("npm"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    words = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, *words, "trl==1.21.0"], check=True)

    def template(name):
        path = folder / "trl" / "chat_templates" / f"{name}.jinja"
        path = Path(hf_hub_download(name, "chat_template.jinja")) if "/" in name else path
        return path.read_text(encoding="utf-8")

    return template


def save_chat_model(folder, family, template):
    """The template's marks are tokens of their own, as they are in its publisher's tokenizer."""
    marks = sorted({*re.findall(r"<[|/]?[a-z_]+\|?>|\[/?[A-Z_]+\]", template)} - {"<s>", "</s>"})
    config = next(iter(FAMILIES[family].TINY.values()))
    sizes = dict.fromkeys({"vocab_size", *(key for key in config if "vocab_size" in key)}, 448)
    model = tiny.save_model(folder, family, **config | sizes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(marks[: 448 - tokenizer.get_vocab_size()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return model, transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@torch.no_grad()
def largest_error(native, model, tokenizer, replies, before=(), **arguments):
    """Of the logits that open each reply, against transformers' for the same conversation."""
    steps, errors, messages = native.steps, [], [*before]
    firsts = [s for at, s in enumerate(steps) if not at or s[0][:-1] != steps[at - 1][0]]
    for question, reply, (_, logits) in zip(QUESTIONS, replies, firsts, strict=True):
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)
        wanted = model(torch.tensor([ids["input_ids"]]), use_cache=False).logits[0, -1].numpy()
        errors.append(float(np.abs(logits - wanted).max()))
        messages.append({"role": "assistant", "content": reply})
    return max(errors)


RING = ["quant=none", "verify.enabled=false", "export.context_length=4096"]
RING += ["export.prefill_chunk=40"]


@pytest.mark.parametrize(("family", "name"), TEMPLATES)
def test_two_turns_give_transformers_logits(
    family, name, npm, published, build, tmp_path, record_property
):
    model, tokenizer = save_chat_model(tmp_path, family, published(name))
    app = examples(built := build(tmp_path, *RING))["tsx"]
    replies = (native := Native(built)).run(npm, app, TWO_TURNS, questions=QUESTIONS)
    record_property("error", error := largest_error(native, model, tokenizer, replies))
    assert error < 1e-3 and "</s>" not in "".join(replies)

    # What the build foretells of the package's own session comes true.
    history = (native := Native(built)).run(npm, app, IN_A_SESSION, questions=QUESTIONS)
    record_property("foretold", fault := built.manifest["prompt"]["react_native_session"] or "")
    assert ("not monotonic" in fault) == ("error" in history), history
    if "error" not in history:
        # In JavaScript's Jinja, SmolLM3's lstrip("\n") takes spaces off a reply too.
        fed = [e["content"].lstrip(None if name == "smollm3" else "") for e in history[1::2]]
        error = largest_error(native, model, tokenizer, fed)
        record_property("session_error", error)
        # Where every layer has a window, the text that is fed again pushes the stale keys out.
        assert (error > 1e-3) == (bool(fault) and family not in ("mistral", "qwen2"))


def test_the_gated_system_prompt_tools_and_arguments_are_rendered(npm, published, build, tmp_path):
    (folder := tmp_path / "model").mkdir()
    model, tokenizer = save_chat_model(folder, "qwen3", published("qwen3"))
    system = [{"role": "system", "content": 'Say "null"\n`${x}`'}]
    city = {"type": "object", "properties": {"é": {"default": None, "nullable": True}}}
    tools = [{"type": "function", "function": {"name": "null", "parameters": city}}]
    turns = [*system, {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    row = {"messages": turns, "tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
    (tmp_path / "dev.jsonl").write_text(json.dumps(row))
    built = build(folder, *RING, f"eval.examples={tmp_path / 'dev.jsonl'}")
    app, native = examples(built)["tsx"], Native(built)
    replies = native.run(npm, app, TWO_TURNS, questions=QUESTIONS)
    given = {"tools": tools, "enable_thinking": False}
    assert largest_error(native, model, tokenizer, replies, system, **given) < 1e-3
    wrong = app.replace("maxNewTokens }", "maxTokens: 1 }")
    names, said = react_native.type_errors(npm, {"right": app, "wrong": wrong})
    assert names == {"wrong"}, said


def run_typed(npm, built, script, native=None, **given):
    assert not (found := react_native.type_errors(npm, {"app": examples(built)["tsx"]}))[0], found
    return (native or Native(built)).run(npm, examples(built)["tsx"], LOADED + script, **given)


def buffer(picture):
    shape = {"width": picture.width, "height": picture.height, "format": "rgb", "layout": "hwc"}
    return shape | {"data": np.asarray(picture)}


def test_the_embedder_gives_runs_vector(npm, embedder, build):
    built = build(embedder[0])
    vector = run_typed(npm, built, "return model.embed(given.text);", text=QUESTIONS[0])
    assert vector == pytest.approx(api.run(built.out, QUESTIONS[0]).embedding)


def test_speech_gives_runs_text(npm, whisper, build, tmp_path):
    built, samples = build(whisper[0]), write_wav(tmp_path / "a.wav", tones(0.9))
    script = "return model.transcribe(Float32Array.from(given.samples));"
    wanted = api.run(built.out, audio=tmp_path / "a.wav").text
    assert run_typed(npm, built, script, samples=samples) == wanted != ""


def test_a_picture_is_cut_into_runs_tiles(npm, smolvlm, build, tmp_path):
    from edgemake.families.common.media import TileSettings
    from edgemake.tasks.common.pictures import pieces_of

    built = build(smolvlm[0], "params.do_image_splitting=true")
    picture, native = draw("red", "triangle", (128, 128)).convert("RGB"), Native(built)
    picture.paste("blue", (64, 0, 128, 64))
    picture.save(tmp_path / "a.png")
    run_typed(npm, built, f"return model.ask({PICTURE}, 'What?');", native, picture=buffer(picture))
    (prompt,), how = native.prompts, TileSettings(**built.manifest["model"]["preprocessing"])
    text = "".join(p if isinstance(p, str) else how.image_token * how.tile_tokens for p in prompt)
    done = api.run(built.out, "What?", images=[tmp_path / "a.png"])
    assert native.encode(str(built.out / "tokenizer.json"), text) == list(done.prompt_ids)
    tiles = [each.ravel() for each in pieces_of(picture, how) if not isinstance(each, str)]
    given = [each["image"]["data"] for each in prompt if not isinstance(each, str)]
    assert np.abs(np.array(given) - tiles).mean(1).max() < 0.05  # the filters differ


def test_the_classifier_sees_the_part_of_a_picture_that_run_sees(npm, build, tmp_path):
    built = build(save_resnet(tmp_path / "model", "ForImageClassification"), "quant=none")
    (picture := draw("red", "square", (120, 80), "blue").convert("RGB")).save(tmp_path / "a.png")
    found = run_typed(npm, built, f"return model.classify({PICTURE});", picture=buffer(picture))
    scores = {each["label"]: each["confidence"] for each in found}
    assert scores == pytest.approx(api.run(built.out, images=[tmp_path / "a.png"]).scores, abs=3e-3)
