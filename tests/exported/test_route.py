"""Models without a family: a transformers checkpoint, a project's module, a .pt2 and a .pte."""

import json
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from edgemake import api
from edgemake.formats.pte.outline import read_outline
from edgemake.tasks import get_task
from edgemake.tasks.common.audio import read_audio
from projects import add_origin, commit, isolated_tools, run  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples" / "keywords"
RESNET = {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}
ELECTRA = {"hidden_size": 32, "embedding_size": 32, "num_hidden_layers": 1, "vocab_size": 128}
ELECTRA |= {"num_attention_heads": 2, "intermediate_size": 64, "max_position_embeddings": 24}
PROCESSOR = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
MODULE = ("source.uri=net.safetensors", "source.module=net.py:Net", "source.inputs=samples.npz")
NET = """\
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x.relu()

class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.table, self.gate = nn.Embedding(50, width), Gate()
        self.body = nn.Sequential(nn.Linear(width, 512), nn.Linear(512, width))

    def forward(self, ids, gain):
        return self.body(self.gate(self.table(ids))) * gain.view(1, 1, 1)
"""


@pytest.fixture
def net(project):
    Path("net.py").write_text(NET)
    torch.manual_seed(0)
    model = runpy.run_path("net.py")["Net"]().eval().requires_grad_(False)
    save_file(model.state_dict(), "net.safetensors")
    random = np.random.default_rng(0)
    np.savez("samples.npz", gain=random.uniform(1, 2, 6), ids=random.integers(0, 50, (6, 5)))
    return model


def _error(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


def _ran(built):
    return {stage.stage for stage in built.stages if stage.status == "ran"}


def _said(report):
    return "\n".join(map(str, report.problems))


def test_a_module_is_quantized_by_its_rules_and_takes_any_length_in_its_range(project, net):
    recipe = (*MODULE, "quant=8da4w", "export.shapes.ids=[1,1..9]")
    built = project.build(*recipe, "quant.rules=[{match: body.1, bits: 32}]")
    assert 512 * 64 * 4.5 < built.model.stat().st_size < 512 * 64 * 5.5
    for length in 1, 9:
        ids, gain = torch.arange(length)[None], torch.tensor([3.0])
        assert (
            1e-3 < _error(project.call(built, gain.numpy(), ids.numpy())[0], net(ids, gain)) < 0.15
        )
    report = built.manifest["runtime"]["delegation"]
    assert report["share"] > 0.99 and "aten::embedding" in report["on_cpu"]
    assert "2 embedding" in " ".join(built.manifest["verified"]["checks"])
    schema = json.loads(read_outline(built.model).metadata["get_model_schema"])["forward"]
    assert schema["outputs"][0]["shape"][1]["range"] == {"min": 1, "max": 9, "step": 1}
    with pytest.raises(api.InputError, match=r"matches no module.*\n.*\n.*table, body.0, body.1"):
        project.build(*recipe, "quant.rules=[{match: head, bits: 8}]")


def test_an_unchanged_build_imports_no_torch_and_an_edited_module_is_exported_again(project, net):
    recipe = [*MODULE, "quant=none"]
    project.build(*recipe)
    script = (
        f"import sys; from edgemake import api; built = api.build(None, {recipe}, out='out')\n"
        "assert all(stage.status == 'cached' for stage in built.stages)\n"
        "assert not {'torch', 'executorch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "export" not in _ran(project.build(*recipe, "metadata.extra.rate=16000"))
    Path("net.py").write_text(NET.replace("x.relu()", "x.tanh()"))
    assert "export" in _ran(project.build(*recipe))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("return x if x.sum() > 0 else -x", r"cannot trace the model in gate \(Gate\)\n.*net.py:6"),
        ("return x.sort().values", r"no kernel for aten::sort, which gate uses\n.*net.py:6"),
        ("return x + torch.rand(64)", "computes something else than the model"),
        ("return x @ x", r"fails on its inputs in gate \(Gate\)\n.*net.py:6"),
    ],
)
def test_a_model_that_cannot_be_exported_is_refused_at_its_line(project, net, line, said):
    Path("net.py").write_text(NET.replace("return x.relu()", line))
    with pytest.raises(api.InputError, match=said):
        project.build(*MODULE, "quant=none")
    assert not Path("out").exists()


