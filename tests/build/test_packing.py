"""Properties of rounding, packing and memory planning."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from edgemake.formats.flat.layout import V0, Header
from edgemake.formats.pte import wheel
from edgemake.formats.quantized import pack4, unpack4
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, QuantizedWriter
from edgemake.graph.layout import Format
from edgemake.linker.memory import Buffer, place
from edgemake.quant.rounding import bf16_bits, round_rows
from edgemake.runtime.bin_runner import pattern

FORMATS = st.sampled_from(
    [Format(4, 32, "bf16"), Format(4, 64, "fp16"), Format(8), Format(4, 32, affine=True)]
)
SEEDS = st.integers(0, 2**32 - 1)


def matrix(seed, rows=12, columns=128):
    random = np.random.default_rng(seed)
    values = random.standard_t(4, (rows, columns)) * 10.0 ** random.integers(-3, 2)
    values[0] = 0
    return values.astype(np.float32)


@given(SEEDS)
def test_nibbles_round_trip_with_the_even_column_low(seed):
    q = np.random.default_rng(seed).integers(-8, 8, (3, 10)).astype(np.int8)
    packed = pack4(q, 8)
    np.testing.assert_array_equal(packed, (q[:, ::2] + 8) + 16 * (q[:, 1::2].astype(int) + 8))
    np.testing.assert_array_equal(unpack4(packed, 8), q)


@given(SEEDS)
def test_bf16_rounding_is_torchs(seed):
    values = matrix(seed)
    expected = torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    np.testing.assert_array_equal(bf16_bits(values), expected)


@given(SEEDS, FORMATS, st.sampled_from(["rtn", "mse"]))
def test_rounding_is_in_range_and_the_same_for_any_split(seed, form, method):
    values = matrix(seed)
    whole, top = round_rows(values, form, method), round_rows(values[:5], form, method)
    assert form.limits[0] <= whole.q.min() and whole.q.max() <= form.limits[1]
    assert (whole.scale > 0).all()
    np.testing.assert_array_equal(whole.dequantize()[:5], top.dequantize())
    assert np.abs(whole.dequantize() - values).max() <= 0.25 * np.abs(values).max()


@given(SEEDS)
def test_the_scale_search_beats_plain_rounding(seed):
    values, form = matrix(seed), Format(4, 32, "bf16")
    plain, searched = (
        np.square(round_rows(values, form, method).dequantize() - values).sum()
        for method in ("rtn", "mse")
    )
    assert searched < plain


@pytest.mark.parametrize("form", [Format(4, 32, "bf16"), Format(8), Format(4, 32, affine=True)])
def test_the_quantized_file_is_safetensors_and_reads_back(tmp_path, form):
    spec = pattern(Header(V0, 32, 64, 1, 2, 1, 10, seq_len=8, tied=False))
    layout = {name: form for name, shape in spec.shapes().items() if len(shape) == 2}
    written = {}
    with QuantizedWriter(tmp_path, spec, layout) as writer:
        for seed, (name, shape) in enumerate(spec.shapes().items()):
            value = (
                round_rows(matrix(seed, *shape), form, "rtn")
                if name in layout
                else matrix(seed, 2, 32)[1]
            )
            writer.write(name, value)
            written[name] = value.dequantize() if name in layout else value
    file = QuantizedFile(tmp_path / FILE_NAME)
    for name, value in written.items():
        np.testing.assert_array_equal(file.read(name, slice(2, 7)), value[2:7])
    np.testing.assert_array_equal(load_file(tmp_path / FILE_NAME)["norm"], written["norm"])


@given(
    st.lists(st.tuples(st.integers(1, 2**33), st.booleans(), st.integers(0, 9), st.integers(0, 3)))
)
def test_buffers_that_live_together_never_overlap(requests):
    buffers = [
        Buffer(size, state, [({}, 0), ({}, size - 1)], first, first + span)
        for size, state, first, span in requests
    ]
    total = place(buffers)
    places = [
        [user["memory_offset_low"] + (user["memory_offset_high"] << 32) for user, _ in b.users]
        for b in buffers
    ]
    starts = [start for start, _ in places]
    for i, a in enumerate(buffers):
        assert places[i][1] == starts[i] + a.size - 1  # a view of its last byte
        assert starts[i] + a.size <= total
        for j, b in enumerate(buffers[:i]):
            if a.persistent or b.persistent or (a.first <= b.last and b.first <= a.last):
                assert starts[i] + a.size <= starts[j] or starts[j] + b.size <= starts[i]


@pytest.mark.parametrize("name", [name for name in vars(wheel) if name.isupper()])
def test_the_private_files_of_executorch_are_where_we_expect(name):
    assert wheel.wheel_file(getattr(wheel, name)).is_file()
