"""A whole model in PyTorch, one part at a time. Artifacts are held to this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edgemake.graph.layout import Int8Inputs
from edgemake.graph.ops import INPUTS, Graph, Part
from edgemake.graph.spec import Floats, ModelSpec, Weights
from edgemake.graph.state import states
from edgemake.interpreter.operations import Interpreter, Linear, Memory, Read, plain_linear

_KEPT_BYTES = 1 << 30  # decoding reads every weight for every token, so it keeps this many

Values = dict[str, Tensor]  # what parts hand to later ones, by name


def round_activations(x: Tensor, outliers: int = 0) -> Tensor:
    """What dynamic quantization does to each token: asymmetric int8 over a range that holds 0."""
    if outliers:
        return torch.cat([*map(round_activations, x.tensor_split([outliers], -1))], -1)
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).tiny)
    zero = torch.round(-128 - low / scale)
    return (x / scale).round_().add_(zero).clamp_(-128, 127).sub_(zero).mul_(scale)


def int8_linear(rounded: Int8Inputs) -> Linear:
    """A `Linear` that rounds the activations of the layers named, by their canonical names."""
    split = dict(rounded)

    def linear(name: str, x: Tensor, weight: Tensor) -> Tensor:
        return plain_linear(name, round_activations(x, split[name]) if name in split else x, weight)

    return linear


class Reader:
    """A `Read` that keeps the first `room` bytes that it reads, each as `convert` leaves it."""

    def __init__(
        self, weights: Weights, room: float = 0, convert: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        self.room, self._weights, self._convert = room, weights, convert
        self._kept: dict[tuple[str, int, int], Tensor] = {}

    def __call__(self, name: str, rows: slice) -> Tensor:
        if (key := (name, rows.start, rows.stop)) in self._kept:
            return self._kept[key]
        tensor = self._convert(torch.from_numpy(self._weights.read(name, rows)))
        if tensor.nbytes <= self.room:
            self._kept[key], self.room = tensor, self.room - tensor.nbytes
        return tensor


def run_part(part: Part, interpreter: Interpreter, values: Mapping[str, Tensor]) -> Values:
    """The part's outputs. `interpreter` is a template, and is left as it is."""
    call = replace(interpreter, prefix=part.prefix)
    outputs = part.graph.walk(call, [values[name] for name in part.inputs])
    return dict(zip(part.outputs, outputs, strict=True))


def inputs_of(spec: ModelSpec, tokens: Tensor, device: torch.device | None = None) -> Values:
    """What a model takes for [texts, tokens] of ids, none of which is padding."""
    ones = torch.ones_like(tokens, device=device)
    more = {"attention_mask": ones, "token_type_ids": 0 * ones}
    return {"tokens": tokens} | {name: more[name] for name in spec.inputs if name in more}


def still_needed(values: Mapping[str, Tensor], later: Iterable[Part]) -> Values:
    wanted = {name for part in later for name in part.inputs}
    return {name: value for name, value in values.items() if name in wanted}


def step(
    parts: Sequence[Part], interpreter: Interpreter, memories: Sequence[Memory], tokens: Tensor
) -> Tensor:
    """One call of a model that has state. Gives "x" after `parts`."""
    values = {"tokens": tokens}
    for part, memory in zip(parts, memories, strict=True):
        values |= run_part(part, replace(interpreter, memory=memory), values)
    return values["x"]


def hidden_states(
    spec: ModelSpec,
    weights: Weights,
    tokens: Tensor,
    context_length: int,
    *,
    linear: Linear = plain_linear,
    attended: Callable[[Tensor], Tensor] | None = None,
    together: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tensor:
    """[B, T] ids to the last block's output. `linear` gets at least `together` rows at once."""
    parts = spec.for_context(context_length).parts
    batches = [inputs_of(spec, ids) for ids in tokens.split(max(together, 1024 // tokens.shape[1]))]
    for done, part in enumerate(parts[:-1], 1):
        # A single batch keeps nothing, so one matrix is in memory at a time.
        read = Reader(weights, torch.inf if len(batches) > 1 else 0)
        interpreter = Interpreter(read, product=linear, attended=attended or (lambda x: x))
        for at, values in enumerate(batches):
            batches[at] = still_needed(values | run_part(part, interpreter, values), parts[done:])
        progress(done, len(parts) - 1)
    return torch.cat([values["x"] for values in batches])


def logits(
    spec: ModelSpec, weights: Weights, hidden: Tensor, *, linear: Linear = plain_linear
) -> Tensor:
    """What follows the last block. The classifier's rows are read a few at a time."""
    return tail(spec, Reader(weights), hidden, linear)


def tail(spec: ModelSpec, read: Read, hidden: Tensor, linear: Linear) -> Tensor:
    values = {"x": hidden, "attention_mask": hidden.new_ones(hidden.shape[:-1], dtype=torch.long)}
    return [*run_part(spec.parts[-1], Interpreter(read, product=linear), values).values()][0]


class ReferenceRunner:
    """A `Runner` on the interpreter. It computes what a file of that context does or, with
    `by_length`, what transformers does for a text of the length fed so far."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        context_length: int,
        linear: Linear = plain_linear,
        *,
        by_length: bool = False,
    ) -> None:
        self._by_length = by_length
        self.context_length, self._spec = context_length, spec.for_context(context_length)
        self.rewinds = all(s.rewinds for s in states(spec.parts, context_length, context_length))
        self._read, self._linear, self._room = Reader(weights), linear, _KEPT_BYTES
        self._memories = [Memory(context_length) for _ in spec.parts[:-1]]
        self._history: list[int] = []

    @torch.inference_mode()
    def feed(self, tokens: Sequence[int], position: int, *, every: bool = False) -> Floats:
        if position > len(self._history) or position + len(tokens) > self.context_length:
            raise ValueError(f"{len(tokens)} tokens do not fit at position {position}")
        if len(tokens) == 1:
            self._read.room, self._room = self._read.room + self._room, 0
        start = position if self.rewinds or position == len(self._history) else 0
        self._history[position:] = tokens
        if self._by_length and (spec := self._spec.for_context(len(self._history))) != self._spec:
            self._spec, start = spec, 0
        interpreter = Interpreter(self._read, product=self._linear, start=start)
        ids = torch.tensor([self._history[start:]])
        x = step(self._spec.parts[:-1], interpreter, self._memories, ids)
        hidden = x[0, -len(tokens) if every else -1 :]
        result: Floats = tail(self._spec, self._read, hidden, self._linear).numpy()
        return result


class Frame:
    """Computes a value when it is asked for, and lets it go once all its users have theirs."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor] = ()) -> None:
        self.values = dict(zip(graph.of(*INPUTS), inputs, strict=False))
        self._graph, self._waiting = graph, [set(users) for users in graph.users]

    def get(self, index: int, interpreter: Interpreter) -> Tensor:
        if index not in self.values:
            node = self._graph.nodes[index]
            arguments = [self.get(argument, interpreter) for argument in node.inputs]
            self.put(index, interpreter(node, *arguments))
        return self.values[index]

    def put(self, index: int, value: Tensor) -> None:
        self.values[index] = value
        for argument in self._graph.nodes[index].inputs:
            self._waiting[argument].discard(index)
            if not self._waiting[argument]:
                self.values.pop(argument, None)
