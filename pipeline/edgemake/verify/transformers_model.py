"""A checkpoint as transformers loads it, without its matrices in memory and without its code.

transformers reads the config, names the tensors and ties them. In a matrix's place it gets a
stand-in of that shape, and the operation that uses one reads its rows from the file.
"""

import contextlib
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from edgemake.checkpoint.contents import read_shards, union
from edgemake.formats.discover import (
    Files,
    adapter_weights,
    bare,
    own_files,
    role_files,
    weight_names,
)
from edgemake.formats.faults import some
from edgemake.formats.json_file import read_json
from edgemake.formats.stored import Tensor
from edgemake.quant import device
from edgemake.verify.judge_steps import Override, config_name

_WEIGHTS_AT_ONCE = 1 << 22
# Fields that make transformers or PEFT import code, fetch kernels or open other files.
_NOT_GIVEN = re.compile(
    r"_[a-z].*|auto_map(ping)?|.*_implementation|(quantization|fusion|kernel|runtime)_config"
    r"|transformers_weights|megatron_.*|.*_files?|init_lora_weights|(loftq|eva|corda)_config"
)
_FILL_MISSING = "_move_missing_keys_from_meta_to_device"
_METADATA = {"__get__", "__set__", "size", "dim", "numel", "is_floating_point", "requires_grad_"}


class CannotJudgeError(Exception):
    """Why transformers gives no reference for this checkpoint."""


