"""The float model in PyTorch, as the file will compute it: tensors in, and tensors out."""

import inspect
import json
import re
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgemake.checkpoint.contents import read_shards, union
from edgemake.engine.step import Job
from edgemake.errors import EdgemakeError, InputError, Problem, refuse
from edgemake.families.common.naming import unwrap
from edgemake.formats.arrays import TensorSpec
from edgemake.formats.discover import Files
from edgemake.formats.faults import some
from edgemake.formats.stored import FLOAT_DTYPES, Stored
from edgemake.plugins.code import blaming
from edgemake.routes.exported.backbones import own_name
from edgemake.routes.exported.params import Network

_ONE_MODEL = "check that the weights were saved from this model, with these settings"
_NOT_THE_MODELS = ("torch", "torchao", "executorch", "coremltools", "openvino", "sympy")
_BEFORE_THE_HEAD = {"last_hidden_state", "pooler_output"}
_ACTIVATIONS = {None: nn.Identity, "exact_gelu": nn.GELU, "tanh": nn.Tanh, "relu": nn.ReLU}
_ACTIVATIONS |= {"sigmoid": nn.Sigmoid, "silu": nn.SiLU}
_UNNAMED = re.compile(r"arr_\d+|input_ids|attention_mask|token_type_ids")  # not by the user


class Wrapper(nn.Module):
    """`model`, between what the file does to its inputs and to its results."""

    def __init__(self, model: nn.Module, network: Network, dense: nn.Module) -> None:
        super().__init__()
        self.model, self.network, self.dense = model, network, dense
        self.mean, self.std = (torch.tensor(x).view(-1, 1, 1) for x in (network.mean, network.std))
        self.output_names: list[str] = []  # after a call that returns a whole dict, its keys

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        network, given = self.network, list(inputs)
        if network.mean:
            given[0] = (given[0] - self.mean) * (1 / self.std)
            given[0] = given[0].flip(1) if network.bgr else given[0]
        elif network.padded:
            blank = torch.zeros(network.inputs[0].most, dtype=torch.int64)
            given = [blank.slice_scatter(x, 1, 0, x.shape[1]) for x in given]
        elif network.code:  # which may write into its arguments
            given = [x.clone() for x in given]
        result = self._call({each.name: x for each, x in zip(network.inputs, given, strict=True)})
        if isinstance(result, Mapping):
            if not network.outputs:
                self.output_names = [str(key) for key in result for _ in _leaves(result[key])]
            result = [_field(result, name) for name in network.outputs] or [*result.values()]
        outputs = _leaves(result)
        if not outputs or not all(isinstance(x, Tensor) for x in outputs):
            raise refuse("forward returns something other than tensors", "return only tensors")
        if network.pooling:
            row = self.dense(_pooled(outputs[0], given[1], network.pooling))
            row = nn.functional.normalize(row) if network.normalize else row
            outputs = [row[:, : network.width]]
        if network.padded and outputs[0].dim() == 3:  # a row for each token
            outputs = [x.index_select(1, torch.arange(inputs[0].shape[1])) for x in outputs]
        return tuple((x.sigmoid() if network.sigmoid else x).contiguous() for x in outputs)

    def _call(self, named: dict[str, Tensor]) -> Any:
        model, network, given = self.model, self.network, [*named.values()]
        if not (network.architecture or network.code):
            arguments, keywords = model._in_spec.unflatten(given)
            return model(*arguments, **keywords)
        takes = inspect.signature(model.forward).parameters
        if network.architecture and [*named][:2] == ["input_ids", "attention_mask"]:
            # A decoder's classifier finds the text's end by this id, and not by the mask.
            if (pad := getattr(model.config, "pad_token_id", None)) is not None:
                named["input_ids"] = given[0].masked_fill(given[1] == 0, pad)
            return model(**{name: x for name, x in named.items() if name in takes})
        if "pooler_output" in network.outputs and hasattr(model, "get_text_features"):  # CLIP
            return model.get_image_features(**named)
        if named.keys() <= takes.keys():
            return model(**named)
        if given[1:] and network.code and not all(map(_UNNAMED.fullmatch, named)):
            message = f"the inputs are {', '.join(named)}, but forward takes {', '.join(takes)}"
            raise refuse(message, "name each array of source.inputs after its argument")
        return model(*given)


def _leaves(result: Any) -> list[Any]:
    return [x for x in torch.utils._pytree.tree_leaves(result) if x is not None]