def test_an_id_outside_its_table_is_an_error_and_never_a_silent_abort(project, net, edgemake):
    np.savez("far.npz", gain=np.ones(1), ids=np.full((1, 5), 50))
    built = project.build(*MODULE)
    assert built.manifest["recipe"]["quant"]["embedding"]["bits"] == 8
    with pytest.raises(api.EdgemakeError, match=r"(?s)cannot run model.pte.* 50\b"):
        api.run(built.out, inputs="far.npz")
    narrow = project.build(*MODULE, "quant.embedding.bits=4")
    aborted = edgemake("run", narrow.out, "--inputs", "far.npz", status=-signal.SIGABRT)
    assert re.search(r"(?s)error: ExecuTorch cannot run model.pte.* 50\b", aborted.stderr)


def test_a_modules_results_name_its_samples_inputs_and_outputs(project, net):
    returned = 'return {"rows": self.table(ids), "unset": None, "both": (gain + 1, gain * 2)} #'
    Path("net.py").write_text(NET.replace("return self.body", returned))
    built = project.build(*MODULE, "gates.max_relative_error=1")
    assert built.metrics["scored_on"].endswith(", with source.inputs")
    usage = (built.out / "USAGE.md").read_text()
    assert re.search(r'`"rows"`: float32 \[1, 5, 64]; `"both"`: .*; `"both"`: ', usage)
    assert '`input1` is `"gain"`, `input2` is `"ids"`.' in usage


def test_a_recipes_name_finds_its_artifact_beside_a_folder_of_that_name(project, net):
    project.build(*MODULE, out="artifacts/net@1.0.0")
    with pytest.raises(api.InputError, match="name a fetched release: net@1.0.0"):
        api.run("net", inputs="samples.npz")
    Path("artifacts/net@1.0.0").rename("artifacts/net")
    Path("net").mkdir()
    assert len(api.run("net", inputs="samples.npz").outputs[0]) == 6


def test_weights_must_fit_the_module(project, net):
    with pytest.raises(api.InputError, match="the shapes differ of body.0.weight"):
        project.build(*MODULE, "params.width=32")
    state = net.state_dict()
    save_file({"extra": state.pop("body.1.bias"), **state}, "net.safetensors")
    with pytest.raises(api.InputError, match="lack body.1.bias; it has no place for extra"):
        project.build(*MODULE)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["source.inputs=null"], "its inputs are not known"),
        (["source.module=net.py"], "name a file and a function"),
        (["export.shapes.ids=[1,9..2]"], "LEAST..MOST"),
        (["export.shapes.ids=[1,6..9]"], r"a sample of ids in samples.npz is \[1, 5\]"),
        (["export.shapes.x=[1]"], "names no input"),
        (["export.shapes.ids=[1..9]"], "ids has 2 axes"),
        (["source.module=net.py:net"], "net.py defines no net"),
        (["params.width=32"], "the shapes differ of body.0.weight"),
        (["export.route=family"], "no family"),
        (["backend=llama2c"], "only models that have a family"),
        (["backend=coreml", "export.shapes.ids=[1,1..9]"], "takes fixed shapes"),
        (["quant=8w"], "has no 8w"),
        (["quant=best"], "calibrates only language models"),
        (["export.external_weights=true"], "does not apply"),
        (["metadata.extra.get_labels=a"], "writes itself"),
    ],
)
def test_check_refuses_what_the_route_cannot_build(project, net, overrides, said):
    with pytest.raises(api.InputError, match=said):
        project.check(*MODULE, *overrides)


def test_a_pt2_keeps_its_ranges_and_its_file_is_a_source_too(project, net):
    ids, gain, length = torch.arange(5)[None], torch.ones(1), torch.export.Dim("length", max=12)
    shapes = {"ids": {1: length}, "gain": None}
    torch.export.save(
        torch.export.export(net, (ids,), {"gain": gain}, dynamic_shapes=shapes), "n.pt2"
    )
    built = project.build("source.uri=n.pt2", "quant=none")
    assert built.manifest["model"]["built_by_edgemake"]
    ids = torch.arange(12)[None]
    assert _error(project.call(built, ids.numpy(), gain.numpy())[0], net(ids, gain)) < 1e-5

    shutil.copy(built.model, "theirs.pte")
    np.savez("samples.npz", ids=ids.numpy(), gain=[1.0])
    recipe = "source.uri=theirs.pte", "source.inputs=samples.npz"
    taken = project.build(*recipe, "gates.max_size_mb=1", out="taken")
    assert taken.model.read_bytes() == built.model.read_bytes()
    assert taken.manifest["model"]["built_by_edgemake"] is False
    assert "edgemake did not build it" in " ".join(taken.manifest["verified"]["not_checked"])
    (outputs,) = api.run(taken.out, inputs="samples.npz").outputs
    assert _error(np.array(outputs), net(ids, gain)) < 1e-5
    with pytest.raises(api.VerificationError, match="max_size_mb"):
        project.build(*recipe, "gates.max_size_mb=0.01")
    with pytest.raises(api.InputError, match="cannot be quantized"):
        project.check(*recipe, "quant=8da8w")


