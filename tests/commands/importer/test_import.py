import argparse
import ast
import dataclasses
import importlib.util
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgemake.build import stages
from edgemake.commands.importer.arguments import read_arguments
from edgemake.commands.importer.importing import import_recipe
from edgemake.commands.importer.model import model_classes
from edgemake.commands.importer.options import OPTIONS
from edgemake.errors import InputError
from edgemake.recipe.compose import compose

EXECUTORCH = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
CONFIGS = sorted((EXECUTORCH / "examples/models").glob("*/config/*.yaml"))
IDS = '{"get_bos_id":128000, "get_eos_ids":[128009, 128001, 128006, 128007]}'
CASE_A = (
    "-c 'my tiny llamä.pth' -p params.json -X --xnnpack-extended-ops -qmode 8da4w -d fp16 "
    f"--embedding-quantize 4,32 --metadata '{IDS}'"
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def exporter():
    """The installed exporter's parser and LlmConfig, cut out so that torch is not imported."""
    names = {"argparse": argparse, "re": re}
    source = (EXECUTORCH / "examples/models/llama/export_llama_lib.py").read_text()
    wanted = r"build_args_parser|_qmode_type|parse_list_of_ints|\w+_MODELS|HUGGING_FACE_REPO_IDS"
    for node in ast.parse(source).body:
        name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
        if re.fullmatch(wanted, getattr(node, "name", name)):
            exec(ast.unparse(node), names)
    config = {"__name__": "builtins"}
    exec((EXECUTORCH / "extension/llm/export/config/llm_config.py").read_text(), config)
    return argparse.Namespace(**names | config)


def flat(config, prefix=""):
    found = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            found |= flat(value, f"{prefix}{field.name}.")
        else:
            found[prefix + field.name] = getattr(value, "value", value)
    return found


def imported(command, **options):
    found = import_recipe(shlex.split(command), **{"force": True} | options)
    return found, compose(found.path).recipe


def said(problems):
    return "\n".join(map(str, problems))


def test_the_table_has_the_exporters_keys_defaults_and_flags(exporter):
    config = exporter.LlmConfig()
    config.base.lora_config = exporter.LoraConfig(None)
    assert {key: option.default for key, option in OPTIONS.items()} == flat(config)
    theirs = set(exporter.build_args_parser()._option_string_actions) - {"-h", "--help"}
    ours = {flag for option in OPTIONS.values() for flag in option.flags.split()}
    assert ours | {"--no-xnnpack-extended-ops"} == theirs
    uris = {
        name: keys["source.uri"] for name, keys in model_classes().items() if "source.uri" in keys
    }
    assert uris == {name: f"hf://{exporter.HUGGING_FACE_REPO_IDS[name]}" for name in uris}
    assert len(uris) == 9


def test_every_flag_reads_as_in_the_exporter_and_is_honoured_or_listed(exporter):
    parser = exporter.build_args_parser()
    base = [
        "-c",
        "m.pth",
        "--adapter_checkpoint",
        "a/x.pt",
        "--adapter_config",
        "a/adapter_config.json",
    ]
    base += ["--preq_mode", "8da4w_output_8da8w"]
    plain = import_recipe(base, dry_run=True)
    samples = {
        "embedding_quantize": "8,0",
        "quantization_mode": "8da4w",
        "metadata": IDS,
        "local_global_attention": "[0, 16]",
    }
    for action in parser._actions[1:]:
        value = next(c for c in [*(action.choices or ()), "64"] if c != action.default)
        value = [] if action.nargs == 0 else [str(samples.get(action.dest, value))]
        words = [*base, action.option_strings[-1], *value]
        theirs = flat(exporter.LlmConfig.from_args(parser.parse_args(words)))
        ours = read_arguments(words).given
        assert {key: each.value for key, each in ours.items()}.items() <= theirs.items(), words
        found = import_recipe(words, dry_run=True)
        if action.dest != "model":  # any Llama builds alike
            assert found != plain, words


def test_case_a_as_a_command_of_its_own(project, edgemake):
    command = f"python -m executorch.examples.models.llama.export_llama {CASE_A}"
    done = edgemake("import", "--", *shlex.split(command))
    assert done.stdout == "wrote recipes/my-tiny-llama.yaml; next: edgemake check my-tiny-llama\n"
    assert "the KV cache is on" in done.stderr and "warning" not in done.stderr
    assert "export.context_length is 1024, where the exporter's default is 128" in done.stderr
    recipe = compose("my-tiny-llama").recipe
    assert recipe.source.uri == str(project / "my tiny llamä.pth")
    assert recipe.source.params == str(project / "params.json")
    assert (recipe.backend.name, recipe.quant.scheme) == ("xnnpack", "8da4w")
    assert (recipe.quant.embedding.bits, recipe.quant.embedding.group_size) == (4, 32)
    assert recipe.export.dtype == "fp16"
    assert recipe.metadata.bos_id == 128000
    assert recipe.metadata.eos_ids == (128009, 128001, 128006, 128007)


def test_importing_loads_neither_torch_nor_executorch():
    code = (
        "import sys; from edgemake.commands.importer.importing import import_recipe;"
        "import_recipe(sys.argv[1:]);"
        "assert not {'torch', 'executorch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, *shlex.split(CASE_A)], check=True)


def test_every_way_to_give_the_same_options_gives_one_recipe(project):
    (project / "llm.yaml").write_bytes(
        "\ufeffbase:\r\n  checkpoint: my tiny llamä.pth\r\n  params: params.json  # Meta's\r\n"
        f"  metadata: '{IDS}'\r\nmodel: {{dtype_override: fp32}}\r\n"
        "quantization:\r\n  qmode: 8da4w\r\n  embedding_quantize: 4,32\r\n"
        "backend: {xnnpack: {enabled: 'True'}}\r\n".encode()
    )
    overrides = [
        "base.checkpoint=my tiny llamä.pth",
        "+base.params=params.json",
        f"++base.metadata={json.dumps(IDS)}",
        "model.dtype_override=fp16",
        "quantization.qmode=8da4w",
        "quantization.embedding_quantize=4\\,32",
        "backend.xnnpack.enabled=True",
    ]
    forms = [
        ["python3 -m examples.models.llama.export_llama \\\r\n" + CASE_A.replace(" -X", "\\\n -X")],
        shlex.split(CASE_A.replace("-d fp16", "--dtype=fp16")),
        ["python", "-m", "extension.llm.export.export_llm", *overrides],
        ["--config", "llm.yaml", "model.dtype_override=fp16"],
        ["llm.yaml", "-d", "fp16"],
    ]
    expected = import_recipe(shlex.split(CASE_A))
    for words in forms:
        found = import_recipe(words)
        assert (found.text, found.differences) == (expected.text, expected.differences), words


def test_the_exporters_own_configs_all_import():
    assert len(CONFIGS) > 10
    for path in CONFIGS:
        found, _ = imported(f"--config {shlex.quote(str(path))}")
        unknown = [each for each in found.not_honoured if "no such option" in each.message]
        # Some have `metadata=` for `metadata:`, which the exporter refuses too.
        assert all("metadata=" in each.message for each in unknown), path


@pytest.mark.parametrize(
    "flags, backend, scheme, declined",
    [
        ("", "portable", "none", None),
        ("-X -E 8,0 --generate_full_logits", "xnnpack", "none", None),
        ("-qmode 8da4w -G 64 -E 8,32", "xnnpack", "8da4w", None),
        ("-X --pt2e_quantize xnnpack_dynamic", "xnnpack", "8da8w", None),
        ("-X -qmode 8da4w-gptq", "xnnpack", "8da4w", None),
        ("-X -qmode int8 -G 32", "xnnpack", "8da8w", "xnnpack has no kernels for 8w"),
        ("-X -qmode 8da4w -G 0", "xnnpack", "8da4w", "-G 0 is not honoured"),
        ("-qmode torchao:8da3w -G 32 -E torchao:2,32", "xnnpack", "8da4w", "torchao's own"),
        ("-V -qmode 8da4w -G 64", "vulkan", "4w", "vulkan has no kernels for 8da4w"),
        ("--coreml --coreml-quantize b4w --coreml-ios 16", "coreml", "4w", "iOS 18"),
        ("--qnn --pt2e_quantize qnn_16a4w --disable_dynamic_shape", "qnn", "16a4w", None),
        ("--openvino --pt2e_quantize openvino_4wo -G 32", "openvino", "4w", None),
        ("--mlx -qmode 4w", "xnnpack", "8da4w", "--mlx is not honoured"),
    ],
)
def test_an_imported_recipe_passes_check(flags, backend, scheme, declined, tiny_llama):
    found, recipe = imported(f"-c {shlex.quote(str(tiny_llama))} {flags}")
    assert (recipe.backend.name, recipe.quant.scheme) == (backend, scheme)
    assert declined in said(found.not_honoured) if declined else not found.not_honoured
    assert stages.check(found.path).file_bytes > 0


@pytest.mark.parametrize(
    "flags, context, chunk",
    [
        ("--max_seq_length 2048", 2048, None),
        ("--max_seq_length 64 --max_context_length 512", 512, 64),
        ("--max_seq_length 512 --max_context_length 512", 512, None),
        ("--max_seq_length 64 --disable_dynamic_shape", 1024, None),
    ],
)
def test_lengths(flags, context, chunk):
    export = imported(f"-c m.pth {flags}")[1].export
    assert (export.context_length, export.prefill_chunk) == (context, chunk)


@pytest.mark.parametrize("scaled, params", [(True, {"rope_scale_factor": 32}), (False, {})])
def test_llama_3_2_brings_its_rope_scale(scaled, params, project):
    (project / "params.json").write_text(json.dumps({"use_scaled_rope": scaled}))
    assert imported("--model llama3_2 -c m.pth -p params.json")[1].params == params


def test_what_is_not_honoured_is_listed_and_stays_in_the_file():
    found, _ = imported("-c m.pth --use_attention_sink 4,2044 --max_sequence 9 -qat")
    assert len(found.not_honoured) == 3
    assert "did you mean --max_seq_length?" in said(found.not_honoured)
    for option in ("--use_attention_sink 4,2044", "--max_sequence 9", "-qat"):
        assert f"# {option} is not honoured" in found.path.read_text()


def test_a_configs_adapter_is_kept(project, monkeypatch):
    adapter = project / "adapter_model.safetensors"
    adapter.touch()
    older = project / "c.yaml"
    older.write_text(
        "base:\n  checkpoint: m.pth\n  adapter_checkpoint: adapter_model.safetensors\n"
    )
    theirs = [c for c in CONFIGS if c.stem in ("qwen3_xnnpack_lora", "qwen3_multimethod")]
    assert len(theirs) == 2
    monkeypatch.setenv("LORA_ADAPTER_CHECKPOINT", str(adapter))
    for config in (older, *theirs):
        assert (
            import_recipe([str(config)], dry_run=True)
            .recipe["source"]["adapter"]
            .endswith(adapter.name)
        )
    monkeypatch.setenv("LORA_ADAPTER_CHECKPOINT", "hunter2")
    assert "hunter2" not in import_recipe([str(theirs[0])], dry_run=True).text


def test_a_config_never_reads_the_environment(project, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    (project / "c.yaml").write_text("base:\n  checkpoint: ${oc.env:SECRET}\n")
    found, recipe = imported("c.yaml")
    assert recipe.source.uri is None and "c.yaml:2" in said(found.not_honoured)
    found, recipe = imported("c.yaml base.checkpoint=m.pth")
    assert recipe.source.uri == str(project / "m.pth") and not found.not_honoured


@pytest.mark.parametrize(
    "command, says",
    [
        ("", "there is nothing to import"),
        ("-c", "expected one argument"),
        ("-c my model.pth", "'model.pth' belongs to no option"),
        ("-G many", "-G many is not a whole number"),
        ("-qmode 4da8w", "names no scheme"),
        ("-d fp61", "did you mean fp16?"),
        ("-E 4", "is not BITS,GROUP_SIZE"),
        ("-m {get_bos_id:1}", "is not a JSON object"),
        ("--max_seq_length 512 --max_context_length 256", "more than the context of 256"),
        ("missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_a_bad_command_is_explained_and_writes_nothing(command, says, project):
    with pytest.raises(InputError) as caught:
        imported(command)
    assert says in str(caught.value) and not list((project / "recipes").iterdir())


def test_another_recipe_is_replaced_only_by_force(project):
    (project / "recipes/m.yml").write_text("# mine")
    with pytest.raises(InputError, match="recipes/m.yml exists already"):
        import_recipe(["-c", "m.pth"])
    assert not import_recipe(["-c", "m.pth"], dry_run=True).written
    assert (project / "recipes/m.yml").read_text() == "# mine"
    assert imported("-c m.pth")[0].path == project / "recipes/m.yml"


def test_metadata_survives_as_it_was(project):
    extra = {"a.b": "1e5", "on": "x: #y\n", "n": [1, 2], "f": 1e-9, "t": "it's ${HOME}", "é": "010"}
    assert imported(shlex.join(["-m", json.dumps(extra)]))[1].metadata.extra == extra


def test_any_words_give_a_recipe_that_composes_or_a_clear_error():
    flags = sorted(flag for option in OPTIONS.values() for flag in option.flags.split())
    values = st.sampled_from(["0", "-1", "64", "4,32", "8da4w", "[1]", "{}", "null"]) | st.text()
    keys = st.builds("{}={}".format, st.sampled_from(sorted(OPTIONS)), values)
    pairs = st.tuples(st.sampled_from(flags), values) | st.tuples(keys)

    @given(st.lists(pairs, max_size=3))
    def run(groups):
        try:
            found = import_recipe([word for group in groups for word in group], force=True)
        except InputError:
            return
        assert compose(found.path).name == found.name

    run()
