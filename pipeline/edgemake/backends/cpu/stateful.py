"""The operations whose state cannot be rewound, as primitives and kernel calls."""

from edgemake.backends.cpu.attention import Attention
from edgemake.graph.ops import Node
from edgemake.linker.assembly import Axis, Value


class Lowering(Attention):
    def conv(self, node: Node, x: Value) -> Value:
        """Each tap reads the tail and the new tokens from another row on."""
        name, (channels, _, taps) = node.weights[0].name, node.weights[0].shape
        shifted = [x]
        if taps > 1:
            tail = self._state(x.dtype, 1, taps - 1, channels, clear=True)
            length = Axis("tail and tokens", taps - 1 + self.tokens.bound)
            padded = self.a.tensor_of("aten::cat.out", ([tail, x], 1), x.dtype, 1, length, channels)
            self.a.kernel("aten::slice_copy.Tensor_out", padded, 1, 1 - taps, None, 1, tail, tail)
            shifted[:0] = [
                self._view(padded, *x.shape, offset=i * channels) for i in range(taps - 1)
            ]
        total = self.weight(node, 1) if node.weights[1:] else None
        for tap, rows in enumerate(shifted):
            factors = self.shared.slots.floats(f"{name}@{tap}", (channels,), self.settings.dtype)
            term = self.emit("mul", rows, factors)
            total = self.emit("add", term, total) if total else term
        assert total
        return total

    def delta_rule(
        self, node: Node, q: Value, k: Value, v: Value, log_decay: Value, rate: Value
    ) -> Value:
        heads, width = node.shape

        def for_each_head(x: Value) -> Value:
            (count, size), y = x.bounds[2:], x
            for copies in range(2, heads // count + 1):
                y = self.emit("concat", y, x, shape=(*self.lead, count, copies * size), axis=3)
            return x if y is x else self.emit("reshape", y, shape=(*self.lead, heads, size))

        q, k, wide_v, log_decay, rate = (self.cast(x, "FLOAT") for x in (q, k, v, log_decay, rate))
        inputs = [for_each_head(q), for_each_head(k), wide_v, self.emit("exp", log_decay), rate]
        inputs = [self._swap(x) for x in inputs]
        state = self._state("FLOAT", 1, heads, k.bounds[3], width, clear=True)
        results = [Value("FLOAT", inputs[2].shape), Value("FLOAT", state.shape)]
        self.a.kernel("llama::gated_delta_rule.out", *inputs, state, *results, results)
        self.a.kernel("aten::view_copy.out", results[1], state.extents, state, state)
        return self.cast(self._swap(results[0]), v.dtype)
