"""Reads a transformers checkpoint, a module's weights, a .pt2 or a .pte. None of it is run."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from edgemake.checkpoint import modules
from edgemake.checkpoint.buildable import writes_text
from edgemake.checkpoint.contents import read_shards, union
from edgemake.errors import InputError, Problem, refuse
from edgemake.formats import picture
from edgemake.formats.arrays import TensorSpec, read_arrays
from edgemake.formats.discover import PREPROCESSORS, Files, bare, own_files, role_files
from edgemake.formats.faults import some
from edgemake.formats.fields import COUNT
from edgemake.formats.json_file import read_json
from edgemake.formats.pte.outline import HEAD_BYTES, Outline, is_program, read_outline
from edgemake.plugins.code import read_code, require_own
from edgemake.recipe.keys import is_url
from edgemake.recipe.schema import Recipe
from edgemake.routes.exported import signature
from edgemake.routes.exported.backbones import with_own_backbone
from edgemake.routes.exported.params import Network
from edgemake.tokenizer.info import TokenizerInfo
from edgemake.tokenizer.whole import read_whole_tokenizer

# Their positions are counted from after the padding token's id.
_SKIP_POSITIONS = re.compile(
    r".*roberta.*|camembert|data2vec-text|esm|ibert|longformer|luke|mpnet|xmod"
)
# They decide nothing that the file computes, or would have transformers fetch code.
_NOT_FOR_EXPORT = re.compile(r"_.*|(attn|experts)_implementation|id2label|label2id|(torch_)?dtype")
ARRAYS = "tensors"  # the TAKES of a task that is given neither text nor a picture
_PROCESSOR_KEYS = {"image_processor_type", "feature_extractor_type"}
_USUAL_LENGTH = 512  # of a model that states no limit


class Task(Protocol):
    """What the route reads of a task."""

    NAME: ClassVar[str]
    ARCHITECTURES: ClassVar[tuple[str, ...]]
    TAKES: ClassVar[str]
    RETURNS: ClassVar[tuple[str, ...] | None]
    LABELLED: ClassVar[bool]
    PAIRS: ClassVar[bool]


@dataclass(frozen=True)
class Source:
    """`settings` are what the task needs. A text's `network.inputs` have the model's own limit."""

    task: Task
    title: str
    network: Network
    weight_files: tuple[str, ...]
    shapes: signature.Shapes
    settings: dict[str, Any] = field(default_factory=dict)
    tokenizer: TokenizerInfo | None = None
    reading: modules.Reading = field(default_factory=modules.Reading)
    outline: Outline | None = None  # of another tool's .pte
    sample_count: int = 0


def _is_program(name: str, path: Path) -> bool:
    """What torch.save wrote under the name of a .pte is read as the checkpoint that it is."""
    if not name.lower().endswith(".pte"):
        return name.lower().endswith(".pt2")
    with path.open("rb") as file:
        return is_program(file.read(HEAD_BYTES))


def program_file(files: Files) -> str | None:
    """The .pt2 or .pte that `source.uri` gave."""
    names = [name for name, path in own_files(files).items() if _is_program(name, path)]
    if names[1:]:
        raise refuse(f"source.uri holds several programs: {some(names)}", "name one of them")
    return names[0] if names else None


def _document(files: Files, *names: str) -> dict[str, Any]:
    found = [n for name in names for n in (f"params/{name}", name) if n in files]
    return read_json(bare(found[0]), files[found[0]]) if found else {}


def _labels(config: Mapping[str, Any], params: Mapping[str, Any]) -> list[str]:
    """transformers leaves the names out of a config whose two labels have none."""
    stated = params.get("labels", config.get("id2label"))
    if isinstance(stated, Mapping):
        stated = [stated.get(str(at), stated.get(at)) for at in range(len(stated))]
    elif stated is None and "model_type" in config:
        stated = [
            f"LABEL_{at}" for at in range(min(COUNT.read(config.get("num_labels")) or 2, 10**5))
        ]
    if not (stated and isinstance(stated, list) and all(type(n) in (str, int) for n in stated)):
        fix = "list their names in params.labels, in the order of the scores; quote yes and no"
        raise InputError(Problem("the model's labels are not known", fix, key="params.labels"))
    return [*map(str, stated)]


def _class_of(config: Mapping[str, Any]) -> str:
    stated = config.get("architectures")
    first = stated[0] if isinstance(stated, list) and stated else None
    if not (isinstance(first, str) and first.isidentifier() and "model_type" in config):
        fix = "name a folder that save_pretrained wrote, or set source.module to the model's code"
        raise refuse("no config.json names the model's type and its class", fix)
    if config.get("auto_map"):
        message = f"{first} is defined by code in the checkpoint (auto_map), which is never run"
        raise refuse(message, "copy that code into the project, and name it in source.module")
    if config.get("quantization_config"):
        raise refuse(f"this {first} is quantized already", "use the float model")
    return first.removeprefix("FSDP")


def _task_for(name: str, takes: str, config: Mapping[str, Any], tasks: Iterable[Task]) -> Task:
    """A head of one label gives a score, and names nothing."""
    plain = next(task for task in tasks if task.RETURNS == ())
    fitting = [t for t in tasks if takes == t.TAKES and name.endswith(t.ARCHITECTURES)]
    is_score = len(config.get("id2label") or ()) == 1
    return min(fitting, key=lambda task: is_score == task.LABELLED, default=plain)


def _cleaned(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not _NOT_FOR_EXPORT.fullmatch(key)}
    kept |= {
        k: _cleaned(v) for k, v in kept.items() if isinstance(v, dict) and k.endswith("config")
    }
    return kept | ({"num_labels": len(config["id2label"])} if config.get("id2label") else {})


def _longest(config: Mapping[str, Any], stated: int | None) -> int:
    positions = COUNT.read(config.get("max_position_embeddings") or config.get("n_positions"))
    if positions and _SKIP_POSITIONS.fullmatch(str(config.get("model_type"))):
        positions -= 2
    return min(filter(None, (positions, stated)), default=_USUAL_LENGTH)


def text_inputs(names: Iterable[str], longest: int) -> tuple[TensorSpec, ...]:
    traced = min(64, max(2, longest // 2))
    return tuple(TensorSpec(name, "int64", (1, traced), (1, 1), (1, longest)) for name in names)


def _for_text(
    source: Source, files: Files, config: Mapping[str, Any], recipe: Recipe, problems: list[Problem]
) -> Source:
    stated, task = modules.read_modules(files, recipe.params), source.task
    settings: dict[str, Any] = {}
    vocabulary = COUNT.read(config.get("vocab_size"))
    tokenizer = read_whole_tokenizer(files, vocabulary or 1 << 31, None, config.get("model_type"))
    problems += tokenizer.problems if vocabulary else ()
    names = ("input_ids", "attention_mask", *["token_type_ids"] * task.PAIRS)
    network = replace(source.network, inputs=text_inputs(names, _longest(config, stated.longest)))
    if task.PAIRS:
        network = replace(network, sigmoid=stated.score == "sigmoid")
        settings = {"score": stated.score}
    elif "last_hidden_state" in network.outputs:
        if network.architecture:  # any other model pools by itself
            network = replace(
                network, pooling=stated.pooled_by(problems), normalize=stated.normalize
            )
            network = replace(network, dense=stated.dense, width=stated.truncate_dim)
        settings = {
            "pooling": network.pooling or "the model",
            "normalize": network.normalize,
            "truncate_dim": network.width,
            "similarity": stated.similarity,
        }
    return replace(
        source,
        network=network,
        weight_files=(*source.weight_files, *(each.file for each in network.dense)),
        settings=source.settings | settings,
        tokenizer=tokenizer,
        reading=stated.reading,
    )


def _for_pictures(
    source: Source, stated: dict[str, Any], size: Any, problems: list[Problem]
) -> Source:
    declared = source.network.inputs
    if declared and "size" not in stated:
        stated = stated | {"size": [*declared[0].shape[-2:]]}
    if source.outline:
        if stated.keys() & {"image_mean", "image_std"}:
            message = (
                "another tool's .pte must normalise a picture itself, from RGB values of 0 to 1"
            )
            raise refuse(message, "remove image_mean and image_std if it does; or set task=tensors")
        stated = stated | {"do_normalize": False}
    how = picture.read_picture_settings(stated, problems, size)
    shape = (1, 3, how.height, how.width)
    inputs = (TensorSpec("pixel_values", "float32", shape, shape, shape),)
    network = replace(source.network, inputs=inputs, mean=how.mean, std=how.std, bgr=how.bgr)
    return replace(source, network=network, settings=source.settings | {"picture": asdict(how)})


def _own_params(task: Task) -> set[str]:
    """Of a recipe's `params`. The others are the config's, or the arguments of `source.module`."""
    by_input = {"image": picture.PARAMS, "text": modules.PARAMS}
    return {*by_input.get(task.TAKES, ()), *["labels", "problem_type"] * task.LABELLED}


def read_source(
    recipe: Recipe,
    files: Files,
    root: Path,
    task: Task | None,
    tasks: list[Task],
    problems: list[Problem],
) -> Source:
    """`root` is the project's. `problems` gets the warnings, and errors are raised."""
    module, program, params = recipe.source.module, program_file(files), recipe.params
    config, processor = _document(files, "config.json"), _document(files, *PREPROCESSORS)
    if isinstance(processor.get("image_processor"), dict):
        processor = processor["image_processor"]
    sample_files = role_files(files, "inputs")
    npz = next((name for name in sample_files if name.lower().endswith(".npz")), None)
    arrays = read_arrays(files[npz], bare(npz)) if npz else {}
    if module and program:
        message = f"source.module has no effect, as {program} is a whole program"
        raise InputError(Problem(message, "remove it", key="source.module"))
    name = "" if module or program else _class_of(config | params)
    sees = "image_size" in config or processor.keys() & {"size", "image_processor_type"}
    hears = "sampling_rate" in processor or "conv_dim" in config
    takes = ARRAYS if hears or not name else "image" if sees else "text"
    if not task and name and takes == "text" and modules.pools(files, params):
        task = next(each for each in tasks if each.RETURNS == ("last_hidden_state",))
    if (not task and writes_text(name)) or (task and task.RETURNS is None):
        message = f"{name or 'this model'} writes text, and only a family builds such a model"
        fix = "remove export.route" if recipe.export.route == "exported" else "set task=tensors"
        raise InputError(Problem(message, fix, key="export.route"))
    task = task or _task_for(name, takes, config, tasks)
    returns = task.RETURNS or ()
    if name and task.TAKES not in (takes, ARRAYS):
        message = f"task is {task.NAME}, but {name} takes no {task.TAKES}"
        raise InputError(Problem(message, "remove task, or set it to tensors", key="task"))
    others = {key: value for key, value in params.items() if key not in _own_params(task)}
    if unknown := [key for key in others if not module and (program or key not in config)]:
        known = some(sorted(_own_params(task)), 9) or "none"
        fix = f"remove it; this model takes {known}{', and the fields of its config' * bool(name)}"
        key = f"params.{unknown[0]}"
        raise InputError(Problem(f"{key} is no parameter of this model", fix, key=key))

    if program and program.lower().endswith(".pte"):
        outline = read_outline(files[program])
        network = Network(signature.of_pte(program, outline, [*arrays]))
        source = Source(task, "another tool's .pte", network, (program,), {}, outline=outline)
    elif program:
        if is_url(recipe.source.uri or ""):
            message = f"{program} can run code, and is not inside the project"
            raise InputError(
                Problem(message, f"if you trust it, copy it into {root}", key="source.uri")
            )
        require_own(files[program], root, "source.uri")
        inputs, shapes = signature.of_pt2(program, files[program])
        source = Source(task, program, Network(inputs, outputs=returns), (program,), shapes)
    else:
        shards, config = read_shards(own_files(files)), config | (others if name else {})
        problems += [note for shard in shards.values() for note in shard.notes]
        own = _cleaned(with_own_backbone(config)) if name else others
        network = Network((), name, config=json.dumps(own), outputs=returns)
        if module:
            path, _, builder = module.rpartition(":")
            if not (path and builder.isidentifier()):
                fix = "name a file and a function in it, as in models/net.py:build"
                message = f"source.module is {Path(module).name}, which is not FILE.py:NAME"
                raise InputError(Problem(message, fix, key="source.module"))
            code = read_code(root / path, root, "source.module")
            network = replace(network, code=code, builder=builder)
            name = f"{code.name}:{builder}"
        shapes = {key: tensor.shape for key, tensor in union(shards).items()}
        source = Source(task, name, network, tuple(shards), shapes)

    declared = source.network.inputs
    if task.LABELLED:
        kind = params.get("problem_type", config.get("problem_type"))
        source = replace(source, settings={"labels": _labels(config, params), "problem_type": kind})
    if task.TAKES == "text":
        source = _for_text(source, files, config, recipe, problems)
    elif task.TAKES == "image":
        stated = processor | {key: params[key] for key in picture.PARAMS if key in params}
        if name and not module and processor and not processor.keys() & _PROCESSOR_KEYS:
            stated["image_processor_type"] = picture.processor_of(str(config["model_type"]))
        source = _for_pictures(source, stated, config.get("image_size"), problems)
    elif declared or arrays:
        inputs = (*signature.bounded(declared, arrays, problems),) or signature.of_samples(arrays)
        source = replace(source, network=replace(source.network, inputs=inputs))
    else:
        why = (
            "" if module or recipe.task else f"no task is made for {name}, so it runs on tensors; "
        )
        fix = "set source.inputs to an .npz with real samples for each argument of forward"
        detail = "A task such as image-classification prepares the inputs itself: set it in task."
        raise InputError(Problem(f"{why}its inputs are not known", fix, detail, "source.inputs"))
    if declared and task.TAKES != ARRAYS:
        source = _held_to(source, declared)
    if sample_files and not npz and task.TAKES != "image":
        message = f"source.inputs holds no .npz, and {task.NAME} takes no pictures"
        raise InputError(Problem(message, "save the samples with numpy.savez", key="source.inputs"))
    return replace(source, sample_count=len(next(iter(arrays.values()), sample_files)))


def _held_to(source: Source, declared: tuple[TensorSpec, ...]) -> Source:
    """A text's limit becomes the program's, whose inputs must be those that the task gives."""
    wanted = source.network.inputs
    if source.tokenizer and declared[0].most:
        longest = declared[0].shape[-1] if source.outline else declared[0].most[-1]
        wanted = text_inputs((x.name for x in wanted), min(longest, wanted[0].most[-1]))
    if len(declared) != len(wanted) or not all(
        has.dtype == needs.dtype and has.takes(needs.least) and has.takes(needs.most)
        for has, needs in zip(declared, wanted, strict=True)
    ):
        has, needs = (", ".join(map(str, each)) for each in (declared, wanted))
        message = f"the program takes {has}, and {source.task.NAME} gives it {needs}"
        raise InputError(Problem(message, "export it for those, or set task=tensors", key="task"))
    return replace(source, network=replace(source.network, inputs=wanted))
