"""expected.json: an input and what the model makes of it, for an app's own test.

The outputs are those of the file's weights in PyTorch, which processors compute alike to about six
digits. Only so few and such coarse numbers are kept that the text is the same on all of them. The
runtime's own outputs would not do: rounding its activations turns the sixth digit into the second.
"""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgemake.errors import InputError
from edgemake.graph.spec import DECODER, Floats
from edgemake.runtime.methods import Arrays, Batch, recorded
from edgemake.tasks.common.model import LoadedModel, Request
from edgemake.tasks.common.usage import DOCUMENT, QUESTION

_HERE = Path(__file__).parent
_PICTURE, _CLIP = _HERE / "shapes" / "1.png", _HERE / "clips" / "1.ogg"
_ABOUT_A_PICTURE = "What is in this picture?"
_TOLERANCE = 1 / 4  # of the outputs' typical size
_STEPS = 3  # of rounding, in the tolerance
_NUMBERS, _TOKENS = 16, 10
# A user's own samples may be private. Every lookup takes a 0, and a mask must have a 1.
_FLOATS, _INTEGERS = [0.5, -0.25, 1.0, 0.0, -0.75, 0.25, -0.5], [1, 1, 0]


def is_sure(logits: Floats) -> bool:
    """Whether the likeliest token stays so if every logit moves by the tolerance."""
    values = np.sort(logits.ravel())
    return len(values) < 2 or bool(values[-1] - values[-2] > 2 * _TOLERANCE * values.std())


def _data_url(kind: str, path: Path) -> str:
    return f"data:{kind};base64,{b64encode(path.read_bytes()).decode()}"


def _asked(model: LoadedModel, system: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """A value for each input that the task takes: as `run` takes it, and as JSON."""
    takes, given, shown = model.setup.task.OPTIONS, dict[str, Any](), dict[str, Any]()
    if "prompt" in takes:
        given["prompt"] = _ABOUT_A_PICTURE if "images" in takes else QUESTION
    if system is not None:
        given["system"] = system
    if "documents" in takes:
        given["documents"] = [DOCUMENT]
    if "images" in takes:
        given["images"], shown["images"] = [_PICTURE], [_data_url("image/png", _PICTURE)]
    if "audio" in takes:
        given["audio"], shown["audio"] = _CLIP, _data_url("audio/ogg", _CLIP)
    for spec in model.settings["inputs"] if "inputs" in takes else ():
        values = _FLOATS if "float" in spec["dtype"] else _INTEGERS
        array = np.resize(np.array(values, spec["dtype"]), (1, *spec["shape"]))
        described = {"dtype": spec["dtype"], "shape": spec["shape"], "repeat": values}
        given.setdefault("inputs", {})[spec["name"]] = array
        shown.setdefault("inputs", {})[spec["name"]] = described
    return given, given | shown


def _numbers(output: Any, usual: float) -> dict[str, Any]:
    values = output.astype(np.float64).ravel()
    size = max(usual, np.sqrt(np.square(values).mean()))
    step = float(f"{size * _TOLERANCE / _STEPS or 1e-6:.0e}")
    rounded = [float(f"{round(each / step) * step:.6g}") for each in values[:_NUMBERS].tolist()]
    return {"output": rounded, "tolerance": float(f"{_STEPS * step:.6g}")}


def case_of(model: LoadedModel, system: str | None, usual: float) -> dict[str, Any] | None:
    """`model` calls the reference. None if it cannot take the input, as in a short context.

    `usual` is the size of the outputs for other inputs. Rounding moves a small output just as far,
    such as the logits of a classifier that is unsure.
    """
    setup, made, written = model.setup, list[tuple[Arrays, Arrays]](), 0

    def watched(method: str, calls: Sequence[Arrays]) -> list[Arrays]:
        """Ends a text at the first token that rounding could change."""
        nonlocal written
        made.extend(zip(calls, outputs := model.methods(method, calls), strict=True))
        if method != DECODER or not setup.eos_ids:
            return outputs
        logits, is_one = outputs[0][0], calls[0][0].shape[1] == 1
        if written < _TOKENS and is_sure(logits[logits > setup.task.RULED_OUT]):
            written += is_one
            return outputs
        written = _TOKENS if is_one else written  # a prompt's pieces give logits too
        return [[(np.arange(logits.size) == setup.eos_ids[0]).astype(np.float32)]]

    given, shown = _asked(model, system)
    try:
        done = setup.task.run(LoadedModel(setup, watched, model.files), Request(**given))
    except (InputError, ValueError, IndexError, RuntimeError):  # a user's model may refuse it
        return None
    (inputs, (output, *_)), case = made[0], {"input": shown}
    ids = inputs[0][0].tolist() if setup.task.TAKES == "text" else getattr(done, "prompt_ids", ())
    if hasattr(done, "text"):
        return case | ({"ids": ids} if ids else {}) | {"text": done.text}
    if not (output.size and np.isfinite(output).all()):
        return None
    found, (*_, second, best) = _numbers(output, usual), [-np.inf, *np.sort(output.ravel())[-2:]]
    if hasattr(done, "label") and best - second > 2 * found["tolerance"]:
        found["label"] = done.label
    return case | ({"ids": ids} if ids else {}) | found


def misses(case: Mapping[str, Any] | None, model: LoadedModel) -> list[str]:
    """A warning if the numbers of the file that `model` calls are not within the tolerance."""
    if not (case and "output" in case):
        return []
    setup, log, request = model.setup, list[Batch](), Request(**_asked(model, None)[0])
    setup.task.run(LoadedModel(setup, recorded(model.methods, log), model.files), request)
    _, _, outputs = log[0]
    error = np.abs(outputs[0][0].astype(np.float64).ravel()[:_NUMBERS] - case["output"]).max()
    said = "the file's own output is outside the tolerance in expected.json"
    return [] if error <= case["tolerance"] else [f"{said}; use a scheme with more bits"]