def test_a_pt2_from_outside_the_project_is_not_opened(project, tmp_path_factory):
    (path := tmp_path_factory.mktemp("elsewhere") / "n.pt2").write_bytes(b"PK")
    with pytest.raises(api.InputError, match="can run code, and is not inside the project"):
        project.check(f"source.uri={path}")
    shutil.copy(path, "n.pt2")
    with pytest.raises(api.InputError, match="not a program that torch.export.save wrote"):
        project.check("source.uri=n.pt2")


def test_convolutions_are_calibrated_only_on_the_users_pictures(project):
    model = project.save("ResNetForImageClassification", PROCESSOR, **RESNET, num_labels=8)
    blind = project.check("source.uri=model")
    assert blind.recipe["quant"]["scheme"] == "8da8w" and "set source.inputs" in _said(blind)
    with pytest.raises(api.InputError, match="calibrated on real inputs"):
        project.check("source.uri=model", "quant=8a8w")
    *_, picture = project.pictures(32)
    built = project.build("source.uri=model", "source.inputs=data")
    assert built.manifest["recipe"]["quant"]["scheme"] == "8a8w"
    assert built.manifest["runtime"]["delegation"]["on_cpu"] == {}
    assert sum(name.startswith("inputs/") for name in built.manifest["inputs"]) == 32
    assert read_outline(built.model).metadata["get_labels"] == [f"LABEL_{n}" for n in range(8)]
    expected = model(**PROCESSOR(Image.open(picture), return_tensors="pt")).logits.softmax(1)[0]
    scores = api.run(built.out, images=[picture]).scores
    assert _error(np.array([scores[f"LABEL_{n}"] for n in range(8)]), expected.detach()) < 0.03


def test_pictures_are_measured_from_class_folders_or_a_table(project):
    model = project.save("ResNetForImageClassification", PROCESSOR, **RESNET)
    pictures = project.pictures(6)
    pixels = PROCESSOR([*map(Image.open, pictures)], return_tensors="pt")
    chosen = model(**pixels).logits.argmax(1).tolist()
    rows = (f"{path};{label}\n" for path, label in zip(pictures, chosen, strict=True))
    Path("all-right.csv").write_text("image;label\n" + "".join(rows))
    recipe = "source.uri=model", "quant=none", "gates.min_accuracy=1"
    built = project.build(*recipe, "eval.examples=all-right.csv")
    by_folder = api.evaluate(built.out, examples="data", speed=False).quality
    right = np.mean([label == at % 2 for at, label in enumerate(chosen)])
    assert by_folder["accuracy"] == pytest.approx(right) and by_folder["agreement"] == 1
    with pytest.raises(api.VerificationError, match="accuracy"):
        project.build(*recipe, "eval.examples=data")

    built = project.build("source.uri=model", "quant=none", "task=image-embedding", out="vectors")
    expected = model.resnet(**pixels).pooler_output[0].flatten().detach()
    assert _error(np.array(api.run(built.out, images=pictures[:1]).embedding), expected) < 1e-5


def test_a_picture_is_resized_by_the_model_types_processor_if_none_is_named(project):
    project.save("ResNetForImageClassification", **RESNET)
    Path("model/preprocessor_config.json").write_text('{"size": 32, "image_mean": 0.5}')
    for kind, expected in {"swin": ("bilinear", (32, 32)), "resnet": ("bicubic", (36,))}.items():
        config = json.loads(Path("model/config.json").read_text()) | {"model_type": kind}
        Path("model/config.json").write_text(json.dumps(config))
        picture = project.check("source.uri=model").model["picture"]
        assert (picture["resample"], picture["resize"]) == expected


