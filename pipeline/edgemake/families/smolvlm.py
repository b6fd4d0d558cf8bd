"""SmolVLM and Idefics3: SigLIP reads square tiles, whose rows a Llama takes among its tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from edgemake.errors import InputError, Problem, refuse
from edgemake.families import llama
from edgemake.families.common.decoder import Decoder
from edgemake.families.common.encoder import ACTIVATION
from edgemake.families.common.media import ATTENTION, Media, TileSettings, Tower, count_layers
from edgemake.families.common.naming import HUGGING_FACE, Scheme
from edgemake.families.common.stated import Found, Stated, heads_of, read_value, require
from edgemake.formats.fields import AMOUNTS, COUNT, FLAG, IDS, INDEX, NUMBER, NUMBERS
from edgemake.graph.builder import Builder
from edgemake.graph.ops import Part, Weight
from edgemake.graph.spec import DECODER, Signature

_VISION, _EMBEDDING = "vision_encoder", "token_embedding"  # the multimodal runner's names
_OUTER = {
    "embeddings.patch_embedding": "patches",
    "embeddings.position_embedding": "positions",
    "post_layernorm": "norm",
}
_BLOCK = {
    **{f"self_attn.{stored}": name for stored, name in ATTENTION.items()},
    **{"layer_norm1": "attn_norm", "layer_norm2": "ffn_norm", "mlp.fc1": "up", "mlp.fc2": "down"},
}
_TOWERS = {
    "vision.": Scheme("encoder.layers", _OUTER, _BLOCK, prefix="vision_model."),
    "": Scheme("layers", {"modality_projection.proj": "connector"}, {}, prefix="connector."),
}
_SIZING = ("vision.positions", "vision.layers.0.up", "connector")
_AROUND, _SPLITS = "<fake_token_around_image>", "do_image_splitting"
_LONGEST_EDGE, _FILTERS = 4096, range(6)  # transformers' limit, and Pillow's numbers
_NARROW = 576  # the width of SmolVLM-256M's text model


def _with_float_v(part: Part) -> Part:
    """In a narrow text model, rounding v and its input moves an answer's first token the most."""

    def marked(weights: tuple[Weight, ...]) -> tuple[Weight, ...]:
        return tuple(replace(each, sensitive=each.name == "v") for each in weights)

    nodes = tuple(replace(node, weights=marked(node.weights)) for node in part.graph.nodes)
    return replace(part, graph=replace(part.graph, nodes=nodes))


def _seeing(stated: Stated, tile: int, tile_tokens: int) -> TileSettings:
    require(stated, **{"max_image_size.longest_edge": tile, "image_seq_len": tile_tokens})
    require(stated, do_resize=True, do_rescale=True, do_normalize=True)
    # A tile takes seconds and a picture has up to 17, so only a recipe turns splitting on.
    own = {name: each for name, each in stated.items() if not each.file}
    edge = "longest_edge" if "longest_edge" in own else "size.longest_edge"
    found = TileSettings(
        longest_edge=read_value(stated, edge, COUNT, 4 * tile),
        tile_edge=tile,
        tile_tokens=tile_tokens,
        do_image_splitting=read_value(own, _SPLITS, FLAG, False),
        resample=read_value(stated, "resample", INDEX, 1),
        rescale_factor=read_value(stated, "rescale_factor", NUMBER, 1 / 255),
        image_mean=read_value(stated, "image_mean", AMOUNTS, (0.5,) * 3),
        image_std=read_value(stated, "image_std", NUMBERS, (0.5,) * 3),
        image_token="<image>",
        before_tile=f"{_AROUND}<row_{{row}}_col_{{column}}>",
        before_whole=f"{_AROUND}<global-img>",
        after_whole=_AROUND,
    )
    if found.longest_edge > (most := min(_LONGEST_EDGE, 6 * tile)):  # six rows have a token
        raise InputError(stated[edge].problem(", which is too large", f"set it to {most} or less"))
    if found.resample not in _FILTERS or {len(found.image_mean), len(found.image_std)} != {3}:
        message = "resample, image_mean and image_std are not those of a picture in three colours"
        raise refuse(message, "use this model's own preprocessor_config.json")
    return found