def _field(result: Mapping[str, Any], name: str) -> Any:
    if name == "pooler_output":  # one vector for a picture, whatever the model calls it
        vector = result.get("image_embeds", result.get(name))
        return _field(result, "last_hidden_state")[:, 0] if vector is None else vector.flatten(1)
    if name not in result:
        message = f"the model returns {', '.join(result)}, and its task needs {name}"
        raise InputError(Problem(message, "set task to the model's own, or to tensors", key="task"))
    return result[name]


def _pooled(states: Tensor, mask: Tensor, how: str) -> Tensor:
    kept = mask.unsqueeze(-1).float()
    if how == "mean":
        return (states * kept).sum(1) / kept.sum(1).clamp(min=1e-9)
    if how == "max":
        return states.masked_fill(kept == 0, -1e9).amax(1)
    if how == "lasttoken":
        return states[0].index_select(0, (mask[0] * mask[0].cumsum(0)).argmax(0, keepdim=True))
    return states[:, 0]


def _state_dict(files: Files) -> dict[str, Tensor]:
    """Through edgemake's readers, which run no pickle. Floats become float32."""
    state = {}
    for name, tensor in union(read_shards(files)).items():
        if not isinstance(tensor, Stored):
            values = torch.from_numpy(tensor.read(0, tensor.shape[0]))
        elif tensor.dtype == "BF16":
            values = torch.from_numpy(tensor.raw().view(np.int16)).view(torch.bfloat16).float()
        elif tensor.dtype.startswith("F8"):
            message = f"the weights are already quantized: {name} is {tensor.dtype}"
            raise refuse(message, "use the float model, and let edgemake quantize that")
        else:
            values = torch.from_numpy(tensor.raw())
            values = values.float() if tensor.dtype in FLOAT_DTYPES else values
        if values.isnan().any():
            raise refuse(f"{name} holds NaN", "use an earlier checkpoint of the training")
        state[name] = values.view(tensor.shape)
    return state


def _misfit(missing: list[str], reshaped: list[str], spare: list[str]) -> None:
    faults = {"they lack": missing, "the shapes differ of": reshaped, "it has no place for": spare}
    if said := [f"{what} {some(sorted(names))}" for what, names in faults.items() if names]:
        message = f"the weights do not fit the model: {'; '.join(said)}"
        raise InputError(Problem(message, _ONE_MODEL, key="source.uri"))