def test_weights_that_export_computes_do_not_depend_on_the_number_of_threads():
    from edgemake.routes.exported.export import _simplified

    torch.manual_seed(0)  # as wav2vec2's convolution over positions
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(48, 256, 16), dim=2)
    layer.requires_grad_(False)
    usual, folded = torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            program = _simplified(torch.export.export(layer, (torch.ones(1, 48, 16),)))
            folded += program.constants.values()
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(*folded)


def test_equalizing_evens_out_channels_and_changes_no_result():
    from edgemake.routes.exported.equalize import equalize

    torch.manual_seed(0)
    first, x = torch.nn.Conv2d(3, 8, 3), torch.randn(1, 3, 8, 8)
    model = torch.nn.Sequential(first, torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1))
    model.requires_grad_(False)
    first.weight[0] *= 100
    model[2].weight[:, 0] /= 100
    expected, graph = model(x), torch.export.export(model, (x,)).module()
    equalize(graph, set(graph.graph.nodes))
    sizes = graph.get_parameter("0.weight").flatten(1).norm(dim=1)
    assert sizes.max() < 4 * sizes.min() and torch.equal(graph(x), expected)


BRANCHES = """\
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = (nn.Conv2d(64, 64, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x = self.stem(x).relu()
        return self.a(x) + self.b(x)
"""


def test_convolutions_before_a_relu_or_of_one_input_are_quantized_without_calibration(project):
    Path("net.py").write_text(BRANCHES)
    save_file(runpy.run_path("net.py")["Net"]().state_dict(), "net.safetensors")
    np.savez("samples.npz", x=np.random.default_rng(0).normal(size=(1, 64, 4, 4)))
    built = project.build(*MODULE)
    assert built.model.stat().st_size < 1.2 * 3 * 64 * 64 * 9
    assert built.metrics["relative_error"] < 0.03


def test_a_convolution_of_one_input_channel_reaches_the_delegate(project):
    Path("net.py").write_text(BRANCHES.replace("64, 64, 3", "64 if _ else 1, 64, 3"))
    save_file(runpy.run_path("net.py")["Net"]().state_dict(), "net.safetensors")
    np.savez("samples.npz", x=np.random.default_rng(0).normal(size=(1, 1, 4, 4)))
    report = project.build(*MODULE).manifest["runtime"]["delegation"]
    assert "aten::convolution" not in report["on_cpu"] and report["share"] > 0.99


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"auto_map": {"AutoModel": "x.Y"}}, "never run"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
        ({"backbone": "someone/backbone"}, "backbone is someone/backbone"),
        ({"id2label": {"0": "a", "2": "b"}}, "labels are not known"),
    ],
)
def test_a_config_cannot_name_code_or_another_model(project, change, said):
    project.save("ResNetForImageClassification", PROCESSOR, **RESNET)
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(api.InputError, match=said):
        project.check("source.uri=model")


def test_a_text_model_meets_react_natives_contract(project):
    model = project.save("ElectraForTokenClassification", **ELECTRA, num_labels=3)
    built = project.build("source.uri=model", "quant=none")
    ids = torch.randint(4, 128, (1, 24))
    assert (
        _error(
            project.call(built, ids.numpy(), np.ones((1, 24), int))[0], model(ids).logits.detach()
        )
        < 1e-5
    )
    schema = json.loads(read_outline(built.model).metadata["get_model_schema"])["forward"]
    (same,) = schema["runtimeConstraints"]
    places = [(each["paramSide"], each["tensorIdx"], each["dimIdx"]) for each in same["dims"]]
    assert places == [("input", 0, 1), ("input", 1, 1), ("output", 0, 1)]


def test_a_head_that_the_checkpoint_lacks_is_not_made_up(project):
    project.save("ElectraModel", **ELECTRA)
    with pytest.raises(api.InputError, match="they lack classifier"):
        project.build("source.uri=model", "params.architectures=[ElectraForTokenClassification]")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["portable", "openvino", "qnn", "coreml", "vulkan"])
@pytest.mark.parametrize("kind", ["ResNetForImageClassification", "ElectraForTokenClassification"])
def test_each_backend_takes_the_model_and_says_whether_it_ran(project, backend, kind):
    sees = kind.startswith("ResNet")
    project.save(kind, PROCESSOR if sees else None, **(RESNET if sees else ELECTRA))
    project.pictures(32)
    more = [*["backend.soc=SM8550"] * (backend == "qnn"), *["source.inputs=data"] * sees]
    manifest = project.build("source.uri=model", f"backend={backend}", *more).manifest
    assert (manifest["verified"]["ran_on"] is None) == (backend in ("coreml", "vulkan"))
    assert (manifest["runtime"]["delegation"]["share"] > 0.9) == (backend != "portable")


