"""A flat file's header as bytes, and telling the variants apart, which takes the file's size."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from edgemake.errors import InputError, refuse
from edgemake.formats.flat.layout import RS_4BIT, RS_FLOAT, RS_GROUPS, V0, V1, V2, Header, Variant

_MAGIC = struct.pack("<I", 0x616B3432)
_FIELDS = struct.Struct("<7i")
_VERSIONED = struct.Struct("<4si7iBi")  # magic, version, fields, tied, group size
_FIX = "download, copy or build the file again"


def pack_header(header: Header) -> bytes:
    variant = header.variant
    sizes = (header.dim, header.hidden_dim, header.n_layers, header.n_heads, header.n_kv_heads)
    if variant.version:
        rest = (header.vocab_size, header.seq_len, header.tied, header.group_size)
        packed = _VERSIONED.pack(_MAGIC, variant.version, *sizes, *rest)
        return packed.ljust(variant.header_bytes, b"\0")
    signed_vocab = header.vocab_size if header.tied else -header.vocab_size
    packed = _FIELDS.pack(*sizes, signed_vocab, header.seq_len)
    return packed + struct.pack("<f", header.norm_eps) if variant.runner == "llama2.rs" else packed


def _from_fields(variant: Variant, fields: tuple[int, ...]) -> Header:
    dim, hidden, layers, heads, kv_heads, vocab, positions = fields
    return Header(variant, dim, hidden, layers, heads, kv_heads, abs(vocab), positions, vocab > 0)


def _plausible(h: Header) -> bool:
    return (
        all(0 < n <= 2**24 for n in (h.dim, h.hidden_dim, h.vocab_size, h.seq_len))
        and all(0 < n <= 1024 for n in (h.n_layers, h.n_heads, h.n_kv_heads))
        and h.dim % (2 * h.n_heads) == 0
        and h.n_heads % h.n_kv_heads == 0
    )


def _groups_fit(h: Header) -> bool:
    return h.group_size > 0 and h.dim % h.group_size == 0 and h.hidden_dim % h.group_size == 0


def looks_flat(path: Path) -> bool:
    """Whether the file starts as a flat file does. It may still be damaged."""
    with path.open("rb") as file:
        start = file.read(_FIELDS.size)
    if start.startswith(_MAGIC):
        return True
    return len(start) == _FIELDS.size and _plausible(_from_fields(V0, _FIELDS.unpack(start)))


def read_header(path: Path) -> Header:
    """The header of a file whose size is exactly its layout's. Raises InputError otherwise."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(_VERSIONED.size)
    if not looks_flat(path):
        raise _error(
            path,
            "is not a llama2.c or llama2.rs model",
            "It starts with neither llama2.c's magic number nor the sizes of a model.",
            "give a model .bin; tokenizer.bin and pytorch_model.bin are other formats",
        )
    if len(start) < _VERSIONED.size:
        raise _error(path, f"is truncated: it has {size} bytes, and no weights")
    stated = [_versioned(path, start)] if start.startswith(_MAGIC) else _unversioned(start)
    likeliest = stated[0].variant.runner
    # llama2.rs's exporter writes n_heads for n_kv_heads, and its runner never reads the field.
    grouped = (
        other
        for header in stated
        if header.variant.runner == "llama2.rs" and header.n_kv_heads == header.n_heads
        for other in _other_kv_heads(header)
    )
    for headers in (stated, grouped):
        for header in headers:
            if header.file_bytes() == size:
                return header
    raise _wrong_size(path, size, [h for h in stated if h.variant.runner == likeliest])


def stated_kv_heads(path: Path, header: Header) -> int:
    """The header's own n_kv_heads, which `read_header` corrects where the runner ignores it."""
    if header.variant.version:
        return header.n_kv_heads
    with path.open("rb") as file:
        return _from_fields(V0, _FIELDS.unpack(file.read(_FIELDS.size))).n_kv_heads


