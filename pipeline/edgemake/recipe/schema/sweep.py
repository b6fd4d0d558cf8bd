"""The `sweep` section of a recipe. Only `edgemake sweep` acts on it."""

from dataclasses import dataclass
from typing import Any

from edgemake.recipe.schema.fields import doc


@dataclass(frozen=True)
class Sweep:
    over: dict[str, Any] = doc("Keys or groups, each with a list or a sweep expression.", dict)
    where: tuple[str, ...] = doc("What the chosen point must meet, such as size_mb<=100.", ())
    best: str = doc("The metric to choose by.", "kl")
    speed_runs: int = doc(
        "How many times to time each point. On a device the default is 3.", 1, minimum=0
    )
    device: str | None = doc("Time the points on this device: ssh://HOST or adb://SERIAL.", None)
    sensitivity: int = doc("How many points to measure layer by layer.", 1, minimum=0)
    max_points: int = doc("A larger sweep is refused.", 2000, minimum=1)
