"""A checkpoint's tensors as the decoder wants them, whatever form they were saved in."""

from collections.abc import Mapping
from dataclasses import dataclass

from edgemake.checkpoint import media
from edgemake.checkpoint.assemble import assemble
from edgemake.checkpoint.encoder import as_built, read_tensors
from edgemake.checkpoint.lora import apply_adapter, read_adapter
from edgemake.checkpoint.views import PairsToHalves
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import Encoder
from edgemake.families.common.media import Media
from edgemake.families.common.pooled import PooledDecoder
from edgemake.formats.discover import Files
from edgemake.formats.quantized_file import FILE_NAME, QuantizedFile, is_quantized
from edgemake.formats.stored import Tensor
from edgemake.graph.adapted import Adapted
from edgemake.graph.spec import Floats, ModelSpec, Weights

_TURNED = (".q", ".k", ".q.bias", ".k.bias", ".q_norm", ".k_norm")


@dataclass(frozen=True)
class CheckpointWeights:
    """`tensors` has every name of `ModelSpec.shapes`."""

    tensors: Mapping[str, Tensor]
    spec: Decoder | Encoder | Media

    def read(self, name: str, rows: slice = slice(None)) -> Floats:
        tensor = self.tensors[name]
        start, stop, step = rows.indices(tensor.shape[0])
        if step != 1:
            raise ValueError("rows must be consecutive")
        return self.spec.converted(name, tensor.read(start, max(start, stop)))


def open_weights(files: Files, spec: ModelSpec) -> CheckpointWeights:
    """Lazy weights from a checkpoint's `weight_files`. Reading NaN or infinity is an InputError."""
    if isinstance(spec, Encoder):
        return CheckpointWeights(as_built(read_tensors(files, type(spec), [])[0], spec), spec)
    if isinstance(spec, Media):
        own = media.read_tensors(files, type(spec))[0] | media.computed_tensors(spec)
        if spec.TEXT_FAMILY:
            own |= open_weights(files, vars(spec)["decoder"]).tensors
        return CheckpointWeights(own, spec)
    spec = spec.decoder if isinstance(spec, PooledDecoder) else spec
    assert isinstance(spec, Decoder)
    assembly = assemble(files, type(spec))
    tensors = {"classifier": assembly.tensors["embedding"], **assembly.tensors}
    if spec.rope and (spec.stored_rope_order or assembly.scheme.rope_order) == "pairs":
        for name, tensor in assembly.tensors.items():
            if name.endswith(_TURNED):
                tensors[name] = PairsToHalves(tensor, spec.head_dim, spec.rope.dim)
    if adapter := read_adapter(files, assembly):
        tensors = apply_adapter(tensors, adapter)
    if spec.tied:
        tensors["classifier"] = tensors["embedding"]
    return CheckpointWeights(tensors, spec)


def open_tensors(files: Files, spec: ModelSpec) -> Weights:
    """The quantize stage's output, or the checkpoint itself in a build that quantizes nothing."""
    if FILE_NAME in files and is_quantized(files[FILE_NAME]):
        return QuantizedFile(files[FILE_NAME])
    return open_weights(files, spec.base if isinstance(spec, Adapted) else spec)