def _released_and_reproduced(root, name):
    api.track(name, root=root)
    api.build_tracked(name, root=root)
    commit(root)
    origin = add_origin(root)
    api.release(name, "1.0.0", push=True, root=root)
    run(root.parent, "git", "clone", "--quiet", origin, "clone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEMAKE_CACHE", str(root.parent / "empty-store"))
        patch.chdir(root.parent / "clone")
        return api.reproduce(f"{name}@1.0.0")


@pytest.mark.slow
def test_a_keyword_spotter_is_swept_released_and_reproduced(tmp_path):
    root = api.init(tmp_path / "p", remote=str(tmp_path / "dvc")).root
    shutil.copytree(EXAMPLE, root, dirs_exist_ok=True)
    run(root, sys.executable, "train.py")
    assert api.check("keywords", root=root).task == "tensors"
    swept = api.sweep("keywords", ["quant=none,8da8w,8a8w,8da4w", "sweep.speed_runs=0"], root=root)
    errors = [point.metrics["relative_error"] for point in swept.points]
    sizes = [point.metrics["size_mb"] for point in swept.points]
    assert errors[0] < 1e-5 < errors[1] < errors[3] < 0.1 and errors[2] < 0.05
    assert sizes[3] < sizes[1] < sizes[0] / 2
    reproduced = _released_and_reproduced(root, "keywords")
    assert "model.pte" in reproduced.files
    assert "models/kws.py" in (root / "dvc.yaml").read_text()


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    """A project whose recipe `heard` takes the real model as plain tensors."""
    folder = tmp_path_factory.mktemp("wav2vec2")
    root = api.init(folder / "p", remote=str(folder / "dvc")).root
    paths = sorted(get_task("speech").BUNDLED.parent.glob("*.ogg"))
    clips = np.array([read_audio(path, 16000)[:32000] for path in paths])
    np.savez(root / "clips.npz", input_values=clips / clips.std(1, keepdims=True))
    (root / "recipes/heard.yaml").write_text(
        "source: {uri: hf://facebook/wav2vec2-base-960h, inputs: clips.npz}\n"
        "export: {shapes: {input_values: [1, 4000..160000]}}\n"
    )
    return root


@pytest.mark.slow
@pytest.mark.real_model
def test_wav2vec2_is_checked_and_swept(wav2vec2):
    checked = api.check("heard", root=wav2vec2)
    swept = api.sweep("heard", ["quant=8da8w,8da4w", "sweep.speed_runs=0"], root=wav2vec2)
    wide, narrow = (point.metrics for point in swept.points)
    print(wide, narrow)
    assert checked.task == "tensors"
    assert checked.file_bytes == pytest.approx(wide["size_mb"] * 1e6, rel=0.03)
    assert narrow["size_mb"] < wide["size_mb"]
    assert wide["relative_error"] < min(0.1, narrow["relative_error"])


@pytest.mark.slow
@pytest.mark.real_model
def test_wav2vec2_is_released_and_reproduced(wav2vec2):
    assert "model.pte" in _released_and_reproduced(wav2vec2, "heard").files


@pytest.mark.slow
@pytest.mark.parametrize("source", ["model", "n.pt2", "n.pte"])
def test_other_sources_are_released_and_reproduced(project, net, tmp_path, source):
    root = api.init(tmp_path / "p", remote=str(tmp_path / "dvc")).root
    project.save("ResNetForImageClassification", PROCESSOR, **RESNET)
    project.pictures(4)
    torch.export.save(torch.export.export(net, (torch.arange(5)[None], torch.ones(1))), "n.pt2")
    np.savez("samples.npz", ids=np.ones((2, 5), int), gain=[1.0, 2.0])
    if source == "n.pte":
        shutil.copy(project.build("source.uri=n.pt2").model, source)
    inputs = "data" if source == "model" else "samples.npz"
    for name in source, inputs:
        shutil.move(name, root / f"own-{name}")
    (root / "recipes/own.yaml").write_text(f"source: {{uri: own-{source}, inputs: own-{inputs}}}\n")
    assert "model.pte" in _released_and_reproduced(root, "own").files
