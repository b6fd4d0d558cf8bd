"""The operations on a clip or a picture, whose number of rows is the same in every call."""

import math
from functools import reduce

import numpy as np

from edgemake.backends.cpu.stateful import Lowering
from edgemake.graph import mel
from edgemake.graph.ops import Node
from edgemake.linker.assembly import Axis, Value
from edgemake.linker.encodings import literal


class FixedLength(Lowering):
    def samples(self, name: str, node: Node) -> Value:
        return self.shared.input(name, "FLOAT", Axis("samples", *node.sizes))

    def _concat(self, pieces: list[Value], axis: int) -> Value:
        def join(a: Value, b: Value) -> Value:
            shape = a.bounds
            shape[axis] += b.bounds[axis]
            return self.emit("concat", a, b, shape=shape, axis=axis)

        return reduce(join, pieces)

    def _beside_next(self, x: Value, count: int) -> Value:
        """Each row that has `count` - 1 rows after it, with those."""
        shape = (1, x.bounds[1] - count + 1, x.bounds[2])
        shifted = [self.emit("slice", x, shape=shape, axis=1, start=at) for at in range(count)]
        return self._concat(shifted, 2)

    def log_mel(self, node: Node, samples: Value) -> Value:
        """The Fourier transform is a product, which XNNPACK runs on every core."""
        (rate, size, hop, bins), (frames,), a = node.sizes, node.shape, self.a
        length, hops = frames * hop, -(-size // hop)
        given = self.shared.integer("aten::sym_size.int", samples, 0)
        missing = self.shared.integer("executorch_prim::sub.Scalar", length, given)
        x = a.tensor_of("aten::constant_pad_nd.out", (samples, (0, missing), 0.0), "FLOAT", length)
        edges = size // 2, (hops - 1) * hop - size // 2
        arguments = (a.reshape(x, 1, length), edges)
        x = a.tensor_of("aten::reflection_pad1d.out", arguments, "FLOAT", 1, length + sum(edges))
        x = self._beside_next(self.emit("reshape", x, shape=(1, frames + hops - 1, hop)), hops)
        waves = np.fft.rfft(np.diag(mel.hann(size).astype(np.float64))).T
        waves = np.pad(np.concatenate([waves.real, waves.imag]), ((0, 0), (0, hops * hop - size)))
        x = self.emit("square", self._by_literal(x, waves.astype(np.float32)))
        x = self._by_literal(x, np.tile(mel.mel_filters(rate, size, bins), 2))
        x = self.emit("transpose", x, shape=(1, bins, frames), order=(0, 2, 1))
        loudest = a.tensor_of("aten::amax.out", (x, (0, 1, 2), True), "FLOAT", 1, 1, 1)
        least = a.tensor_of("aten::mul.Scalar_out", (loudest, 10**-mel.DECADES), "FLOAT", 1, 1, 1)
        least = a.tensor_of("aten::clamp.out", (least, mel.QUIETEST, None), "FLOAT", 1, 1, 1)
        x = self.emit("log", a.tensor_of("aten::maximum.out", (x, least), "FLOAT", *x.shape))
        return self.number("add", self.number("mul", x, 1 / (4 * math.log(10))), 1)

    def _as_rows(self, node: Node, x: Value) -> Value:
        self.lead = (1, math.prod(x.bounds) // math.prod(node.shape))
        return self.reshape(node, x)

    def rearrange(self, node: Node, x: Value) -> Value:
        x = self.emit("reshape", x, shape=node.sizes)
        shape = [node.sizes[axis] for axis in node.order]
        return self._as_rows(node, self.emit("transpose", x, shape=shape, order=node.order))

    def neighbours(self, node: Node, x: Value) -> Value:
        (taps, stride), (_, rows, width) = node.sizes, x.bounds
        zeros = literal(np.zeros((1, taps // 2, width), np.float32), x.dtype)
        x = self._beside_next(self._concat([zeros, x, zeros], 1), taps)
        self.lead = (1, rows // stride)
        if stride == 1:
            return x
        x = self.emit("reshape", x, shape=(*self.lead, stride * taps * width))
        return self.emit("slice", x, shape=(*self.lead, *node.shape), axis=2, start=0)

    def heads_as_rows(self, node: Node, x: Value) -> Value:
        return self._by_head(x)

    def attend_to_all(self, node: Node, q: Value, k: Value, v: Value) -> Value:
        """XNNPACK's products take a third of the time of ExecuTorch's attention kernel."""
        q = self._by_head(self.number("mul", q, node.value))
        scores = self.emit("matmul", q, k, shape=(*q.shape[:3], k.shape[2]), transposed=True)
        return self._by_head(self.emit("matmul", self.emit("softmax", scores), v, shape=q.shape))

    def keep(self, node: Node, x: Value) -> Value:
        x.state = True
        return x

    def position_bias(self, node: Node, x: Value) -> Value:
        """Of a call of one token."""
        arguments = (self.shared.input("input_pos", "LONG", 1), None, node.weights[0].shape[0] - 1)
        row = self.a.tensor_of("aten::clamp.out", arguments, "LONG", 1)
        return self.emit("add", x, self.lookup(node, row))
