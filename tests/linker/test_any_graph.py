"""The linker takes any graph: odd shapes, several methods, and state that parts share."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from edgemake.backends.cpu import linking
from edgemake.backends.cpu.compile_stage import compile_part
from edgemake.backends.cpu.params import Settings
from edgemake.engine.step import Job
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.pooled import Pooled
from edgemake.formats.pte.program import Blob
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, QuantizedWriter
from edgemake.graph.builder import Builder
from edgemake.graph.ops import Weight
from edgemake.graph.rope import Rope
from edgemake.interpreter.operations import Interpreter
from edgemake.interpreter.reference import Reader, ReferenceRunner, logits, run_part
from edgemake.linker.assembly import Assembly, Value
from edgemake.linker.contract import constant_methods
from edgemake.linker.link import Instance, Method, link
from edgemake.linker.stage import link_model
from edgemake.linker.target import Target
from edgemake.quant.gradients import tail_gradient
from edgemake.recipe.schema import Export
from edgemake.runtime.native import load_program
from edgemake.runtime.open import open_runner
from logits import largest_error


def linked(spec, export, options, folder):
    """A float file of random weights, and those weights."""
    random = np.random.default_rng(0)
    with QuantizedWriter(folder, spec, {}) as writer:
        for name, shape in spec.shapes().items():
            writer.write(name, random.normal(len(shape) == 1, shape[-1] ** -0.5, shape))

    def compiled(params, label):
        (out := folder / f"part{len(list(folder.iterdir()))}").mkdir()
        return {"part.json": out / "part.json"}, compile_part(Job(params, {}, {}, out, print))

    target = Target(spec, "none", {}, export, None, None, (), {}, None)
    constants = constant_methods(target, fused_attention=options.xnnpack, rings=True)
    params, parts = linking(target, options, compiled, constants)
    files = {name: part[0] for name, part in parts.items()} | {
        "tensors": {FILE_NAME: folder / FILE_NAME}
    }
    link_model(Job(params, files, {name: part[1] for name, part in parts.items()}, folder, print))
    return folder / "model.pte", QuantizedFile(folder / FILE_NAME)


ODD = st.sampled_from([1, 2, 3, 5, 37])


@settings(max_examples=16)
@given(
    sizes=st.tuples(ODD, ODD, ODD),
    heads=st.tuples(st.sampled_from([1, 2, 3]), st.sampled_from([1, 3]), st.sampled_from([2, 6])),
    windows=st.lists(st.sampled_from([None, 1, 3, 5]), min_size=1, max_size=2),
    lengths=st.tuples(st.sampled_from([2, 3, 37]), st.sampled_from([1, 2, 3, 37])),
    kind=st.sampled_from([(True, True), (True, False), (False, False)]),
    logits=st.sampled_from(["last", "all"]),
)
@example((37, 37, 37), (1, 3, 6), [None], (3, 3), (True, True), "all")
@example((3, 3, 3), (3, 3, 2), [3], (37, 3), (True, True), "last")
@example((37, 5, 37), (2, 3, 6), [None], (2, 2), (True, True), "last")
def test_a_file_of_odd_shapes_computes_what_the_interpreter_does(
    tmp_path_factory, sizes, heads, windows, lengths, kind, logits
):
    (groups, sharing, width), context, chunk = heads, lengths[0], min(lengths)
    spec = Decoder(
        **dict(zip(("dim", "hidden_dim", "vocab_size"), sizes, strict=True)),
        n_layers=len(windows),
        n_heads=groups * sharing,
        n_kv_heads=groups,
        head_dim=width,
        norm_eps=1e-2,
        rope=Rope(100.0, width),
        windows=tuple(windows),
    )
    export = Export(context_length=context, prefill_chunk=chunk, logits=logits)
    options = Settings(kind[0], "fp32", context, chunk, decode_path=kind[1])
    path, weights = linked(spec, export, options, tmp_path_factory.mktemp("odd"))
    texts = np.random.default_rng(1).integers(0, spec.vocab_size, (2, context)).tolist()
    expected = [ReferenceRunner(spec, weights, context).feed(t, 0, every=True) for t in texts]
    runner = open_runner(path)
    assert runner.rewinds == all(not window or window + chunk >= context for window in windows)
    assert largest_error(runner, expected, texts) < 1e-3


class Biased(Decoder):
    """LayerNorms without a bias, on the stream and on each head, and an LM head with one."""

    def norm(self, x, name):
        return x.layer_norm(name, self.norm_eps, bias=False)

    def classify(self, h):
        return h.linear("classifier", self.vocab_size, bias=True)


BIASED = Biased(
    **{"dim": 8, "hidden_dim": 12, "vocab_size": 11, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1},
    **{"head_dim": 4, "norm_eps": 1e-2, "rope": Rope(100.0, 4), "qk_norm": True},
)


@pytest.mark.parametrize("xnnpack", [True, False])
def test_a_layer_norm_needs_no_bias_and_an_lm_head_may_have_one(tmp_path, xnnpack):
    assert [name for name in BIASED.weights if name.endswith(".bias")] == ["classifier.bias"]
    options = Settings(xnnpack, "fp32", 9, 9, decode_path=xnnpack)
    path, weights = linked(BIASED, Export(context_length=9), options, tmp_path)
    texts = [list(range(9))]
    expected = [ReferenceRunner(BIASED, weights, 9).feed(texts[0], 0, every=True)]
    assert largest_error(open_runner(path), expected, texts) < 1e-3


def test_calibration_sees_the_lm_heads_bias(tmp_path):
    _, weights = linked(BIASED, Export(context_length=9), Settings(True, "fp32", 9, 9), tmp_path)
    x = torch.randn(1, 9, BIASED.dim, generator=torch.Generator().manual_seed(0))
    p = logits(BIASED, weights, x)[0].softmax(-1)
    variance = tail_gradient(BIASED, weights, x)[2]
    assert variance.numpy() == pytest.approx((p * (1 - p)).mean(0).numpy(), rel=0.05)


@dataclass(frozen=True, kw_only=True)
class Near(Pooled):
    """Fewer key heads than query heads, a window on both sides, and a bias by distance."""

    def build(self):
        b = Builder()
        b.output("x", b.input("tokens").lookup("embedding", self.vocab_size, self.dim))
        b.output("padding", b.input("attention_mask").apply("padding", shape=(1,)))
        yield b.part()
        x, table = (b := Builder()).input("x", self.dim), Weight("distances", (7, 4), "constant")
        q, k, v = (x.linear(n, rows).heads(2) for n, rows in (("q", 8), ("k", 4), ("v", 4)))
        mask, how = b.input("padding", 1), {"value": 0.7, "window": 6, "weights": (table,)}
        b.output("x", q.apply("full_attention", k, v, mask, **how).flat().apply("relu"))
        yield b.part("layers.0.")
        yield self.last_part()


@pytest.mark.parametrize("xnnpack", [True, False])
def test_attention_to_near_tokens_follows_its_definition(tmp_path, xnnpack):
    spec, options = Near(dim=8, n_layers=1, vocab_size=30), Settings(xnnpack, "fp32", 24, 24)
    path, weights = linked(spec, Export(context_length=24), options, tmp_path)
    for real, padded in ((1, 0), (11, 0), (11, 13)):
        x, table = weights.read("embedding")[:real], weights.read("layers.0.distances")
        q, k, v = ((x @ weights.read(f"layers.0.{n}").T).reshape(real, -1, 2) for n in "qkv")
        mixed = np.zeros_like(q)
        for i, head in np.ndindex(real, 4):
            seen = np.arange(max(0, i - 5), min(real, i + 6))
            scores = 0.7 * k[seen, head // 2] @ q[i, head] + table[(seen - i).clip(-3, 3) + 3, head]
            mixed[i, head] = np.exp(scores) @ v[seen, head // 2] / np.exp(scores).sum()
        expected, ids = mixed.clip(0).mean(0).ravel(), torch.arange(real + padded)[None]
        values = {"tokens": ids, "attention_mask": (ids < real).long()}
        (got,) = load_program(path).forward([each.numpy() for each in values.values()])
        for part in spec.parts:
            values |= run_part(part, Interpreter(Reader(weights)), values)
        for found in (np.from_dlpack(got), values["result"].numpy()):
            assert found.ravel() == pytest.approx(expected, abs=1e-5)


def test_methods_store_their_common_weights_once(tmp_path):
    weights = np.arange(50_000, dtype=np.float32)

    def method(operator, *more):
        a = Assembly()
        table = Value("FLOAT", weights.shape, Blob.stand_in("table", weights.nbytes))
        y = a.tensor_of(operator, (table, a.input("FLOAT", 1), *more), "FLOAT", len(weights))
        part = Instance(a.program([y]), ("x",), ("y",), {"table": Blob.of(weights.tobytes())})
        return Method([part], ("x",), ("y",))

    path = tmp_path / "two.pte"
    link(path, {"shift": method("aten::add.out", 1), "scale": method("aten::mul.out")}, {})
    module, x = load_program(path), [np.float32([2])]
    assert np.from_dlpack(module.run_method("shift", x)[0]) == pytest.approx(weights + 2)
    assert np.from_dlpack(module.run_method("scale", x)[0]) == pytest.approx(weights * 2)
    assert path.stat().st_size < 1.1 * weights.nbytes
