"""A detector's backbone that its config only names. transformers would ask timm or the hub for it.

timm's ResNets are transformers' own under other tensor names, so those need neither.
"""

import re
from collections.abc import Mapping
from typing import Any

from edgemake.errors import refuse

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3], "resnet152": [3, 8, 36, 3]}
_TENSOR = re.compile(
    r"(.*backbone\..*model\.)(?:layer(\d)\.(\d+)\.)?(?:(conv|bn)(\d)|downsample\.(\d))(\.\w+)"
)


def with_own_backbone(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, with a backbone that it describes itself."""
    inner = config.get("backbone_config")
    stated = inner if isinstance(inner, Mapping) else config
    if not isinstance(name := stated.get("backbone"), str):
        return dict(config)
    if name not in _DEPTHS or config.get("dilation") or config.get("num_channels", 3) != 3:
        message = f"the model's backbone is {name}, which its config does not describe"
        raise refuse(message, "build the model in source.module, with the library that has it")
    stages = (stated.get("backbone_kwargs") or stated).get("out_indices") or [1, 2, 3, 4]
    own = {"model_type": "resnet", "depths": _DEPTHS[name], "out_indices": stages}
    return {**config, "backbone": None, "use_timm_backbone": False, "backbone_config": own}


def own_name(tensor: str) -> str:
    """transformers' name for a tensor of timm's ResNet. Any other name stays."""
    if not (found := _TENSOR.fullmatch(tensor)):
        return tensor
    prefix, stage, block, kind, layer, shortcut, suffix = found.groups()
    place = "embedder.embedder"
    if stage:
        part = "shortcut" if shortcut else f"layer.{int(layer) - 1}"
        place = f"encoder.stages.{int(stage) - 1}.layers.{block}.{part}"
    is_kernel = kind == "conv" or shortcut == "0"
    return f"{prefix}{place}.{'convolution' if is_kernel else 'normalization'}{suffix}"
