"""The arithmetic that operations are lowered to, and the portable kernel for each piece of it."""

from dataclasses import dataclass, field
from typing import Any

from edgemake.graph.layout import Format
from edgemake.linker.assembly import Assembly, Value


@dataclass(frozen=True, eq=False)
class Matrix:
    """A product's constant operand, [rows, columns]; for portable kernels, [columns, rows]."""

    values: Value
    bias: Value | None = None
    scale: Value | None = None
    form: Format | None = None


@dataclass(frozen=True, eq=False)
class Primitive:
    """`op` is linear, matmul, reshape, slice, transpose, concat, cast, softmax, or element-wise."""

    op: str
    inputs: tuple[Value, ...]
    result: Value
    settings: dict[str, Any] = field(default_factory=dict)


def as_kernels(a: Assembly, primitive: Primitive) -> None:
    inputs, result, settings = primitive.inputs, primitive.result, primitive.settings
    x, op = inputs[0], primitive.op

    def finish(operator: str, *arguments: Any) -> None:
        a.kernel(f"aten::{operator}", *arguments, result, result)

    match op:
        case "linear":
            matrix, rows = settings["matrix"], settings["rows"]
            flat, shape = a.reshape(x, rows, x.shape[-1]), (rows, result.shape[-1])
            product = ("aten::mm.out", (flat, matrix.values))
            biased = ("aten::addmm.out", (matrix.bias, flat, matrix.values, 1, 1))
            operator, arguments = biased if matrix.bias else product
            finish(
                "view_copy.out", a.tensor_of(operator, arguments, x.dtype, *shape), result.extents
            )
        case "matmul":
            x, y = (a.reshape(each, *each.shape[1:]) for each in inputs)
            if settings.get("transposed"):
                shape3 = (y.shape[0], y.shape[2], y.shape[1])
                y = a.tensor_of("aten::permute_copy.out", (y, (0, 2, 1)), y.dtype, *shape3)
            batched = a.tensor_of("aten::bmm.out", (x, y), x.dtype, *result.shape[1:])
            finish("view_copy.out", batched, result.extents)
        case "reshape":
            finish("view_copy.out", x, result.extents)
        case "slice":
            axis, start = settings["axis"], settings["start"]
            finish("slice_copy.Tensor_out", x, axis, start, start + result.bounds[axis], 1)
        case "transpose":
            finish("permute_copy.out", x, settings["order"])
        case "concat":
            finish("cat.out", list(inputs), settings["axis"])
        case "cast":
            finish("_to_copy.out", x, False, None)
        case "softmax":
            finish("_softmax.out", x, -1, False)
        case "gelu":
            finish("gelu.out", x, "none")
        case "square":
            finish("mul.out", x, x)
        case _:
            finish(f"{op}.out", *inputs, *[1] * (op in ("add", "sub")))
