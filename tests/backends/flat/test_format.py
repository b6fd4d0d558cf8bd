"""The writer, the reader and the header, without a build."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgemake.errors import InputError
from edgemake.formats.flat.header import looks_flat, pack_header, read_header
from edgemake.formats.flat.layout import RS_4BIT, RS_FLOAT, V0, V1, V2, Header
from edgemake.formats.flat.reader import FlatFile
from edgemake.formats.flat.writer import write_flat
from edgemake.formats.quantized import Quantized
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, QuantizedWriter
from edgemake.graph.layout import Format
from edgemake.inspection.flat_file import describe, inspect_flat
from edgemake.runtime.bin_runner import pattern

SIZES = (64, 128, 2, 4, 2, 48, 16)
HEADERS = [
    Header(V0, *SIZES, tied=True),
    Header(V0, *SIZES),
    Header(V1, *SIZES),
    Header(V2, *SIZES, tied=True, group_size=16),
    Header(RS_FLOAT, *SIZES, norm_eps=1e-6),
    Header(RS_4BIT, *SIZES, group_size=32),
]
V0_TIED, V0_UNTIED, V1_UNTIED, V2_TIED, RUST, RUST_4BIT = HEADERS


def write_random(folder, header, seed=0, theta=10000.0):
    random, spec, variant = np.random.default_rng(seed), pattern(header), header.variant
    affine = variant is RS_4BIT
    form = Format(4 if affine else 8, header.group_size, affine=affine)
    values = {}
    for name, shape in spec.shapes().items():
        values[name] = random.normal(size=shape).astype(np.float32)
        if name.rpartition(".")[2] in variant.encoded:
            q = random.integers(*form.limits, shape, np.int8, endpoint=True)
            scale = values[name][:, :: header.group_size]
            zero = random.integers(16, size=scale.shape, dtype=np.uint8)
            group = random.permutation(shape[1]).astype(np.int32) // header.group_size
            values[name] = Quantized(q, scale, zero, group) if affine else Quantized(q, scale)
    if header.tied:
        values["classifier"] = values["embedding"]
    layout = {name: form for name, value in values.items() if isinstance(value, Quantized)}
    with QuantizedWriter(folder, spec, layout) as writer:
        for name, value in values.items():
            writer.write(name, value)
    tensors = QuantizedFile(folder / FILE_NAME)
    write_flat(folder / "model.bin", header, tensors, theta, threads=2)
    return folder / "model.bin", tensors


@st.composite
def headers(draw):
    base = draw(st.sampled_from(HEADERS))
    kv_heads, repeats = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3]))
    return replace(
        base,
        dim=32 * kv_heads * repeats,
        hidden_dim=32 * draw(st.integers(1, 3)),
        n_layers=draw(st.integers(1, 2)),
        n_heads=kv_heads * repeats,
        n_kv_heads=kv_heads,
        vocab_size=draw(st.integers(1, 50)),
        seq_len=draw(st.integers(2, 9)),
    )


@settings(max_examples=30)
@given(headers(), st.integers(0, 99), st.integers(0, 40), st.integers(0, 40))
def test_any_rows_of_any_variant_read_back_exactly(tmp_path_factory, header, seed, first, count):
    path, tensors = write_random(tmp_path_factory.mktemp("flat"), header, seed)
    file = FlatFile(path)
    assert file.header == header
    for name, shape in pattern(header).shapes().items():
        for rows in (slice(None), slice(first % shape[0], first % shape[0] + count + 1)):
            np.testing.assert_array_equal(file.read(name, rows), tensors.read(name, rows))


@pytest.mark.parametrize("base", [V0_TIED, V2_TIED, RUST_4BIT], ids=lambda h: h.variant.name)
def test_matrices_written_in_several_pieces_read_back(tmp_path, base):
    header = replace(base, dim=1056, n_heads=88, n_kv_heads=2, n_layers=1, hidden_dim=32)
    assert len(header.row_chunks((header.dim, header.dim))) > 1
    path, tensors = write_random(tmp_path, header)
    np.testing.assert_array_equal(FlatFile(path).read("layers.0.q"), tensors.read("layers.0.q"))


def test_sizes_are_those_of_published_files():
    assert Header(V0, 288, 768, 6, 6, 6, 32000, 256, tied=True).file_bytes() == 60_816_028  # 15M
    assert Header(V0, 768, 2048, 12, 12, 12, 32000, 1024, tied=True).file_bytes() == 438_381_596


def test_headers_are_the_bytes_that_the_runners_read():
    assert pack_header(V0_TIED) == struct.pack("<7i", *SIZES)
    assert pack_header(RUST) == struct.pack("<7if", 64, 128, 2, 4, 2, -48, 16, 1e-6)
    v2 = b"24ka" + struct.pack("<8i", 2, *SIZES) + b"\x01" + struct.pack("<i", 16)
    assert pack_header(V2_TIED) == v2 + bytes(256 - len(v2))


@pytest.mark.parametrize("header", HEADERS, ids=lambda h: h.variant.name)
@pytest.mark.parametrize("keep", [-1, -4000, 300, 30])
def test_a_truncated_file_is_named_as_such(tmp_path, header, keep):
    path, _ = write_random(tmp_path, header)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"model\.bin is truncated"):
        read_header(path)


@pytest.mark.parametrize(
    ("header", "label", "cause"),
    [
        (V0_TIED, replace(V0_TIED, n_kv_heads=4), "n_kv_heads 2, not 4"),
        (V0_UNTIED, V0_TIED, "a separate classifier"),
        (V0_TIED, V0_UNTIED, "no separate classifier"),
        (V2_TIED, replace(V2_TIED, group_size=32), "groups of 16"),
        (V2_TIED, replace(V2_TIED, variant=V1), "as in v2"),
        (V1_UNTIED, replace(V1_UNTIED, variant=V2), "size of a v1 file"),
    ],
)
def test_a_mislabelled_file_is_told_what_it_really_is(tmp_path, header, label, cause):
    path, _ = write_random(tmp_path, header)
    with path.open("r+b") as file:
        file.write(pack_header(label))
    with pytest.raises(InputError, match=f"(?s)is mislabelled.*{cause}"):
        read_header(path)


@settings(max_examples=200)
@given(st.sampled_from(HEADERS), st.integers(0, 40), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_a_message_or_fits_the_size(tmp_path_factory, header, at, damage):
    data = bytearray(pack_header(header).ljust(header.file_bytes(), b"\0"))
    data[at : at + len(damage)] = damage
    path = tmp_path_factory.getbasetemp() / "damaged.bin"
    path.write_bytes(data)
    try:
        assert read_header(path).file_bytes() == len(data)
    except InputError as error:
        assert "damaged.bin" in error.problems[0].message


@pytest.mark.parametrize("start", [b"", b"PK\x03\x04" + bytes(60), b"\x80\x02" * 30, b"text " * 20])
def test_other_files_are_not_taken_for_models(tmp_path, start):
    (path := tmp_path / "other.bin").write_bytes(start)
    assert not looks_flat(path)
    with pytest.raises(InputError, match=r"is not a llama2\.c or llama2\.rs model"):
        read_header(path)


@pytest.mark.parametrize("header", [RUST, RUST_4BIT], ids=lambda h: h.variant.name)
def test_the_size_corrects_the_kv_heads_that_the_rust_exporter_writes(tmp_path, header):
    path, _ = write_random(tmp_path, header)
    with path.open("r+b") as file:
        file.write(pack_header(replace(header, n_kv_heads=header.n_heads)))
    assert read_header(path) == header
    assert "says n_kv_heads is 4, but its size says 2" in inspect_flat(path).problems[0].message


def test_inspect_gives_the_settings_and_the_theta_that_a_file_needs(tmp_path):
    path, _ = write_random(tmp_path, RUST_4BIT, theta=500000.0)
    report = inspect_flat(path)
    assert sum(report.bytes_by_kind.values()) == report.file_bytes == path.stat().st_size
    assert "theta 500000" in report.problems[0].message
    assert "--features 7B,quantized,group_32, after setting DIM = 64" in describe(report)
