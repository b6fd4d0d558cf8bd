"""What the keys of the compile and link stages cover."""

from dataclasses import dataclass, field
from typing import Any

from edgemake.backends.baked.graph import Graph, blocks_graph, classifier_graph
from edgemake.graph.spec import ModelSpec

BLOB = "delegate.bin"


@dataclass(frozen=True)
class Shard:
    """What one delegate computes: the blocks from `first` up to `stop`, or else the classifier."""

    spec: ModelSpec
    rows: int  # tokens a call
    context: int = 0
    first: int = 0
    stop: int = 0

    @property
    def label(self) -> str:
        if self.stop - self.first > 1:
            return f"blocks {self.first}-{self.stop - 1}"
        return f"block {self.first}" if self.stop else "classifier"

    def graph(self) -> Graph:
        if not self.stop:
            return classifier_graph(self.spec, self.rows)
        return blocks_graph(self.spec, range(self.first, self.stop), self.rows, self.context)


@dataclass(frozen=True)
class Compile:
    """A compile stage writes BLOB, and returns "settings" (the delegate's compile specs, in hex)
    and "runtime" (what the app must ship for it)."""

    shard: Shard
    settings: Any  # the compiler's own frozen dataclass


@dataclass(frozen=True)
class Delegate:
    """How a backend's blobs are called. They take a graph's inputs and then its caches, and give
    the caches' new rows and then the result."""

    id: str
    cache_type: str | None  # None: it keeps the caches itself, and takes `slots` in their place
    float_mask: bool = False  # a mask is added to the scores, where it would be true or false
    requests: dict[str, str] = field(default_factory=dict)  # compile specs that only loading reads


@dataclass(frozen=True)
class Link:
    shards: tuple[Shard, ...]  # the classifier comes last
    delegate: Delegate
    table_dtype: str  # of an embedding that is not quantized
    all_logits: bool
    constants: dict[str, Any]
