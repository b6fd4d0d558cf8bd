"""The oldest runtime that a manifest states is held to ExecuTorch's own wheels."""

import json
import re
import shutil
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import AddedToken

import shapes
import tiny
from edgemake import api
from edgemake.backends.cpu import xnnpack_graph
from edgemake.errors import InputError
from edgemake.families import FAMILIES
from edgemake.formats.pte import wheel
from edgemake.runtime import other_builds, releases
from edgemake.runtime.native import runtime, weights_cache
from edgemake.runtime.releases import ADDED, CURRENT, OLDER, RELEASES
from edgemake.tokenizer.info import read_tokenizer
from edgemake.tokenizer.load import load_tokenizer
from edgemake.tokenizer.old_runners import expected_needs
from edgemake.verify.ids import AROUND, TEXTS

OLDEST = {"paired": "1.0", "joined": "1.1", "pieces": "1.2"}


def with_tokenizer(kind, tiny_llama, folder):
    """The tiny model, with merges as SmolLM2 writes them or with a vocabulary like Llama 2's."""
    shutil.copytree(tiny_llama, folder)
    if kind == "joined":
        document = json.loads((folder / "tokenizer.json").read_text())
        document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
        (folder / "tokenizer.json").write_text(json.dumps(document))
    elif kind == "pieces":
        (folder / "tokenizer.json").unlink()
        with (folder / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([tiny.TEXT]),
                model_writer=file,
                vocab_size=tiny.VOCAB,
                model_type="bpe",
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                minloglevel=2,
            )
    return folder


def build(source, out, *overrides):
    return api.build(None, [f"source.uri={source}", *overrides], out=out)


def first_tiny(family):
    return {"family": family, **next(iter(FAMILIES[family].TINY.values()))}


def stated(built):
    return built.manifest["runtime"]["min_executorch"]


@pytest.mark.parametrize("kind", OLDEST)
def test_the_manifest_states_the_oldest_runtime_and_why(tiny_llama, tmp_path, kind):
    built = build(with_tokenizer(kind, tiny_llama, tmp_path / "model"), tmp_path / "out")
    assert stated(built) == OLDEST[kind]
    assert (kind == "paired") == (not built.manifest["runtime"]["needs"])
    assert any("weights cache" in check for check in built.manifest["verified"]["checks"])


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("pieces", ["export.min_runtime=1.1"], "SentencePiece-style .* needs ExecuTorch 1.2"),
        ("paired", ["export.min_runtime=1.3", "export.dtype=fp16"], "sdpa.out in fp16 needs"),
        ("paired", ["export.min_runtime=0.7"], "no release that edgemake builds for"),
        ("paired", ["export.min_runtime=1.10"], "is 1.10, which is no release"),
        ("paired", ["export.min_runtime=1.5", "backend=vulkan", "quant=4w"], "vulkan delegate"),
        ("paired", ["export.min_runtime=1.2", "backend=llama2c", "quant=none"], "has no effect"),
    ],
)
def test_check_names_what_stands_in_the_way(tiny_llama, tmp_path, kind, overrides, message):
    source = with_tokenizer(kind, tiny_llama, tmp_path / "model")
    with pytest.raises(InputError, match=message):
        api.check(None, [f"source.uri={source}", *overrides])


def test_check_names_the_operator_that_stands_in_the_way(tmp_path):
    tiny.save_model(tmp_path, **first_tiny("qwen3_5_text"))
    with pytest.raises(InputError, match="llama::gated_delta_rule.out needs ExecuTorch 1.5"):
        api.check(None, [f"source.uri={tmp_path}", "export.min_runtime=1.4.1"])
    built = build(tmp_path, tmp_path / "out", "verify.enabled=false")
    assert "| 1.5, for the operator llama::gated" in (built.out / "USAGE.md").read_text()
    warnings = api.inspect(built.out, runtime="react-native").verdict.warnings
    assert "needs ExecuTorch 1.5" in str(warnings)


def test_what_the_file_really_has_decides(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setitem(releases._SINCE, name := "llama::update_cache.out", "1.4")
    unverified = (tiny_llama, tmp_path / "out", "verify.enabled=false")
    with pytest.raises(InputError, match=f"the operator {name} needs ExecuTorch 1.4"):
        build(*unverified, "export.min_runtime=1.3.1")
    assert not (tmp_path / "out").exists()
    assert stated(build(*unverified)) == "1.4"


def test_every_release_has_the_nodes_that_edgemake_writes_itself():
    written = re.findall(r"XNN[A-Z][a-z]\w+", Path(xnnpack_graph.__file__).read_text())
    assert "XNNFullyConnected" in written and not releases.operator_needs(written)


def test_the_weights_cache_is_on_only_while_it_is_asked_for():
    def is_on():
        option = "weight_cache_enabled"
        return runtime()._get_option("XnnpackBackend", {option: False})[option]

    with weights_cache():
        assert is_on()
    assert not is_on()


@pytest.mark.slow
def test_the_table_is_what_each_wheel_adds():
    def offered(release):
        if release == CURRENT:
            other, schema = other_builds.installed(), wheel.wheel_file(wheel.XNNPACK_SCHEMA)
        else:
            other = other_builds.older_release(release)
            folder = other.environment["PYTHONPATH"].split(":")[0]
            schema = Path(folder, "executorch", wheel.XNNPACK_SCHEMA)
        answer = other.run()
        assert answer["version"].startswith(release)
        return {*answer["operators"], *releases.xnnpack_node_kinds(schema)}

    found = [offered(release) for release in RELEASES]
    added = {release: found[i + 1] - found[i] for i, release in enumerate(RELEASES[1:])}
    assert added == {release: set(names.split()) for release, names in ADDED.items()}


def reads_tokenizer(release, built):
    request = {"tokenizer": built.out / "tokenizer.json", "tokenizer_class": "CppHFTokenizer"}
    ours = load_tokenizer(built.out)
    texts = [*TEXTS, *map(AROUND.format, ours.added.values())]
    try:
        answer = other_builds.older_release(release).run(**request, texts=texts)
    except RuntimeError as error:
        assert "Failed to" in str(error)  # to load or to encode, and not to start
        return False
    return answer["ids"] == list(map(ours.encode, texts))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*shapes.SHAPES, "smollm2 stripping"])
