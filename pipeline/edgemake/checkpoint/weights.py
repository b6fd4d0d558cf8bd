"""A checkpoint's tensors as the graph wants them, whatever form they were saved in."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgemake.checkpoint.assemble import assemble
from edgemake.checkpoint.contents import read_contents
from edgemake.checkpoint.lora import apply_adapter, read_adapter
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.family import Family
from edgemake.families.common.pooled import Pooled
from edgemake.formats.discover import KEPT_IDS, Files
from edgemake.formats.kept_ids import read_kept
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, is_quantized
from edgemake.formats.stored import Tensor
from edgemake.formats.views import Picked
from edgemake.graph.adapted import Adapted
from edgemake.graph.spec import Floats, ModelSpec, Weights


@dataclass(frozen=True)
class CheckpointWeights:
    """`tensors` has every name of `ModelSpec.shapes`."""

    tensors: Mapping[str, Tensor]
    spec: Family

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        tensor = self.tensors[name]
        start, stop, step = rows.indices(tensor.shape[0])
        if step != 1:
            raise ValueError("rows must be consecutive")
        return self.spec.converted(name, tensor.read(start, max(start, stop)))


def merged_tensors(files: Files, spec: Family) -> dict[str, Tensor]:
    """Those of the weights files, in Hugging Face's RoPE order and with any adapter merged."""
    assembly = assemble(files, type(spec))
    tensors = assembly.with_classifier
    if (
        isinstance(spec, Decoder)
        and (spec.stored_rope_order or assembly.stored.scheme.rope_order) == "pairs"
    ):
        tensors = spec.in_halves(tensors)
    if adapter := read_adapter(files, assembly):
        tensors = apply_adapter(tensors, adapter)
    return tensors | ({"classifier": tensors["embedding"]} if spec.tied else {})


def open_weights(files: Files, spec: ModelSpec) -> CheckpointWeights:
    """Lazy weights from a checkpoint's `weight_files`. Reading NaN or infinity is an InputError."""
    assert isinstance(spec, Family)
    tensors = dict(spec.arranged(merged_tensors(files, spec.body)))
    for at, dense in enumerate(spec.dense if isinstance(spec, Pooled) else ()):
        for name, tensor in read_contents(dense.file, files[dense.file]).tensors.items():
            tensors[name.replace("linear", f"dense{at}").removesuffix(".weight")] = tensor
    if KEPT_IDS in files:  # `spec` has the kept tokens, or else all, with the kept ones first
        rows = read_kept(files[KEPT_IDS]).order[: spec.vocab_size]
        larger = spec.with_table(spec.vocab_size + 1, spec.tied).shapes()
        tables = (name for name, shape in spec.shapes().items() if shape != larger[name])
        tensors |= {name: Picked(tensors[name], rows) for name in tables}
    return CheckpointWeights(tensors, spec)


def open_tensors(files: Files, spec: ModelSpec) -> Weights:
    """The quantize stage's output, or the checkpoint itself in a build that quantizes nothing."""
    if FILE_NAME in files and is_quantized(files[FILE_NAME]):
        return QuantizedFile(files[FILE_NAME])
    return open_weights(files, spec.base if isinstance(spec, Adapted) else spec)
