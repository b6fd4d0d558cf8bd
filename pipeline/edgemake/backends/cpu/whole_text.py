"""The operations that see a whole text in one call. After pooling, values are [1, width]."""

from edgemake.backends.cpu.lowering import Arithmetic
from edgemake.graph.ops import PADDED, Node
from edgemake.linker.assembly import Value


class WholeText(Arithmetic):
    def padding(self, node: Node, mask: Value) -> Value:
        kept = self.a.reshape(self.a.cast(mask, self.shared.dtype), *self.lead, 1)
        return self.number("mul", self.number("sub", kept, 1), -PADDED)

    def _by_head(self, x: Value) -> Value:
        shape = (1, x.shape[2], x.shape[1], x.shape[3])
        return self.emit("transpose", x, shape=shape, order=(0, 2, 1, 3))

    def _as_row(self, padding: Value) -> Value:
        return self.emit("reshape", padding, shape=(1, 1, 1, self.tokens))

    def full_attention(self, node: Node, q: Value, k: Value, v: Value, padding: Value) -> Value:
        q, k, v = map(self._by_head, (self.number("mul", q, node.value), k, v))
        scores = self.emit("matmul", q, k, shape=(*q.shape[:3], self.tokens), transposed=True)
        shares = self.emit("softmax", self.emit("add", scores, self._as_row(padding)))
        return self._by_head(self.emit("matmul", shares, v, shape=q.shape))

    def exact_gelu(self, node: Node, x: Value) -> Value:
        return self.emit("gelu", x)

    def mean_of_tokens(self, node: Node, x: Value, mask: Value) -> Value:
        """The softmax of the padding alone gives each real token an equal share."""
        shares = self.emit("softmax", self._as_row(self.padding(node, mask)))
        rows = self.emit("reshape", x, shape=(1, *x.shape))
        mean = self.emit("matmul", shares, rows, shape=(1, 1, 1, *node.shape))
        self.lead = (1,)
        return self.reshape(node, mean)

    def _pooled(self, node: Node, operator: str, x: Value, *arguments: object) -> Value:
        self.lead = (1,)
        return self.a.tensor_of(operator, (x, *arguments), x.dtype, 1, *node.shape)

    def max_of_tokens(self, node: Node, x: Value, mask: Value) -> Value:
        real = self.emit("add", x, self.padding(node, mask))
        return self._pooled(node, "aten::amax.out", real, (1,), False)

    def first_token(self, node: Node, x: Value, mask: Value) -> Value:
        return self._pooled(node, "aten::select_copy.int_out", x, 1, 0)

    def last_token(self, node: Node, x: Value, mask: Value) -> Value:
        a = self.a
        count = a.tensor_of("aten::sum.IntList_out", (mask, (1,), False, None), "LONG", 1)
        last = a.scalar_of(
            "executorch_prim::sub.Scalar", a.scalar_of("aten::_local_scalar_dense", count), 1
        )
        return self._pooled(node, "aten::select_copy.int_out", x, 1, last)

    def as_float32(self, node: Node, x: Value) -> Value:
        return self.cast(x, "FLOAT")
