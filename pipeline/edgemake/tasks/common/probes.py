"""Verify's inputs."""

from collections.abc import Sequence

import numpy as np

from edgemake.tasks.common.codec import Feed

# A question, and a text that answers it.
PAIRS = (
    (
        "Why was the bridge closed?",
        "The old bridge was shut all winter while its stones were reset.",
    ),
    ("how long to boil an egg", "Six minutes leave the yolk soft, and ten make it hard."),
    ("Où est la gare ?", "La gare se trouve à 300 mètres, derrière l'hôtel de ville."),
    ("reset password", "Open Settings, choose Account, and tap “Forgot password” to get a link."),
    ("What does len(x) return?", "def len(x): the number of items in x, such as 3 for [1, 2, 5]."),
    ("東京の天気", "Tokyo (東京) is warm and wet in June 🙂, and dry in winter."),
)
PADDED = 2  # the last probes: the first ones again, with padding after them
_SHORT, _PADDING = (1, 2, 3), 5


def _resized(feed: Feed, length: int) -> dict[str, list[int]]:
    return {name: np.resize(values, length).tolist() for name, values in feed.inputs.items()}


def with_edges(probes: Sequence[Feed], longest: int) -> list[Feed]:
    """Padding holds real ids, so that only the mask can keep it out."""
    short = [Feed(_resized(feed, min(len(feed.tokens), longest - 1))) for feed in probes[:PADDED]]
    padded = []
    for feed in short:
        length = min(len(feed.tokens) + _PADDING, longest)
        mask = [int(at < len(feed.tokens)) for at in range(length)]
        padded.append(Feed(_resized(feed, length) | {"attention_mask": mask}))
    edges = [Feed(_resized(probes[0], length)) for length in (*_SHORT, longest)]
    return [*short, *probes[PADDED:], *edges, *padded]