def _versioned(path: Path, start: bytes) -> Header:
    _, version, *fields, tied, group = _VERSIONED.unpack(start)
    if version not in (1, 2):
        raise _error(path, f"says it is llama2.c version {version}, but only 1 and 2 have a number")
    header = _from_fields(V1 if version == 1 else V2, tuple(fields))
    if not (_plausible(header) and header.tied):
        raise _error(path, f"has a damaged header: no model has the sizes {tuple(fields)}")
    header = replace(header, tied=bool(tied), group_size=group)
    if version == 1:
        return replace(header, group_size=0)
    if group == 0 and replace(header, variant=V1).file_bytes() == path.stat().st_size:
        raise _error(path, "is mislabelled: it says llama2.c v2, but has the size of a v1 file")
    if not _groups_fit(header):
        raise _error(
            path,
            f"has groups of {group}, which do not divide both dim ({header.dim}) and hidden_dim "
            f"({header.hidden_dim})",
            "runq.c would misread it.",
            "export it again with a group size that divides both",
        )
    return header


def _unversioned(start: bytes) -> list[Header]:
    """Every reading of a header without a magic number, the likeliest first."""
    header = _from_fields(V0, _FIELDS.unpack_from(start))
    (after,) = struct.unpack_from("<f", start, _FIELDS.size)
    eps = float(f"{after:.6g}")
    readings = []
    if not header.tied and 0 < eps < 0.1:
        rust = replace(header, variant=RS_FLOAT, norm_eps=eps)
        packed = (replace(rust, variant=RS_4BIT, group_size=group) for group in RS_GROUPS)
        readings = [rust, *filter(_groups_fit, packed)]
    # After the fields comes llama2.rs's epsilon, a round number, or llama2.c's first weight.
    is_round = eps == float(f"{after:.1g}")
    return [*readings, header] if is_round else [header, *readings]


def _other_kv_heads(header: Header) -> Iterator[Header]:
    for count in range(1, header.n_heads + 1):
        if header.n_heads % count == 0 and count != header.n_kv_heads:
            yield replace(header, n_kv_heads=count)


def _relabelled(header: Header) -> Iterator[tuple[Header, str]]:
    classifier = "a separate classifier" if header.tied else "no separate classifier"
    yield replace(header, tied=not header.tied), classifier
    for other in _other_kv_heads(header):
        yield other, f"n_kv_heads {other.n_kv_heads}, not {header.n_kv_heads}"
    if header.variant.version:
        yield replace(header, variant=V1), "float weights, as in v1"
        for group in (2**n for n in range(11)):
            other = replace(header, variant=V2, group_size=group)
            if _groups_fit(other):
                yield other, f"int8 weights in groups of {group}, as in v2"


def _wrong_size(path: Path, size: int, stated: list[Header]) -> InputError:
    for other, difference in _relabelled(stated[0]):
        if other.file_bytes() == size:
            return _error(
                path,
                f"is mislabelled: its header says {stated[0].variant.name} with "
                f"{stated[0].file_bytes():,} bytes, but it has {size:,}",
                f"That is the exact size of a file with {difference}.",
                "export it again from its checkpoint",
            )
    longer = [header for header in stated if header.file_bytes() > size]
    if not longer:
        expected = max(header.file_bytes() for header in stated)
        return _error(
            path,
            f"is mislabelled or has bytes added: it has {size:,} bytes, but its header "
            f"describes {stated[0].variant.name} with {expected:,}",
        )
    needs = " or ".join(f"{header.file_bytes():,} as {title(header)}" for header in longer)
    return _error(path, f"is truncated: it has {size:,} bytes, but its header needs {needs}")


def title(header: Header) -> str:
    groups = f" in groups of {header.group_size}" if header.group_size else ""
    return header.variant.name + groups


def _error(path: Path, message: str, detail: str | None = None, fix: str = _FIX) -> InputError:
    return refuse(f"{path.name} {message}", fix, detail, where=path)