def example(given: TensorSpec, shape: Sequence[int]) -> Tensor:
    """Values to trace and to compare with. Any table has a row 0, and a mask hides nothing."""
    dtype = getattr(torch, given.dtype)
    if dtype.is_floating_point:
        return torch.rand(*shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return torch.full(tuple(shape), "mask" in given.name, dtype=dtype)


def _from_transformers(network: Network, files: Files, notes: list[str]) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stated = json.loads(network.config)
    name, version = stated.pop("model_type"), transformers.__version__
    if name not in transformers.CONFIG_MAPPING or not hasattr(transformers, network.architecture):
        message = f"transformers {version} has no {network.architecture} of type {name}"
        raise refuse(message, "upgrade transformers, or define the model in source.module")
    with explained(f"transformers cannot load {network.architecture}", _ONE_MODEL):
        config, state = transformers.AutoConfig.for_model(name, **stated), _state_dict(files)
        kind = getattr(transformers, network.architecture)
        if "For" in network.architecture and _BEFORE_THE_HEAD & {*network.outputs}:
            kind = transformers.MODEL_MAPPING[type(config)]
        if (stated.get("backbone_config") or {}).get("model_type") == "resnet":
            state = {own_name(key): tensor for key, tensor in state.items()}
        model, loaded = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            # A config can name code on the hub for these. The plain attention is also the fastest.
            attn_implementation="eager",
            experts_implementation="eager",
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    missing = [*loaded["missing_keys"]]
    if missing and all(key.startswith("pooler.") for key in missing):  # a classifier's backbone
        model.pooler, missing = None, []
    # Some serve only in training. As NaN, the others show in the result that `load` asks for.
    own = model.state_dict()
    model.lacking = [key for key in missing if key in own and own[key].is_floating_point()]
    for key in model.lacking:
        own[key].fill_(torch.nan)
    _misfit([*{*missing} - {*model.lacking}], [key for key, *_ in loaded["mismatched_keys"]], [])
    if spare := sorted(k for k in loaded["unexpected_keys"] if "num_batches_tracked" not in k):
        notes.append(f"{kind.__name__} has no use for {some(spare)}")
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    return model


def _from_code(network: Network, files: Files) -> nn.Module:
    assert network.code
    build, key = network.code.member(network.builder, "source.module"), "source.module"
    arguments, name = json.loads(network.config), f"{network.code.name}:{network.builder}"
    try:
        inspect.signature(build).bind(**arguments)
    except TypeError as error:
        fix = "name a function or a class, and give its arguments in params"
        raise InputError(Problem(f"{name} cannot be called: {error}", fix, key=key)) from None
    with blaming():
        model = build(**arguments)
    if not isinstance(model, nn.Module):
        message = f"{name} returns a {type(model).__name__}, not a torch.nn.Module"
        raise InputError(Problem(message, "return the model that the weights load into", key=key))
    own, state = model.float().state_dict(), _state_dict(files)
    if not state.keys() <= own.keys():
        state = {unwrap(key): tensor for key, tensor in state.items()}
    filled = {
        own[key].data_ptr() for key in own.keys() & state.keys()
    }  # tied weights are saved once
    _misfit(
        [key for key in own.keys() - state.keys() if own[key].data_ptr() not in filled],
        [key for key in own.keys() & state.keys() if own[key].shape != state[key].shape],
        [*state.keys() - own.keys()],
    )
    model.load_state_dict(state, strict=False)
    return model


def load(network: Network, files: Files, notes: list[str]) -> Wrapper:
    """In eval mode. Every weight is the checkpoint's; those that are not used are in `notes`."""
    torch.manual_seed(0)  # for a buffer that is drawn, and not saved
    files, dense = dict(files), nn.Sequential()
    for each in network.dense:
        state = _state_dict({"model.safetensors": files.pop(each.file)})
        dense.append(nn.Linear(each.columns, each.rows, each.bias))
        dense[-1].load_state_dict({key.removeprefix("linear."): x for key, x in state.items()})
        dense.append(_ACTIVATIONS[each.activation]())
    if network.architecture:
        model = _from_transformers(network, files, notes).eval()
    elif network.code:
        model = _from_code(network, files).eval()
    else:
        ((name, path),) = files.items()
        fix = f"save it with torch.export.save, in PyTorch {torch.__version__} or older"
        with explained(f"{name} cannot be loaded", fix), path.open("rb") as file:
            model = torch.export.load(file).module(check_guards=False)
    wrapper = Wrapper(model.requires_grad_(False), network, dense.requires_grad_(False))
    if network.architecture and model.lacking:
        with explained("the model fails on its inputs", "check source.inputs", wrapper):
            results = wrapper(*(example(x, x.shape) for x in network.inputs))
        _misfit(model.lacking * any(x.isnan().any() for x in results), [], [])
    return wrapper


def load_and_call(network: Network, files: Files, notes: list[str]) -> Wrapper:
    """As `load`, once the model has taken inputs of the recipe's shapes."""
    model = load(network, files, notes)
    with torch.no_grad(), explained("the model fails on its inputs", "check source.inputs", model):
        model(*(example(x, x.shape) for x in network.inputs))
    return model


def try_out(job: Job[Network]) -> dict[str, Any]:
    load_and_call(job.params, job.files["weights"], [])
    return {}


def is_the_models(file: str) -> bool:
    """Whether a frame in `file` is the model's code, and not that of the tools around it."""
    path, library = Path(file), Path(sysconfig.get_path("stdlib"))
    tools = [Path(torch.__file__).parent.with_name(name) for name in _NOT_THE_MODELS]
    tools += [Path(__file__).parents[1], *[library] * ("site-packages" not in path.parts)]
    return path.suffix == ".py" and not any(map(path.is_relative_to, tools))


@contextmanager
def explained(what: str, fix: str, model: nn.Module | None = None) -> Iterator[None]:
    """Turn what PyTorch raises into an error that names the module and the line of its code."""
    try:
        yield
    except (EdgemakeError, MemoryError, OSError):
        raise
    except (Exception, SystemExit) as error:
        inner = model.model if isinstance(model, Wrapper) else nn.Module()
        names = {id(module): name for name, module in inner.named_modules()}
        inside, where, lines = "", None, []
        for frame, line in traceback.walk_tb(error.__traceback__):
            if name := names.get(id(module := frame.f_locals.get("self"))):
                inside = f" in {name} ({type(module).__name__})"
            if is_the_models(file := frame.f_code.co_filename):
                where, lines = f"{file}:{line}", [traceback.FrameSummary(file, line, "").line or ""]
        cause = error.__cause__ if type(error) is Exception and error.__cause__ else error
        said = " ".join(str(cause).strip().split("\n\n")[0].split())[:400]
        detail = "\n".join([*lines, f"{type(cause).__name__}: {said}"])
        raise InputError(Problem(f"{what}{inside}", fix, detail, where=where)) from error
