"""However a config is written, a family computes what transformers does, or refuses it."""

import json
import random
from dataclasses import dataclass

import pytest

from edgemake.checkpoint.config import spellings_of
from edgemake.families import ENCODERS, FAMILIES
from edgemake.families.common.family import FULL, SLIDING
from edgemake.families.common.fields import FIELDS
from edgemake.families.olmo2 import Olmo2
from edgemake.verify.family import check_family, hold_to_transformers, save_tiny, without_each_field

pytestmark = pytest.mark.filterwarnings("ignore")
ALL = {**FAMILIES, **ENCODERS}
# What another family, Meta or an older transformers would read.
STRAY = {
    "norm_eps": 0.01,
    "rms_norm_eps": 0.01,
    "layer_norm_eps": 0.01,
    "rope_theta": 777.0,
    "rope_freq_base": 777.0,
    "rope_local_base_freq": 77.0,
    "local_rope_theta": 77.0,
    "rope_scaling": {"type": "linear", "factor": 3.0},
    "rope_type": "linear",
    "use_scaled_rope": True,
    "use_hf_rope": False,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 32,
    "max_position_embeddings": 16,
    "max_seq_len": 16,
    "sliding_window": 20,
    "use_sliding_window": False,
    "max_window_layers": 2,
    "sliding_window_pattern": 2,
    "_sliding_window_pattern": 2,
    "layer_types": [FULL, SLIDING, FULL],
    "tied_embeddings": True,
    "hidden_act": "gelu_new",
    "activation": "gelu_new",
}


def older_ropes(config):
    """As transformers 4 wrote them, and as people half update those."""
    if ropes := config.get("rope_parameters"):
        rest = {key: value for key, value in config.items() if key != "rope_parameters"}
        full = dict(ropes.get(FULL, ropes))
        yield "with the full layers' rope_parameters alone", rest | {"rope_parameters": dict(full)}
        theta = {"rope_theta": 2 * full.pop("rope_theta")}
        yield "with only a rope_theta", rest | theta
        yield "with rope_scaling", rest | theta | {"rope_scaling": full}
        yield "with both objects", config | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
        typed = {"type" if key == "rope_type" else key: value for key, value in full.items()}
        yield "with rope_scaling.type", rest | theta | {"rope_scaling": typed}


def changed(family, config):
    yield from without_each_field(config)
    yield from older_ropes(config)
    yield from ((f"with {key}", config | {key: value}) for key, value in STRAY.items())
    known = spellings_of(family)
    for key, value in config.items():
        yield f"with a null {key}", config | {key: None}
        rest = {other: config[other] for other in config if other != key}
        name = known.get(key, (None,))[0]
        for other in {name, *FIELDS[name][1]} - {key} if name in FIELDS else ():
            yield f"with {key} as {other}", rest | {other: value}


def hold(name, case, folder, share, pairs):
    family, chance = ALL[name], random.Random(f"{name} {case}")
    once = sorted(changed(family, save_tiny(family, family.TINY[case], folder)), key=str)
    twice = [
        (f"{first}, then {second}", config)
        for first, start in chance.sample(once, pairs)
        if isinstance(start.get("rope_parameters") or {}, dict)
        and "rope_theta" in json.dumps(start)
        for second, config in [chance.choice(list(without_each_field(start)))]
    ]
    some = chance.sample(once, round(share * len(once)))
    assert hold_to_transformers(family, folder, some + twice) >= len(some) / 5


@pytest.mark.parametrize("name", ALL)
def test_a_sample_of_changed_configs_matches_transformers_or_is_refused(name, tmp_path):
    hold(name, random.Random(name).choice(list(ALL[name].TINY)), tmp_path, 0.06, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), [(n, case) for n, f in ALL.items() for case in f.TINY])
def test_every_changed_config_matches_transformers_or_is_refused(name, case, tmp_path):
    hold(name, case, tmp_path, 1, 25)


def test_a_plugins_author_is_told_of_a_wrong_default():
    @dataclass(frozen=True, kw_only=True)
    class Mistaken(Olmo2):
        DEFAULTS = {"rms_norm_eps": 1e-2}

    with pytest.raises(AssertionError, match=r"transformers\nwithout rms_norm_eps: off by \S+$"):
        check_family(Mistaken, "plain")