@dataclass(frozen=True, kw_only=True)
class SmolVlm(Media):
    NAME, TYPES, TASK = "smolvlm", llama.Llama.WRAPPERS, "vision"
    PARAMS, TEXT_FAMILY = (_SPLITS, "longest_edge"), llama.Llama
    CLASSES, SCHEMES = "Idefics3|SmolVLM", (replace(HUGGING_FACE, towers=_TOWERS),)
    SIZING = {**llama.Llama.SIZING, **dict.fromkeys(_SIZING, 2), "vision.patches": 4}

    decoder: Decoder
    vision: Tower
    patch_size: int
    scale_factor: int  # so many patches, squared, become one token
    preprocessing: TileSettings

    @property
    def shortest(self) -> int:
        return self.preprocessing.most_tokens + super().shortest

    @property
    def methods(self) -> Mapping[str, Signature]:
        return {
            _VISION: Signature(("pixels",)),
            _EMBEDDING: Signature(("tokens",)),
            DECODER: Signature(("embeddings", "input_pos")),
        }

    def for_context(self, length: int) -> Self:
        return replace(self, decoder=self.decoder.for_context(length))

    def with_table(self, vocab_size: int, tied: bool) -> Self:
        decoder = self.decoder.with_table(vocab_size, tied)
        return replace(self, vocab_size=vocab_size, tied=tied, decoder=decoder)

    def build(self) -> Iterator[Part]:
        yield from self.look()
        parts = self.decoder.parts
        table, first, *rest = map(_with_float_v, parts) if self.dim <= _NARROW else parts
        yield replace(table, method=_EMBEDDING)
        yield replace(first, inputs=("embeddings",), method=DECODER)
        yield from (replace(part, method=DECODER) for part in rest)

    def look(self) -> Iterator[Part]:
        tower, edge, patch = self.vision, self.preprocessing.tile_edge, self.patch_size
        side, b = edge // patch, Builder(("patches",))
        x = b.input("pixels", edge, edge, rows=3)
        x = x.rearrange((3, side, patch, side, patch), (1, 3, 0, 2, 4), 3 * patch**2)
        positions = Weight("positions", (tower.rows, tower.dim), "constant")
        x = x.linear("patches", tower.dim, role="constant").apply("bias", weights=(positions,))
        b.output("x", x)
        yield b.part("vision.", _VISION)
        yield from tower.blocks("vision.", _VISION)
        b, factor = Builder(), self.scale_factor
        x = b.input("x", tower.dim, rows=tower.rows).layer_norm("vision.norm", tower.norm_eps)
        squares = side // factor, factor, side // factor, factor * tower.dim
        x = x.rearrange(squares, (0, 2, 1, 3), factor**2 * tower.dim)
        b.output("seen", x.linear("connector", self.dim))
        yield b.part("", _VISION)

    def with_template(self, render: Callable[[list[dict[str, Any]]], str]) -> Self:
        parts = [{"type": "image"}, {"type": "text", "text": "{user}"}]
        text, how = render([{"role": "user", "content": parts}]), self.preprocessing
        if text.count(how.image_token) != 1:
            message = f"the chat template does not write a picture as {how.image_token}"
            raise refuse(message, "save the model's processor beside it, with save_pretrained")
        return replace(self, preprocessing=replace(how, chat_format=text))

    def notes(self, stated: Stated) -> Iterator[Problem]:
        if (said := stated.get(_SPLITS)) and said.file and said.value:
            fix = f"set params.{_SPLITS}=true for small details, at up to 17 times the work"
            yield said.problem(", but a picture is read as one tile", fix, "note")

    def ids(self, stated: Stated) -> tuple[int | None, tuple[int, ...]]:
        return None, read_value(stated, "eos_token_id", IDS, ())

    @classmethod
    def infer(cls, found: Found) -> Self:
        stated, shapes = found.media, found.shapes
        require(stated, **{"text_config.model_type": llama.Llama.NAME})
        decoder = llama.Llama.infer(found)
        (rows, dim), patch = shapes["vision.positions"], shapes["vision.patches"][-1]
        side, factor = round(rows**0.5), round((shapes["connector"][1] / dim) ** 0.5)
        if side**2 != rows or not factor or side % factor:
            message = f"the {rows} patches of a tile do not divide into the connector's squares"
            raise refuse(message, "check that the files come from one model")
        layers = count_layers(shapes, "vision.")
        require(stated, scale_factor=factor, **{"vision_config.num_hidden_layers": layers})
        return cls(
            dim=decoder.dim,
            n_layers=decoder.n_layers,
            vocab_size=decoder.vocab_size,
            tied=decoder.tied,
            decoder=decoder,
            vision=Tower(
                rows=rows,
                dim=dim,
                hidden_dim=shapes["vision.layers.0.up"][0],
                n_heads=heads_of(stated, "vision_config.num_attention_heads", dim, 16),
                n_layers=layers,
                norm_eps=read_value(stated, "vision_config.layer_norm_eps", NUMBER, 1e-6),
                activation=read_value(stated, "vision_config.hidden_act", ACTIVATION, "gelu"),
                biases=("q", "k", "v", "o", "up", "down"),
            ),
            patch_size=patch,
            scale_factor=factor,
            preprocessing=_seeing(stated, side * patch, rows // factor**2),
        )
