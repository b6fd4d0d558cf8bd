"""Where a linked program's bytes go. Equal bytes are stored once, whoever reads them."""

from collections.abc import Container
from pathlib import Path

from edgemake.formats.pte.program import Blob, Tree, align, write_data_file, write_program


class _Area:
    """The data that follows a flatbuffer, and the table of its segments."""

    def __init__(self) -> None:
        self.blobs: dict[int, Blob] = {}
        self.segments: list[Tree] = []
        self.end = 0
        self._offsets: dict[str, int] = {}
        self._indices: dict[tuple[int, int], int] = {}

    def add(self, blob: Blob) -> int:
        if not blob.size:
            return 0
        if blob.digest not in self._offsets:
            offset = self._offsets[blob.digest] = align(self.end)
            self.blobs[offset], self.end = blob, offset + blob.size
        return self._offsets[blob.digest]

    def span(self, offset: int, size: int) -> int:
        if (offset, size) not in self._indices:
            self._indices[offset, size] = len(self.segments)
            self.segments.append({"offset": offset, "size": size})
        return self._indices[offset, size]

    def segment(self, blob: Blob) -> int:
        return self.span(self.add(blob), blob.size)

    def table(self, tensors: list[tuple[Tree, Blob]]) -> Tree:
        """One segment holding these tensors, which are pointed at their places in it."""
        indices: dict[int, int] = {}
        for tensor, blob in tensors:
            tensor["data_buffer_idx"] = indices.setdefault(self.add(blob), len(indices) + 1)
        return {"segment_index": self.span(0, self.end), "offsets": [0, *indices]}


def _key(tensor: Tree, blob: Blob) -> str:
    return "_".join(map(str, (blob.digest, tensor["scalar_type"], *tensor["sizes"])))


class Data:
    """Collects a program's data, then lays it out and writes the file.

    A delegate's segment may lie inside the constant segment. That is how an embedding lookup and
    a delegated classifier read one copy of a tied table.
    """

    def __init__(self) -> None:
        self.constants: list[tuple[Tree, Blob]] = []
        self.initial_states: list[tuple[Tree, Blob]] = []
        self.delegates: list[tuple[Tree, Blob]] = []
        self.named: dict[str, Blob] = {}

    def write(
        self, path: Path, methods: list[Tree], external: bool, shared: Container[str] | None = None
    ) -> None:
        """With `shared`, the keys of a .ptd that exists, only the other data is written."""
        area = _Area()
        tree: Tree = {"version": 0, "execution_plan": methods}
        if shared is None:
            shared = self._write_external(path.with_suffix(".ptd")) if external else ()
        inside = []
        for tensor, blob in self.constants:
            if (key := _key(tensor, blob)) in shared:
                tensor["data_buffer_idx"] = 0
                tensor["extra_tensor_info"] = {"fully_qualified_name": key, "location": "EXTERNAL"}
            else:
                inside.append((tensor, blob))
        tree["constant_segment"] = area.table(inside)
        if self.initial_states:
            tree["mutable_data_segments"] = [area.table(self.initial_states)]
        for delegate, blob in self.delegates:
            delegate["processed"] = {"location": "SEGMENT", "index": area.segment(blob)}
        tree["named_data"] = [
            {"key": key, "segment_index": area.segment(blob)}
            for key, blob in self.named.items()
            if key not in shared
        ]
        tree |= {"segments": area.segments, "constant_buffer": [], "backend_delegate_data": []}
        write_program(path, tree, area.blobs)

    def _write_external(self, path: Path) -> Container[str]:
        area = _Area()
        entries: dict[str, Tree] = {
            key: {"key": key, "segment_index": area.segment(blob)}
            for key, blob in self.named.items()
        }
        for tensor, blob in self.constants:
            layout = {name: tensor[name] for name in ("scalar_type", "sizes", "dim_order")}
            key = _key(tensor, blob)
            entries[key] = {
                "key": key,
                "segment_index": area.segment(blob),
                "tensor_layout": layout,
            }
        tree = {"version": 0, "segments": area.segments, "named_data": list(entries.values())}
        write_data_file(path, tree, area.blobs)
        return entries
