"""Which files of a repository or folder a build needs, and what part each plays in a file set.

A file set is {name: path}: the checkpoint's files by name, and the files of `source.params`,
`source.tokenizer` and `source.adapter` as "params/NAME", "tokenizer/NAME" and "adapter/NAME".
Those of `source.adapters` are "adapters/ADAPTER/NAME", and those of `source.inputs` "inputs/NAME".
Names only choose among files. What a file is follows from its content.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

Files = Mapping[str, Path]

CONFIGS = ("config.json", "params.json")
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer.bin", "vocab.json", "vocab.txt")
TEMPLATE_FOLDER, TOOL_TEMPLATE = "additional_chat_templates", "tool_use.jinja"
KEPT_IDS = "kept_token_ids.json"  # of a vocabulary that was cut
TOKENIZER_EXTRAS = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    KEPT_IDS,
)
BESIDE_ADAPTER = (*TOKENIZERS, *TOKENIZER_EXTRAS, "generation_config.json")
_NETWORKS = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")  # in older files' names
SENTENCE_FILES = (
    *("modules.json", "config_sentence_transformers.json"),
    *(f"sentence_{name}_config.json" for name in _NETWORKS),
)
POOLING_FOLDER, POOLING = "1_Pooling", "pooling_config.json"  # its config.json, in a file set
# Those of a Dense module keep their folder's name in a file set. One form of its weights is taken.
DENSE_FOLDER = r"[0-9]+_Dense"
DENSE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")
_SIDE_FILES = (
    *PREPROCESSORS,
    *SENTENCE_FILES,
    POOLING,
    *CONFIGS,
    *BESIDE_ADAPTER,
    "adapter_config.json",
    "quantize_config.json",
    "quant_config.json",
)
# The first that is there is taken: torchtune writes the last, in its own names, beside another.
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_ROLES = ("params/", "tokenizer/", "adapter/", "adapters/", "inputs/")
_SHARD = r"(-\d+-of-\d+)?"
# Repositories often hold one model in several forms. The first form that is there is taken.
_WEIGHTS = (
    rf"model{_SHARD}\.safetensors|model\.safetensors\.index\.json",
    rf"pytorch_model{_SHARD}\.bin|pytorch_model\.bin\.index\.json",
    r"(?!adapter_model).*\.safetensors(\.index\.json)?",
    r"consolidated(\.\d+)?\.pth?",
    r"(?!adapter_model).*\.(pth?|bin|ckpt)(\.index\.json)?",
    r".*\.distcp|\.metadata",
    *map(re.escape, _ADAPTERS),
    r".*\.pt2",
    r".*\.pte",
    r".*\.(gguf|onnx)",  # refused, but by what they are
)
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?|recipe_state|tok(enizer.*|\d+))"
    r"\.(pth?|bin)"
    r"|.*\.(md|txt|py|ya?ml|chk|png|jpe?g|pdf|log|csv|jsonl|html|jinja|model|tiktoken|dvc)"
    r"|.*(?<!\.index)\.json|(LICEN[CS]E|NOTICE|README).*|\.(?!metadata$).*"
)


def without_spare_vocabulary(names: Sequence[str]) -> list[str]:
    """A bare vocabulary is read only where there is no other form of the tokenizer."""
    spare = (*TOKENIZERS[3:], "merges.txt") if set(TOKENIZERS[:3]) & set(names) else ()
    return [name for name in names if name not in spare]


def select_files(names: Sequence[str]) -> list[str]:
    """The top-level files that a build reads: one form of the weights, and what describes them."""
    top = without_spare_vocabulary(sorted(name for name in names if "/" not in name))
    side = [name for name in top if name in _SIDE_FILES or name.endswith(".tiktoken")]
    candidates = [name for name in top if not _NOT_WEIGHTS.fullmatch(name)]
    return sorted({*side, *adapter_weights(top), *(_one_form(top) or candidates)})


def _one_form(names: Sequence[str]) -> list[str]:
    candidates = [name for name in names if not _NOT_WEIGHTS.fullmatch(name)]
    forms = ([name for name in candidates if re.fullmatch(form, name)] for form in _WEIGHTS)
    return next(filter(None, forms), [])


def holds_weights(names: Sequence[str]) -> bool:
    return bool(_one_form(names))


def adapter_weights(names: Collection[str]) -> list[str]:
    """The one file among a folder's `names` that an adapter's tensors are read from, if any."""
    return [name for name in _ADAPTERS if name in names][:1]


def own_files(files: Files) -> dict[str, Path]:
    """The checkpoint's own files."""
    return {name: path for name, path in files.items() if not name.startswith(_ROLES)}


def role_files(files: Files, role: str) -> dict[str, Path]:
    """The files of `source.ROLE`, under their names in the set."""
    return {name: path for name, path in files.items() if name.startswith(f"{role}/")}


def bare(name: str) -> str:
    return PurePosixPath(name).name


def is_dense(path: str) -> bool:
    return bool(re.fullmatch(DENSE_FOLDER, PurePosixPath(path).parent.name))


def set_name(path: str) -> str:
    """What a file of a folder or a repository is called in a file set."""
    if is_dense(path):
        return "/".join(path.split("/")[-2:])
    return POOLING if PurePosixPath(path).match(f"{POOLING_FOLDER}/config.json") else bare(path)


def weight_names(files: Files) -> list[str]:
    """The files that should hold tensors or an index of them, whatever they are called.

    An adapter that lies beside a model's weights is not one of them.
    """
    names = sorted(
        name
        for name in files
        if bare(name) not in _SIDE_FILES and not name.endswith(".tiktoken") and not is_dense(name)
    )
    return [name for name in names if name not in _ADAPTERS] or names
