"""The head and the tail are compiled for a vocabulary of a few dozen tokens, and grown as they
are linked. So the largest tables of a model never pass through the compiler."""

from dataclasses import dataclass

from edgemake.formats.pte.program import Blob, Tree
from edgemake.formats.pte.xnn_graph import data_references, read_graph, tensor_of, write_graph


@dataclass(frozen=True)
class Growth:
    """`small` must be a number that occurs in the part for no other reason."""

    small: int
    real: int

    def extents(self, sizes: list[int]) -> list[int]:
        return [self.real if size == self.small else size for size in sizes]

    def scaled(self, size: int) -> int:
        return size // self.small * self.real

    def grow_method(self, method: Tree) -> None:
        for value in method["values"]:
            fields = value["val"]
            if value["val_type"] == "Tensor":
                fields["sizes"] = self.extents(fields["sizes"])
            elif value["val_type"] == "Int" and fields["int_val"] == self.small:
                fields["int_val"] = self.real

    def grow_delegate(self, blob: Blob) -> Blob:
        graph = read_graph(blob.read())
        for value in graph["xvalues"]:
            tensor, quantization = tensor_of(value), value["xvalue_union"].get("quant_params", {})
            if self.small not in tensor["dims"]:
                continue
            tensor["dims"] = self.extents(tensor["dims"])
            if "num_scales" in quantization:
                quantization["num_scales"] = self.scaled(quantization["num_scales"])
            for owner, field in data_references(value):
                data = graph["constant_data"][owner[field]]
                data["size"] = self.scaled(data["size"])
        return Blob.of(write_graph(graph))
