"""A compiled part holds stand-ins for its weights. A slot says which tensor replaces each."""

import hashlib
import math
from typing import Any

from edgemake.formats.pte.program import Blob
from edgemake.graph.layout import Format
from edgemake.graph.ops import Weight
from edgemake.linker.assembly import TYPES, Assembly, Value
from edgemake.linker.encodings import WIDTHS

_FLOAT = 6  # ScalarType::Float, as an argument


class Slots(dict[str, Any]):
    """By a stand-in's digest: the key, the shape and the encoding that `encode` takes."""

    def blob(self, key: str, shape: tuple[int, ...], encoding: str) -> Blob:
        digest = hashlib.sha256(f"{key} {encoding}".encode()).hexdigest()
        self[digest] = {"tensor": key, "shape": shape, "encoding": encoding}
        return Blob.stand_in(digest, math.prod(shape) * WIDTHS.get(encoding.split()[0], 1))

    def floats(self, key: str, shape: tuple[int, ...], dtype: str) -> Value:
        return Value(TYPES[dtype], shape, self.blob(key, shape, dtype))

    def lookup(
        self, a: Assembly, table: Weight, form: Format | None, dtype: str, ids: Value
    ) -> Value:
        """Rows of a table: in `dtype` if it is float, and in fp32 if it is quantized."""
        (rows, columns), name = table.shape, table.name
        if form is None:
            arguments = (self.floats(name, table.shape, dtype), ids, -1, False, False)
            return a.tensor_of("aten::embedding.out", arguments, TYPES[dtype], *ids.shape, columns)
        # The 4-bit kernel has the even column in the high nibble.
        kernel, kind, encoding = (
            ("4bit", "BYTE", "nibbles swapped") if form.bits == 4 else ("byte", "CHAR", "bytes")
        )
        shape = (rows, columns * form.bits // 8)
        integers = Value(kind, shape, self.blob(f"{name}:q", shape, encoding))
        scale = self.floats(f"{name}:scale", (rows, form.groups(columns)), form.scale_dtype)
        operator = f"quantized_decomposed::embedding_{kernel}.dtype_out"
        quantized = (integers, scale, None, *form.limits, ids, _FLOAT)
        return a.tensor_of(operator, quantized, "FLOAT", *ids.shape, columns)
