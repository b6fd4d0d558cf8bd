"""Every task's examples in USAGE.md, and its expected.json."""

import base64
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import encoders
from edgemake import api
from edgemake.tasks import TASKS
from edgemake.tasks.common.expected import is_sure, misses
from edgemake.tasks.common.model import LoadedModel, Setup
from media_models import draw, tones, write_wav
from usage_examples import examples, expected, python_example, save_resnet

TEXT = "The quick brown fox, é 🙂, jumps over the river Seine."


def assert_complete(built, *more):
    assert list(examples(built)) == ["kotlin", "swift", *more, "python"]
    assert not [each for each in built.problems if "expected.json" in each.message]
    return expected(built)


def assert_near(case, output):
    assert np.ravel(output)[:16] == pytest.approx(case["output"], abs=case["tolerance"])
    assert case["tolerance"] < np.abs(output).max() / 2


def from_url(url, path):
    path.write_bytes(base64.b64decode(url.partition(",")[2]))
    return path


def see_through(folder):
    """Black behind its transparency, which must turn white."""
    draw("red", "triangle", (90, 50), (0, 0, 0, 0)).save(folder / "a.png")
    return folder / "a.png"


def test_every_bundled_task_has_examples():
    assert all(task.USAGE.is_file() for task in TASKS.values())


def test_an_embedder(embedder, build):
    case = assert_complete(built := build(embedder[0]), "tsx")
    assert python_example(built)["embed"](TEXT * 9) == list(api.run(built.out, TEXT * 9).embedding)
    done = api.run(built.out, **case["input"])
    assert case["ids"] == list(done.prompt_ids)
    assert_near(case, done.embedding)
    other = api.run(built.out, TEXT).embedding[:16]
    assert other != pytest.approx(case["output"], abs=case["tolerance"])


def test_a_reranker(reranker, build):
    case = assert_complete(built := build(reranker[0]))
    done = api.run(built.out, **case["input"])
    (document,) = case["input"]["documents"]
    assert python_example(built)["score"](case["input"]["prompt"], document) == done.score
    assert_near(case, done.score)


def labelled(folder, kind, labels, **config):
    named = {"num_labels": len(labels), "id2label": dict(enumerate(labels))}
    encoders.save_bert(folder, f"BertFor{kind}Classification", **named, **config)
    return folder


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_text_classifier(build, tmp_path, problem):
    built = build(labelled(tmp_path, "Sequence", ["Bad", "So $o", "Good"], problem_type=problem))
    case, example = assert_complete(built), python_example(built)
    assert example["classify"](TEXT) == pytest.approx(api.run(built.out, TEXT).scores, abs=1e-6)
    ids = torch.tensor([case["ids"]])
    assert_near(case, example["model"].forward([ids, torch.ones_like(ids)])[0].numpy())


def test_a_token_classifier(build, tmp_path):
    assert_complete(built := build(labelled(tmp_path, "Token", ["O", "B-PER", "I-PER", "I-LOC"])))
    wanted = [(e.label, e.text, e.start, e.end) for e in api.run(built.out, TEXT).entities]
    assert python_example(built)["tag"](TEXT) == wanted != []


def test_speech(whisper, build, tmp_path):
    case = assert_complete(built := build(whisper[0]), "tsx")
    write_wav(clip := tmp_path / "a.wav", tones(0.9))
    transcribe = python_example(built)["transcribe"]
    assert transcribe(str(clip)) == api.run(built.out, audio=clip).text != ""
    write_wav(clip, tones(1.1))
    with pytest.raises(ValueError, match="up to 1 s"):
        transcribe(str(clip))
    clip = from_url(case["input"]["audio"], tmp_path / "a.ogg")
    assert api.run(built.out, audio=clip).text.startswith(case["text"])
    assert built.manifest["runtime"]["needs"]["Android's AsrModule"] == "1.2"
    assert built.manifest["runtime"]["min_executorch"] >= "1.2"


