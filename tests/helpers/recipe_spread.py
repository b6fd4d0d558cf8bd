"""A seeded spread of recipes and command lines, and what the installed edgemake makes of each.

`python recipe_spread.py COUNT` prints the outcomes. Those in recipe/released.jsonl are 68a3f61's.
"""

import dataclasses
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from edgemake.errors import InputError
from edgemake.recipe.compose import compose

SHIPPED = (
    "llama2-7b llama3_1-8b llama3_2-1b llama3_2-3b mistral-7b phi3-mini phi4-mini qwen2_5-0_5b "
    "qwen2_5-1_5b qwen3-0_6b qwen3-1_7b smollm2-360m smollm2 stories110m tinyllama"
)
GROUPS = {
    "quant": "16a4w 16a8w 4w 8da4w 8da8w 8w best gptq4 none q8_0 house null",
    "backend": "coreml llama2c llama2rs openvino portable qnn vulkan xnnpack",
    "eval": "none quick thorough",
    "launcher": "local ray",
}
CONF = {
    "conf/quant/house.yaml": "defaults: [8da4w]\ngroup_size: 64\nrules: [{match: a, bits: 8}]\n",
    "conf/trial/short.yaml": "# @package _global_\nexport: {context_length: 32}\nquant: 8w\n",
}
# Each value is good YAML and good in Hydra's grammar.
VALUES = {
    "source.uri": ["models/a", "hf://A/B", "12", "'a b'", "/abs/../m", "null"],
    "source.revision": ["0012e45", "1.10", "main", "'007'", "true", "none", "'${params.tag}'"],
    "source.tokenizer": ["t.json", "none", "'${source.uri}/t.json'"],
    "params.tag": ["v1", "'1e4'", "???", r"'\${a}'", r"'\\${a}'", "'c${export.link}'", "[1,[2]]"],
    "params.rope_scaling": ["{factor: 8}", "{type: linear}", "{}", "null", "[1,2]"],
    "params.rope_scaling.factor": ["2.5", "1e-5", "010"],
    "quant.scheme": ["none", "8da8w", "' 4w'"],
    "quant.group_size": ["64", "'32'", "128.0", "null", "None", "'${eval.window}'"],
    "quant.method": ["rtn", "mse", "gptq"],
    "quant.embedding": ["{bits: 4}", "{group_size: 64}", "null", "{}"],
    "quant.embedding.bits": ["4", "'8'", "16.0", "none"],
    "quant.classifier": ["{bits: 4}", "'${quant.embedding}'", "'${.embedding}'"],
    "quant.rules": ["[{match: x, bits: 8},{match: 7}]", "{match: y}", "[]", "[{}]"],
    "quant.rules.0.bits": ["4"],
    "quant.budget_mb": ["100", "'9.5'", "1e2"],
    "backend.name": ["portable", "qnn", "llama2c"],
    "export.context_length": ["64", "2_048", "'0x80'"],
    "export.link": ["false", "No", "'on'", "0"],
    "export.prefill_chunk": ["8", "'${.context_length}'", "'${ eval.tokens }'"],
    "metadata.eos_ids": ["[2,7]", "2", "['3',4.0]", "none", "['${.}']", "['${eval.tokens}',1]"],
    "metadata.eos_ids.1": ["5"],
    "metadata.extra": ["{a: '1.10'}", "{b: [1,2], c: {}}", "{n: 'ids ${metadata.eos_ids}'}"],
    "gates.runtime": ["android", "p.yaml", "null"],
    "gates.max_kl": ["0.5", "1", "5e-1"],
    "store.shared": ["s3://b/k", "cache"],
    "sweep.where": ["kl", "[a,1]"],
    "sweep.over": ["{quant: [none,8w]}", "{eval: {tokens: [8,16]}}"],
}
WRONG = ["maybe", "4.5", "-1", "true", "[1]", "{x: 1}", "null", "''", "1e99", "'${nokey}'", "'${'"]
WRONG_KEYS = ["quant.grup_size", "backend.soc", "backend.version", "context_length", "export"]


def _pair(rng):
    if rng.random() < 0.04:
        return rng.choice([*VALUES, *WRONG_KEYS]), rng.choice(WRONG)
    key = rng.choice(list(VALUES))
    return key, rng.choice(VALUES[key])


def _recipe(rng, bases):
    picked = rng.sample(list(GROUPS), rng.randrange(3))
    choices = [f"override /{group}: {rng.choice(GROUPS[group].split())}" for group in picked]
    extended = rng.sample([*bases, "_self_"], len(bases) + 1)
    lines = ["defaults:", *(f"  - {entry}" for entry in extended + choices)]
    sections = {}
    for key, value in dict(_pair(rng) for _ in range(rng.randrange(6))).items():
        section, _, rest = key.partition(".")
        if rest and rng.random() < 0.7:
            sections.setdefault(section, []).append(f"  {rest}: {value}")
        else:
            lines.append(f"{key}: {value}")
    return "\n".join(lines + [x for name, keys in sections.items() for x in (f"{name}:", *keys)])


def _word(rng):
    group, (key, value) = rng.choice(list(GROUPS)), _pair(rng)
    words = [f"{group}={rng.choice(GROUPS[group].split())}", f"~{key}", "+trial=short", f"~{group}"]
    return rng.choices([*words, f"{key}={value}", f"++{key}={value}"], [6, 3, 1, 1, 12, 1])[0]


def cases(count):
    """Each shipped recipe and group, then `count` projects of two recipes."""
    yield from (({}, name, []) for name in SHIPPED.split())
    yield from (
        ({}, None, [f"{group}={each}"]) for group in GROUPS for each in GROUPS[group].split()
    )
    for seed in range(count):
        rng = random.Random(seed)
        files = {"recipes/base.yaml": _recipe(rng, [])}
        files["recipes/m.yaml"] = _recipe(rng, rng.choice([[], ["base"], ["base", "tinyllama"]]))
        if rng.random() < 0.2:
            files["conf/config.yaml"] = _recipe(rng, [])
        yield files, "m", [_word(rng) for _ in range(rng.randrange(4))]


def _flat(value, key=""):
    if isinstance(value, dict) and value:
        return {k: v for name in value for k, v in _flat(value[name], f"{key}.{name}").items()}
    return {key[1:]: value}


def outcome(files, name, words):
    """The values that differ from the schema's, or where the errors are. Writes in this folder."""
    for path, text in (CONF | {"conf/config.yaml": "", "recipes/base.yaml": ""} | files).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    try:
        composed = compose(name, words)
    except InputError as error:
        return {"errors": sorted({problem.where for problem in error.problems})}
    blank = type(composed.recipe)(backend=type(composed.recipe.backend)())
    values, defaults = (_flat(dataclasses.asdict(each)) for each in (composed.recipe, blank))
    found = {
        "values": {k: v for k, v in values.items() if k not in defaults or v != defaults[k]},
        "backend": composed.recipe.backend.name,
        "stated": [key for key in values if composed.stated(key)],
        "notes": [note.message for note in composed.notes],
    }
    return json.loads(json.dumps(found).replace(str(Path.cwd()), "ROOT"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for case in cases(int(sys.argv[1])):
            print(json.dumps(outcome(*case), separators=(",", ":")))
