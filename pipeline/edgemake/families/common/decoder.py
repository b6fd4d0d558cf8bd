"""The Llama decoder, in pieces that a family replaces where it differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Literal, Self

import numpy as np

from edgemake.families.common.family import FULL, SLIDING, Family, Tensors
from edgemake.families.common.sizes import read_sizes
from edgemake.families.common.stated import Found
from edgemake.formats.stored import Tensor
from edgemake.formats.views import Joined, PairsToHalves, Picked, Rows
from edgemake.graph.builder import Builder, Value
from edgemake.graph.ops import Part
from edgemake.graph.rope import Rope

_TURNED = (".q", ".k", ".q.bias", ".k.bias", ".q_norm", ".k_norm")


@dataclass(frozen=True, kw_only=True)
class Decoder(Family):
    NAME, CLASSES, HEADS = "llama", "Llama", "ForCausalLM|LMHeadModel|Model"
    SIZING = {"embedding": 2, "norm": 1, "q": 2, "k": 2, "up": 2}
    EPS: ClassVar[tuple[float, float]] = (1e-6, 1e-5)  # assumed with a model_type, and without
    WINDOW: ClassVar[int | None] = None  # assumed
    SLIDES: ClassVar[bool] = True  # transformers applies sliding_window
    HALVES: ClassVar[bool] = False  # torchtune keeps it in Hugging Face's RoPE order
    PAIRS: ClassVar[bool] = False  # it is published with Meta's names, in Meta's RoPE order
    FIXED_BIASES: ClassVar[bool] = False  # they follow no field
    SPECIAL_IDS: ClassVar[Mapping[str, range]] = {}  # by model, to say whose a wrong id is
    # What each model_class of ExecuTorch's export_llm implies, as keys of a recipe.
    EXPORTED_AS: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    hidden_dim: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope | None
    local_rope: Rope | None = None
    biases: tuple[str, ...] = ()  # which of a block's matrices have one
    qk_norm: bool = False
    layer_types: tuple[str, ...] = ()  # empty when all are FULL
    windows: tuple[int | None, ...] = ()  # for each layer; empty when none has one
    idle_windows: tuple[int | None, ...] = ()  # in their place, if training never outgrew them
    # Only for reading a checkpoint whose q and k are not in its naming scheme's usual order.
    stored_rope_order: Literal["halves", "pairs"] | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if missing := sorted(Decoder.SIZING.keys() - cls.SIZING.keys()):
            raise TypeError(f"{cls.__name__}.SIZING must keep {missing[0]}, which gives a size")

    # The graph

    def build(self) -> Iterator[Part]:
        b = Builder()
        b.output("x", self.embed(b.input("tokens")))
        yield b.part()
        for layer in range(self.n_layers):
            b = Builder(self.biases)
            b.output("x", self.block(b.input("x", self.dim), layer))
            yield b.part(f"layers.{layer}.")
        b = Builder()
        b.output("logits", self.classify(self.norm(b.input("x", self.dim), "norm")))
        yield b.part()

    def embed(self, tokens: Value) -> Value:
        return tokens.lookup("embedding", self.vocab_size, self.dim)

    def block(self, x: Value, layer: int) -> Value:
        x = x + self.mix(self.norm(x, "attn_norm"), layer)
        return x + self.feed_forward(self.norm(x, "ffn_norm"), layer)

    def norm(self, x: Value, name: str) -> Value:
        return x.norm(name, self.norm_eps)

    def mix(self, h: Value, layer: int) -> Value:
        q, k, v = self.project(h)
        return self.attend(q, k, v, layer).flat().linear("o", self.dim)

    def project(self, h: Value) -> list[Value]:
        """q, k and v, each [heads, head_dim]."""
        counts = {"q": self.n_heads, "k": self.n_kv_heads, "v": self.n_kv_heads}
        products = [h.linear(name, count * self.head_dim) for name, count in counts.items()]
        return [each.heads(self.head_dim) for each in products]

    def attend(self, q: Value, k: Value, v: Value, layer: int) -> Value:
        q, k = self.head_norm(q, "q_norm"), self.head_norm(k, "k_norm")
        (q, k), window = self.turn(q, k, layer), self.window(layer)
        return q.attend(k.cache(window), v.cache(window), *self.scoring(layer))

    def head_norm(self, x: Value, name: str) -> Value:
        return self.norm(x, name) if self.qk_norm else x

    def turn(self, q: Value, k: Value, layer: int) -> tuple[Value, Value]:
        return q.rope(self.rope_of(layer)), k.rope(self.rope_of(layer))

    def scoring(self, layer: int) -> tuple[float, float | None]:
        """The scale of attention's scores, and their soft cap."""
        return self.head_dim**-0.5, None

    def feed_forward(self, h: Value, layer: int) -> Value:
        gate, up = h.linear("gate", self.hidden_dim), h.linear("up", self.hidden_dim)
        return (gate.apply("silu") * up).linear("down", self.dim)

    def classify(self, h: Value) -> Value:
        return h.linear("classifier", self.vocab_size)

    def layer_type(self, layer: int) -> str:
        return self.layer_types[layer] if self.layer_types else FULL

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def rope_of(self, layer: int) -> Rope | None:
        return (
            self.local_rope if self.local_rope and self.layer_type(layer) == SLIDING else self.rope
        )

    def for_context(self, length: int) -> Self:
        def settled(rope: Rope | None) -> Rope | None:
            long = bool(rope and rope.kind == "longrope" and length > rope.original_context)
            return rope and replace(rope, long=long)

        ropes = settled(self.rope), settled(self.local_rope)
        outgrown = any(window and window < length for window in self.idle_windows)
        windows = self.idle_windows if outgrown else self.windows
        same = (*ropes, windows) == (self.rope, self.local_rope, self.windows)
        return self if same else replace(self, rope=ropes[0], local_rope=ropes[1], windows=windows)

    # The checkpoint

    def in_halves(self, tensors: Tensors) -> dict[str, Tensor]:
        """With the rows of q and k moved from RoPE's order of pairs to that of halves."""
        return {
            name: PairsToHalves(each, self.head_dim, self.rope.dim)
            if self.rope and name.endswith(_TURNED)
            else each
            for name, each in tensors.items()
        }

    def from_heads(self, tensors: Tensors) -> dict[str, Tensor]:
        """For a `qkv` whose rows lie head by head: each key head's queries, key and value."""
        found, width = dict(tensors), self.head_dim
        rows = np.arange((self.n_heads + 2 * self.n_kv_heads) * width).reshape(self.n_kv_heads, -1)
        for layer, end in product(range(self.n_layers), ("", ".bias")):
            names = [f"layers.{layer}.{kind}{end}" for kind in "qkv"]
            if tensors.keys() >= {*names}:
                members = tuple(tensors[name] for name in names)
                stored = [each.whole for each in members if isinstance(each, Rows)]
                fused = stored[0] if stored[2:] else Joined(members, 0)  # with an adapter merged
                for name, own in zip(names, np.split(rows, [-2 * width, -width], 1), strict=True):
                    found[name] = Picked(fused, own.ravel())
        return found

    @classmethod
    def infer(cls, found: Found) -> Self:
        found = cls.usual_shapes(found)
        return cls(**cls.read(found, read_sizes(cls, found)))

    @classmethod
    def resembles(cls, found: Found) -> int:
        """For a checkpoint without a model_type, the family with the highest answer is taken."""
        return 0

    @classmethod
    def usual_shapes(cls, found: Found) -> Found:
        """For a family whose layers differ in size: `usual` is what the config's sizes describe."""
        return found

    @classmethod
    def attention_rows(cls, found: Found) -> tuple[int, int, int | None]:
        """The rows of the queries and of the keys, and a head's width if the tensors tell it."""
        usual = found.usual
        return usual["q"][0], usual["k"][0], usual["q_norm"][0] if "q_norm" in usual else None

    @classmethod
    def read(cls, found: Found, sizes: dict[str, Any]) -> dict[str, Any]:
        """The fields, given the `sizes` that the tensors have settled."""
        types = cls.read_layer_types(found)
        windows, trained = cls.read_windows(found, types), found.value("max_seq_len", 2**31)
        idle = all(window >= trained for window in windows if window)
        return sizes | {
            "rope": cls.read_rope(found, sizes["head_dim"], local=False),
            "local_rope": cls.read_rope(found, sizes["head_dim"], local=True),
            "layer_types": types if set(types) != {FULL} else (),
            "idle_windows" if idle else "windows": windows,
        }

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        stated = found.value("sliding_window") if "sliding_window" in found.stated else cls.WINDOW
        on = stated and found.value("use_sliding_window", True)
        return SLIDING if on and layer >= found.value("max_window_layers", 0) else FULL

    @classmethod
    def read_windows(cls, found: Found, types: tuple[str, ...]) -> tuple[int | None, ...]:
        name = "sliding_window"
        window, in_recipe = found.value(name), name in found.stated and not found.stated[name].file
        if not found.value("use_sliding_window", True):
            if in_recipe and window:
                fix = "set params.use_sliding_window=true, or remove it"
                found.object_to(name, ", but windows are turned off", fix)
            return ()
        if name not in found.stated and cls.WINDOW:
            window = found.announced(name, cls.WINDOW, f"the default for {cls.NAME}")
        if window and not (cls.SLIDES or in_recipe):
            rest = f", which transformers does not apply to a {cls.NAME} model, so it is not used"
            fix = "set params.sliding_window if the model was trained with it"
            found.object_to(name, rest, fix, "warning")
            return ()
        if not window or SLIDING not in types:
            return ()
        return tuple(window if kind == SLIDING else None for kind in types)
