"""The steps from a source without a family to its file."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from edgemake.backends.openvino import instruction_sets
from edgemake.backends.protocol import Estimate
from edgemake.backends.qnn.chips import find_chip
from edgemake.engine.scheduler import Engine
from edgemake.engine.step import Stage, Step
from edgemake.formats.discover import bare, role_files
from edgemake.formats.picture import PictureSettings
from edgemake.linker.one_call import LABELS, TASK
from edgemake.quant.schemes import SCHEMES
from edgemake.recipe.schema import BackendOptions
from edgemake.recipe.schema.accelerators import QnnOptions
from edgemake.routes.exported.params import Calibrate, Lower, Network, Quantize
from edgemake.routes.exported.reference import FileOpener, ProgramOpener
from edgemake.routes.protocol import Checked, Program, Reference, output_of
from edgemake.tokenizer.whole import ship_step

if TYPE_CHECKING:
    from edgemake.routes.exported.model import ExportedModel

_HERE = "edgemake.routes.exported"
_EXPORT = Stage("export", f"{_HERE}.export:run", wide=True)
_LOAD = Stage("load", f"{_HERE}.network:try_out", wide=True)
_CALIBRATION = Stage("calibration", f"{_HERE}.samples:run", light=True)
_QUANTIZE = Stage("quantize", f"{_HERE}.quantize:run", wide=True)
_LOWER = Stage("lower", f"{_HERE}.lower:run")
_COPY = Stage("copy", f"{_HERE}.report:copy", ("executorch",), light=True)
_REPORT = Stage("verify-build", f"{_HERE}.report:describe", light=True)
_UNRUN = Stage("verify", f"{_HERE}.report:unrun", light=True)

_LIBRARIES = {"coreml": ("coremltools",), "openvino": ("openvino",), "qnn": ("onnxruntime-qnn",)}
_RUN_HERE = {"xnnpack", "portable", "openvino", "qnn"}
_DELEGATES_HERE = {"XnnpackBackend", "OpenvinoBackend", "QnnBackend"}
# Relative error that the NPU's arithmetic may cause, beyond what PyTorch's rounding shows.
_QNN_PRECISION = 2e-2
_PROGRAM_BYTES = 8_000  # at least, beside the weights
TORCH_BYTES = 500 << 20


def is_static(scheme: str) -> bool:
    return SCHEMES[scheme].activations.startswith("static")


@dataclass(frozen=True, kw_only=True)
class ExportedChecked(Checked):
    model: "ExportedModel"
    network: Network  # with the recipe's shapes

    @property
    def settings(self) -> dict[str, Any]:
        source = self.model.source
        origin = {"architecture": source.title, "built_by_edgemake": not source.outline}
        return origin | {"inputs": [asdict(each) for each in self.network.inputs]} | source.settings

    @property
    def runs_here(self) -> bool:
        if outline := self.model.source.outline:
            return _DELEGATES_HERE.issuperset(outline.backends)
        return self.composed.recipe.backend.name in _RUN_HERE

    @property
    def estimate(self) -> Estimate:
        """Leaves out the rules, and the activations: only the lowering shows those."""
        name_of_scheme = self.composed.recipe.quant.scheme
        scheme, size = SCHEMES[name_of_scheme], self.model.float_bytes
        for name, shape in self.model.source.shapes.items():
            is_narrow = scheme.bits == 4 and len(shape) == 2 and "embed" not in name
            # Only calibrated ranges suit a convolution that is 1D, or that has a filter a channel.
            stays = (len(shape) == 3 or shape[1:2] == (1,)) and not is_static(name_of_scheme)
            if scheme.bits and len(shape) > 1 and not stays:
                size -= int(math.prod(shape) * (3.44 if is_narrow else 3))
        return Estimate(size + _PROGRAM_BYTES, size + _PROGRAM_BYTES)

    def memory_bytes(self, file_bytes: int, runtime: Mapping[str, Any]) -> int:
        return file_bytes + int(runtime["planned_memory_bytes"])

    def trial(self) -> None:
        """Only running the project's module shows whether its weights and inputs fit."""
        if self.network.code:
            memory = TORCH_BYTES + 2 * self.model.float_bytes
            step = Step(_LOAD, self.network, {"weights": self.model.weights}, memory=memory)
            with Engine(self.model.store, workers=1) as engine:
                output_of(engine.run([step]), step)

    def _tokenizer(self) -> Step | None:
        source, files = self.model.source, self.model.fetched.files
        if not source.tokenizer:
            return None
        longest, reading = self.composed.recipe.export.context_length, source.reading
        return ship_step(source.tokenizer, files, longest, reading.lower_case, reading.prompts)

    def _constants(self) -> dict[str, Any]:
        recipe, source = self.composed.recipe, self.model.source
        own = {TASK: self.model.task, LABELS: source.settings.get("labels")}
        own["get_max_seq_len"] = source.tokenizer and recipe.export.context_length
        return {name: value for name, value in own.items() if value} | recipe.metadata.extra

    def _calibration(self) -> Step:
        model, picture = self.model, self.model.source.settings.get("picture")
        given = {
            bare(name): model.fetched.files[name] for name in role_files(model.paths, "inputs")
        }
        params = Calibrate(self.network.inputs, picture and PictureSettings(**picture))
        return Step(_CALIBRATION, params, {"inputs": given})

    def _quantized(self, exported: Step, chip: str | None) -> Step:
        recipe = self.composed.recipe
        quant, reads = recipe.quant, {"program": exported}
        if quant.scheme == "none" and quant.embedding.bits not in (4, 8):
            return exported
        reads |= {"samples": self._calibration()} if is_static(quant.scheme) else {}
        widths = quant.scheme, quant.method, quant.group_size, quant.embedding, quant.rules
        params = Quantize(
            self.network.inputs,
            *widths,
            recipe.backend.name,
            chip if is_static(quant.scheme) else None,
        )
        return Step(_QUANTIZE, params, reads, memory=exported.memory, disk=self.estimate.file_bytes)

    def _lowered(self, program: Step, backend: BackendOptions) -> Step:
        recipe, size = self.composed.recipe, self.estimate.file_bytes
        is_local = backend.name == "openvino"
        params = Lower(
            self.network.inputs,
            backend,
            recipe.export.dtype,
            recipe.quant.scheme != "none",
            self._constants(),
            len(self.model.source.settings.get("labels", ())) * (len(self.network.outputs) == 1),
            instruction_sets() if is_local else (),
        )
        stage = replace(_LOWER, libraries=_LIBRARIES.get(backend.name, ()), local=is_local)
        return Step(stage, params, {"program": program}, memory=TORCH_BYTES + 4 * size, disk=size)

    def plan(self, engine: Engine | None) -> Program:
        model, quant, backend = self.model, self.composed.recipe.quant, self.composed.recipe.backend
        size, chip, steps = model.float_bytes, None, {}
        if isinstance(backend, QnnOptions):
            backend = replace(backend, soc=(chip := str(find_chip(backend.soc))))
        if reference := model.float_reference(0):
            weights, memory = {"weights": model.weights}, TORCH_BYTES + 3 * size // 2
            exported = Step(_EXPORT, self.network, weights, memory=memory, disk=size)
            program = self._quantized(exported, chip)
            link, steps = self._lowered(program, backend), {"export": exported}
            if program is not exported:
                rounds = SCHEMES[quant.scheme].activations != "float"
                rounded = ProgramOpener(rounds=True) if rounds else None
                reference = Reference(ProgramOpener(rounds=False), program, memory, rounded)
                steps["quantize"] = program
        else:
            link = Step(_COPY, None, {"program": model.weights}, disk=size)
            title = "a run of the same file in another process"
            reference = Reference(FileOpener(), link, TORCH_BYTES + 2 * size, title=title)
        constants = self._constants() if steps else {}
        return Program(
            link=link,
            tokenizer=self._tokenizer(),
            reference=reference,
            constants=constants,
            kernels=repr((self.network, model.source.shapes or model.weights, quant, backend)),
            precision=_QNN_PRECISION if chip else 0.0,
            unrun=None if self.runs_here else Step(_UNRUN, constants, {"model": link}),
            checks={"verify-build": Step(_REPORT, None, {"model": link, **steps})},
            calibration=self._calibration() if is_static(quant.scheme) else None,
        )