@pytest.mark.parametrize("words", [(), ("params.do_image_splitting=true",)])
def test_pictures_with_text(smolvlm, build, tmp_path, words):
    case = assert_complete(built := build(smolvlm[0], *words), "tsx")
    done = api.run(built.out, "What?", images=[picture := see_through(tmp_path)])
    assert python_example(built)["ask"](picture, "What?") == done.text != ""
    picture = from_url(case["input"]["images"][0], tmp_path / "b.png")
    done = api.run(built.out, case["input"]["prompt"], images=[picture])
    assert list(done.prompt_ids) == case["ids"] and done.text.startswith(case["text"])


def test_the_system_prompt_of_gated_pictures_ships(smolvlm, build, tmp_path):
    picture, turns = (
        see_through(tmp_path),
        {"system": "Be brief.", "user": "What?", "assistant": "A"},
    )
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    (tmp_path / "dev.jsonl").write_text(json.dumps({"image": "a.png", "messages": messages}))
    built = build(smolvlm[0], f"eval.examples={tmp_path / 'dev.jsonl'}")
    done = api.run(built.out, "What?", images=[picture], system="Be brief.")
    assert python_example(built)["ask"](picture, "What?") == done.text
    assert api.run(built.out, "What?", images=[picture]).prompt_ids == done.prompt_ids
    assert expected(built)["input"]["system"] == "Be brief."
    assert all("Be brief." in each for each in examples(built).values())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ForImageClassification", "Model"])
def test_a_model_of_pictures(build, tmp_path, kind):
    case = assert_complete(built := build(save_resnet(tmp_path / "model", kind)), "tsx")
    done, example = api.run(built.out, images=[see_through(tmp_path)]), python_example(built)
    if kind == "Model":
        assert example["embed"](tmp_path / "a.png") == pytest.approx(done.embedding, abs=1e-6)
        picture = from_url(case["input"]["images"][0], tmp_path / "b.png")
        assert_near(case, example["embed"](picture))
    else:
        assert example["classify"](tmp_path / "a.png") == pytest.approx(done.scores, abs=1e-6)


MODULE = """import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(5, 8), torch.nn.Linear(8, 8)

    def forward(self, sound, ids):
        return self.linear(sound) + self.table(ids).sum(1), sound.sum(1)
"""


@pytest.mark.slow
def test_plain_tensors_keep_the_users_samples_out_of_the_artifact(tmp_path):
    (tmp_path / "net.py").write_text(MODULE)
    exec(MODULE, defined := {})
    save_file(defined["Net"]().state_dict(), tmp_path / "net.safetensors")
    samples = {"sound": np.full((2, 8), 7.125, np.float32), "ids": np.full((2, 3), 4)}
    np.savez(tmp_path / "samples.npz", **samples)
    (tmp_path / "recipes").mkdir()
    source = "{uri: net.safetensors, module: 'net.py:Net', inputs: samples.npz}"
    (tmp_path / "recipes" / "net.yaml").write_text(f"source: {source}\n")
    case = assert_complete(built := api.build("net", root=tmp_path))
    inputs = {k: np.resize(v["repeat"], v["shape"]) for k, v in case["input"]["inputs"].items()}
    outputs = [each[0].tolist() for each in python_example(built)["forward"](*inputs.values())]
    assert outputs == [each[0] for each in api.run(built.out, inputs=inputs).outputs]
    assert_near(case, outputs[0])
    assert "7.125" not in json.dumps(case)


def test_a_file_that_misses_its_expected_numbers_is_warned_of():
    spec = {"name": "x", "dtype": "float32", "shape": [1, 2], "least": [1, 2], "most": [1, 2]}
    model = LoadedModel(Setup(TASKS["tensors"], {"inputs": [spec]}, 0), lambda _, x: list(x), {})
    assert not misses({"output": [0.55, -0.25], "tolerance": 0.1}, model)
    assert misses({"output": [0.65, -0.25], "tolerance": 0.1}, model)


def test_only_a_clear_lead_makes_a_token_expected():
    assert is_sure(np.array([0, 1, 2, 4.0])) and not is_sure(np.array([0, 1, 3.9, 4.0]))