@contextlib.contextmanager
def asking() -> Iterator[None]:
    """transformers is quiet inside, and whatever it raises is a `CannotJudgeError`."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (CannotJudgeError, MemoryError):
        raise
    except Exception as error:  # it raises no narrower class
        said = re.sub(r"/\S*/", "", " ".join(str(error).split()))  # a manifest holds no path
        raise CannotJudgeError(f"it raises {type(error).__name__}: {said[:160]}") from error


def _without_code(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    return {k: _without_code(v) for k, v in document.items() if not _NOT_GIVEN.fullmatch(k)}


def _rope_of(config: Any, override: Override) -> dict[str, Any]:
    ropes: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    own = ropes.get("sliding_attention" if override.local else "full_attention")
    return own or ({} if override.local else ropes)


def read_config(files: Files, overrides: Sequence[Override]) -> Any:
    """With the recipe's `params`. One that transformers has no field for leaves it no judge."""
    name = config_name(files)
    assert name
    document = _without_code(read_json(name, files[name]))
    stated = {each.name: each.value for each in overrides}
    if "model_type" in stated and "text_config" not in document:
        document["model_type"] = stated["model_type"]
    if (kind := document.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise CannotJudgeError(f"{bare(name)} names no model_type that it has")
    known, in_rope = transformers.CONFIG_MAPPING[kind]().get_text_config(), []
    for each in (each for each in overrides if each.name != "model_type"):
        fields = [known.attribute_map.get(spelling, spelling) for spelling in each.spellings]
        if any(field.startswith("rope.") for field in fields):
            in_rope.append(each)
        elif field := next((field for field in fields if field in vars(known)), None):
            own = document.get("text_config", document)
            for spelling in each.spellings:
                own.pop(spelling, None)
            own[field] = each.value
        else:
            raise CannotJudgeError(f"its {known.model_type} has no field for params.{each.name}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(document))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for each in in_rope:
        rope = _rope_of(config.get_text_config(), each)
        key = next(name for name in each.spellings if name.startswith("rope."))[len("rope.") :]
        # A model that does not state this factor may be one that ignores it.
        if not rope or each.value is None or (key == "partial_rotary_factor" and key not in rope):
            raise CannotJudgeError(f"its {known.model_type} has no field for params.{each.name}")
        rope[key] = each.value
    return config


def _read(tensor: Tensor, start: int = 0, stop: int | None = None) -> torch.Tensor:
    rows = tensor.shape[0] if tensor.shape else 1
    values = torch.from_numpy(tensor.read(start, min(stop or rows, rows)))
    return values if tensor.shape else values[0]


def _nothing(shape: Sequence[int]) -> torch.Tensor:
    """It takes no memory, and spoils any result that it enters."""
    return torch.full((1,), torch.nan).expand(*shape)


def _fill_missing(model: Any, names: set[str], *others: Any) -> None:
    """transformers would draw a missing weight at random, and take a whole model's memory."""
    weights = names & {name for name, _ in model.named_parameters()}
    for name in weights - model.all_tied_weights_keys.keys():
        weight = torch.nn.Parameter(_nothing(model.get_parameter(name).shape or (1,)))
        weight._is_hf_initialized = True
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, weight)
    getattr(transformers.PreTrainedModel, _FILL_MISSING)(model, names - weights, *others)


class _Streaming(TorchFunctionMode):
    """While it is entered, an operation on a stand-in gets the stored values."""

    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[int, tuple[torch.Tensor, Tensor]] = {}

    def stand_in(self, tensor: Tensor) -> torch.Tensor:
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            return _read(tensor)
        made = _nothing(tensor.shape)
        self._stored[made.data_ptr()] = made, tensor
        return made

    def _source(self, value: Any) -> Tensor | None:
        found = self._stored.get(value.data_ptr()) if isinstance(value, torch.Tensor) else None
        return found[1] if found and found[0].shape == value.shape else None

    def _real(self, value: torch.Tensor) -> torch.Tensor:
        return _read(source) if (source := self._source(value)) else value

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _METADATA:
            return func(*args, **kwargs or {})
        if func is F.embedding and (table := self._source(args[1])):
            ids, places = args[0].unique(return_inverse=True)
            return torch.cat([_read(table, row, row + 1) for row in ids.tolist()])[places]
        if func is F.linear and (matrix := self._source(args[1])) and not kwargs:
            x, _, bias = (*args, None)[:3]
            step = max(1, _WEIGHTS_AT_ONCE // matrix.shape[1])
            rows = (_read(matrix, at, at + step) for at in range(0, matrix.shape[0], step))
            product = torch.cat([device.linear(x, each) for each in rows], -1)
            return product if bias is None else product.add_(bias)
        if func is torch.Tensor.__getitem__ and (table := self._source(args[0])):
            row, *rest = args[1] if isinstance(args[1], tuple) else (args[1],)
            if type(row) is int and row >= 0:
                return _read(table, row, row + 1)[(0, *rest)]
        args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Loaded:
    """`missing` are the weights that transformers would have drawn at random."""

    model: Any
    missing: Sequence[str]
    streaming: _Streaming

    def run(self, work: Callable[[Any], torch.Tensor]) -> Any:
        """`work` takes the model. Its result comes back as an array."""
        with asking(), torch.no_grad(), self.streaming:
            result = work(self.model)
        if not result.isfinite().all():
            lacks = f"it finds no {some(sorted(self.missing), 2)}"
            raise CannotJudgeError(lacks if self.missing else "its outputs are not finite")
        return result.numpy()

    def output(self, field: str, **inputs: Any) -> Any:
        """One field of what the model returns for these arrays."""
        tensors = {name: torch.as_tensor(array) for name, array in inputs.items()}
        return self.run(lambda model: model(**tensors)[field])


def _add_adapter(model: Any, files: Files, streaming: _Streaming) -> None:
    import peft

    role = "adapter/" if role_files(files, "adapter") else ""
    name = f"{role}adapter_config.json"
    given = weight_names(role_files(files, "adapter")) if role else adapter_weights(files)
    fields = vars(peft.LoraConfig())
    stated = _without_code(read_json(name, files[name])).items()
    config = peft.LoraConfig(**{key: value for key, value in stated if key in fields})
    shards = read_shards({f"adapter/{bare(name)}": files[name] for name in given})
    state = {name: _read(tensor) for name, tensor in union(shards).items()}
    with streaming:
        adapted = peft.PeftModel(model, config, low_cpu_mem_usage=True)  # changes `model`
        found = peft.set_peft_model_state_dict(adapted, state, low_cpu_mem_usage=True)
    if left := found.unexpected_keys:
        raise CannotJudgeError(f"PEFT has no place for the adapter's {some(left, 1)}")


def load_model(files: Files, overrides: Sequence[Override], auto_class: str) -> Loaded:
    """`auto_class` is such as AutoModelForCausalLM. `files` hold an adapter only if it applies."""
    streaming = _Streaming()
    with asking():
        config = read_config(files, overrides)
        mapping = getattr(transformers, auto_class)._model_mapping
        if type(config) not in mapping and "text_config" in config.sub_configs:
            mapping = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = mapping[type(config)]
        if kind.config_class == config.sub_configs.get("text_config"):
            config = config.get_text_config()
        stored = union(read_shards(own_files(files)))
        with mock.patch.object(kind, _FILL_MISSING, _fill_missing):
            model, found = kind.from_pretrained(
                None,
                config=config,
                state_dict={name: streaming.stand_in(tensor) for name, tensor in stored.items()},
                dtype=torch.float32,
                attn_implementation="eager",  # the others leave a soft cap out
                use_kernels=False,
                generation_config=transformers.GenerationConfig(),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if misfits := sorted(name for name, *_ in found["mismatched_keys"]):
            raise CannotJudgeError(f"it expects another shape of {some(misfits, 2)}")
        if any(bare(name) == "adapter_config.json" for name in files):
            _add_adapter(model, files, streaming)
    return Loaded(model.eval(), list(found["missing_keys"]), streaming)


@contextlib.contextmanager
def folder_of(files: Mapping[str, Path]) -> Iterator[str]:
    """The small files under their bare names, for a class that reads only folders."""
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.items():
            target = Path(folder, bare(name))
            if name.endswith(("config.json", "special_tokens_map.json")):
                target.write_text(json.dumps(_without_code(read_json(name, path))))
            else:
                target.symlink_to(path.resolve())
        yield folder


def load_from(files: Files, class_name: str, **options: Any) -> Any:
    """A tokenizer or a processor."""
    with asking(), folder_of(files) as folder:
        return getattr(transformers, class_name).from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, **options
        )
