"""What every family tells the loader: the fields of its config, and the names of its tensors."""

import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, ClassVar, Literal, Self

from edgemake.errors import refuse
from edgemake.families.common import fields, naming
from edgemake.families.common.rope import read_rope
from edgemake.families.common.stated import Found
from edgemake.formats.fields import Kind
from edgemake.formats.stored import Tensor
from edgemake.graph.rope import Rope
from edgemake.graph.spec import Floats, ModelSpec

FULL, SLIDING = "full_attention", "sliding_attention"
Tensors = Mapping[str, Tensor]  # by canonical name
_KINDS: dict[Any, str] = {str: "a text", bool: "True or False", Mapping: "a dict", tuple: "a tuple"}


def setting(kind: Kind, default: Any, *spellings: str) -> Any:
    """A family's field that is read from the config, under its own name or these others."""
    return field(default=default, metadata={"kind": kind, "spellings": spellings})


def _mistakes(family: type["Family"]) -> Iterator[str]:
    """In the constants that a family sets. Any of these would fail far from its cause."""
    inherited = {n: v for base in family.__mro__[:0:-1] for n, v in vars(base).items()}
    for name, value in ((name, value) for name, value in vars(family).items() if name.isupper()):
        if name not in inherited and name not in inspect.get_annotations(family):
            close = get_close_matches(name, filter(str.isupper, inherited), 1, 0.85)
            yield from (f"{name} is not a constant of a family; did you mean {n}?" for n in close)
        for kind, words in _KINDS.items():
            if isinstance(inherited.get(name), kind) and not isinstance(value, kind | None):
                yield f"{name} must be {words}"
    for key, name in family.SPELLINGS.items():
        if not (isinstance(name, str) and name.removeprefix(fields.LOCAL) in fields.FIELDS):
            right = fields.SPELLINGS.get(str(name)) or "one shared field, such as norm_eps"
            yield f"SPELLINGS maps {key} to {name!r}, but must map it to {right}"
    for key in (key for key, values in family.NEUTRAL.items() if not isinstance(values, tuple)):
        yield f"NEUTRAL must map {key} to a tuple of values"


@dataclass(frozen=True, kw_only=True)
class Family(ModelSpec):
    """The fields are the manifest's `model`."""

    # In a config
    NAME: ClassVar[str]  # its model_type
    CLASSES: ClassVar[str]  # how its `architectures` begin, as a regular expression
    HEADS: ClassVar[str]  # and how they end
    WRAPPERS: ClassVar[tuple[str, ...]] = ()  # the model_types that hold it as their text_config
    FIELDS: ClassVar[Collection[str]] = tuple(fields.FIELDS)  # the shared fields that it has
    # transformers' defaults. Of the shared fields, it reads only these and `fields.TRANSFORMERS`.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    SPELLINGS: ClassVar[Mapping[str, str]] = {}  # its own names for the shared fields
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # fields, and the values it computes
    HARMLESS: ClassVar[str] = "(?!)"  # fields that change nothing, or that the tensors settle
    AUTO_MAP: ClassVar[Literal["error", "warning"] | None] = "warning"  # None: transformers has it
    LAYER_TYPES: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    PARTIAL_ROPE: ClassVar[bool] = False  # transformers applies partial_rotary_factor
    LOCAL_ROPE: ClassVar[bool] = False  # layers with a window have a RoPE of their own
    # In a checkpoint
    SCHEMES: ClassVar[tuple[naming.Scheme, ...]] = naming.SCHEMES  # Hugging Face's first
    DROPPED: ClassVar[str] = "(?!)"  # stored tensors that serve only its training
    SIZING: ClassVar[Mapping[str, int]]  # the tensors that give the sizes, and their ranks
    # For the tests: changes to a tiny config, by what each tries. `...` removes a field.
    TINY: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        if mistake := next(_mistakes(cls), None):
            raise TypeError(f"{cls.__name__}.{mistake}")

    @property
    def body(self) -> "Family":
        """The network that the weights files hold."""
        return self

    def for_task(self, task: str | None) -> Self:
        """The model for the task that a recipe names, where its checkpoint serves several."""
        return self

    def with_table(self, vocab_size: int, tied: bool) -> Self:
        """The model as an adapter that trained its embedding or its classifier leaves it."""
        return replace(self, vocab_size=vocab_size, tied=tied)

    @classmethod
    def restored(cls, tensors: Tensors) -> Tensors:
        """The stored tensors as `infer` and an adapter take them."""
        return tensors

    @classmethod
    def infer(cls, found: Found) -> Self:
        """Adds to `found.problems` what it can carry on past, and raises the rest."""
        raise NotImplementedError

    def arranged(self, tensors: Tensors) -> Tensors:
        """The tensors with any adapter merged, under the graph's names and in its shapes."""
        return tensors

    def converted(self, name: str, values: Floats) -> Floats:
        """Some rows of one of those, as the graph takes them."""
        return values

    def ignores(self, name: str) -> bool:
        """Whether a stored tensor that the graph lacks is one that transformers drops too."""
        return False

    @classmethod
    def read_settings(cls, found: Found) -> dict[str, Any]:
        own = (each for each in dataclasses.fields(cls) if each.metadata)
        return {each.name: found.value(each.name, each.default) for each in own}

    @classmethod
    def read_rope(cls, found: Found, head_dim: int, *, local: bool) -> Rope | None:
        if local and not cls.LOCAL_ROPE:
            return None
        if local:
            stated, mark = found.stated.items(), fields.LOCAL
            own = {name.removeprefix(mark): s for name, s in stated if name.startswith(mark)}
            shared = {name: s for name, s in stated if name in ("model_type", "max_seq_len")}
            found = replace(found, stated=shared | own)
        if cls.LOCAL_ROPE and found.value("rope_theta") is None:
            name, kind = (f"{fields.LOCAL}rope_theta", SLIDING) if local else ("rope_theta", FULL)
            raise refuse(f"rope_parameters states no rope_theta for {kind}", f"set params.{name}")
        return read_rope(found, head_dim, partial=cls.PARTIAL_ROPE)

    @classmethod
    def usual_layer_type(cls, found: Found, layer: int) -> str:
        """For a config without layer_types."""
        return FULL

    @classmethod
    def read_layer_types(cls, found: Found) -> tuple[str, ...]:
        stated: tuple[str, ...] = found.value("layer_types", ())
        if len(stated) == found.n_layers:
            return stated
        if stated:
            found.object_to("layer_types", f", but the model has {found.n_layers} layers")
        return tuple(cls.usual_layer_type(found, layer) for layer in range(found.n_layers))