def test_each_familys_tokenizer_is_read_from_the_stated_release_on(name, tmp_path):
    shape, _, strips = name.partition(" ")
    original = shapes.make(shape)
    original.add_tokens([AddedToken("<|stop|>", rstrip=True, normalized=False)] * bool(strips))
    shapes.save(tmp_path / "source", shape, original)
    shipped = shapes.ship(tmp_path / "source", tmp_path / "out")
    needs, first = shipped.result["needs"], RELEASES.index(releases.oldest(shipped.result["needs"]))
    assert expected_needs(read_tokenizer(shipped.source), shipped.source) == needs
    tried = RELEASES[max(first - 1, 0) : -1]
    assert [release for release in tried if reads_tokenizer(release, shipped)] == [
        *RELEASES[first:-1]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", OLDEST)
def test_it_runs_on_the_stated_release_and_not_on_the_one_before(tiny_llama, tmp_path, kind):
    source, release = with_tokenizer(kind, tiny_llama, tmp_path / "model"), OLDEST[kind]
    built = build(source, tmp_path / "out", f"export.min_runtime={release}")
    assert stated(built) == release
    checks = " ".join(built.manifest["verified"]["checks"])
    assert f"on ExecuTorch {OLDER[release].executorch}'s own wheel" in checks
    if release != "1.0":
        assert not reads_tokenizer(RELEASES[RELEASES.index(release) - 1], built)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_real_model_states_1_1_and_can_be_built_for_1_0(tmp_path):
    default = api.build("smollm2", ["export.min_runtime=1.1"], out=tmp_path / "default")
    assert stated(default) == "1.1" and not reads_tokenizer("1.0", default)
    assert stated(api.build("smollm2", ["export.min_runtime=1.0"], out=tmp_path / "old")) == "1.0"
    shutil.rmtree(tmp_path)


RING = ["export.context_length=256", "export.prefill_chunk=40"]
FILES = {
    "int8 cache": ({}, ["backend.kv_cache_bits=8"]),
    "fp32 cache": ({}, ["backend.kv_cache_bits=32"]),
    "outliers": ({"tie_word_embeddings": True}, ["quant.outlier_columns=32"]),
    "outliers of 4 bits": ({}, ["quant=8da4w", "quant.outlier_columns=32"]),
    "outliers by row": ({}, ["quant=qc4w", "quant.outlier_columns=32"]),
    "fast": ({}, ["quant=fast", "quant.calibration.tokens=256"]),
    "long context": ({}, ["backend.kv_cache_bits=16", "export.context_length=4096"]),
    "external weights": ({}, ["export.external_weights=true"]),
    "shared key heads": ({"num_key_value_heads": 1}, []),
    "window": ({"family": "mistral", "sliding_window": 48}, ["quant=none"]),
    "fp16": ({}, ["export.dtype=fp16", "quant.embedding.bits=4"]),
    "portable": ({}, ["backend=portable", "quant=none"]),
    "traced": (first_tiny("gemma2") | {"attn_logit_softcapping": None}, ["export.link=false"]),
    **{name: (first_tiny(name), RING) for name in FAMILIES},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_runs_on_the_release_that_it_states(tmp_path, name):
    config, overrides = FILES[name]
    tiny.save_model(tmp_path / "model", **config)
    arguments = (tmp_path / "model", tmp_path / "out", *overrides)
    release = stated(build(*arguments, "verify.enabled=false"))
    built = build(*arguments, f"export.min_runtime={release}")
    if release != "1.0":
        with pytest.raises(
            InputError, match=f"(operator|pattern) .* needs ExecuTorch {release}"
        ) as caught:
            api.check(None, [f"source.uri={arguments[0]}", *overrides, "export.min_runtime=1.0"])
        if "operator" not in str(caught.value):  # Qwen's tokenizer, which running a file skips
            return
        before = other_builds.older_release(RELEASES[RELEASES.index(release) - 1])
        with pytest.raises(RuntimeError):
            before.run(model=built.model, data=None, calls=[([5, 6], 0), ([7], 2)], chunk=2)
