"""Boxes cut from images and resized, as TensorFlow's converters write it."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import (
    integers,
    require_all,
    require_shape,
    truncated_index,
    widened,
)
from onnxite.symbolic import Dim, Expr, apply, as_index


def _source(first: Expr, last: Expr, i: Expr, count: Dim, size: Dim) -> Expr:
    """Where sample `i` of `count` lies. The ends are exact, so that rounding keeps them inside."""
    edge, gaps, steps = (sym.cast(as_index(n), first.dtype) for n in (size - 1, count - 1, i))
    inner = first * edge + steps * ((last - first) * edge / gaps)
    spread = sym.select(sym.equal(i, count - 1), last * edge, inner)
    return sym.select(sym.equal(count, 1), (first + last) * 0.5 * edge, spread)


@onnx_op("CropAndResize", domain=DOMAIN)
@widened
def crop_and_resize(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    crop_size: Tensor,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    """A box is top, left, bottom and right, as shares of the image."""
    require(mode.lower() in ("bilinear", "nearest"), f"mode {mode!r} is unknown")
    require(x.rank == 4 and images.rank == 1, "expected images, and a vector of indices", x, images)
    require(x.dtype.is_float and boxes.dtype is x.dtype, "expected floats of one type", x, boxes)
    require_shape(boxes, "rois", images.shape[0], 4)
    require_shape(crop_size, "crop_size", 2)
    require_all(
        images, lambda n: sym.within(as_index(n), x.shape[0]), "an index is out of range", x
    )
    counts, sizes = [bind(n, likely=14) for n in integers(crop_size)], x.shape[2:]

    def element(box: Expr, channel: Expr, *at: Expr) -> Expr:
        points = [
            _source(boxes[box, d], boxes[box, d + 2], at[d], counts[d], sizes[d]) for d in (0, 1)
        ]
        is_inside = sym.all_of(
            (point >= 0) & (point <= sym.cast(as_index(size - 1), point.dtype))
            for point, size in zip(points, sizes, strict=True)
        )

        def pixel(*place: Expr) -> Expr:
            # In a huge image, the float nearest the last index may lie past it.
            rows = (
                sym.minimum(truncated_index(p), n - 1) for p, n in zip(place, sizes, strict=True)
            )
            return x[images[box], channel, *rows]

        if mode.lower() == "nearest":
            return sym.branch(
                is_inside, pixel(*(apply("floor", p + 0.5) for p in points)), extrapolation_value
            )
        (top, left), (bottom, right) = (
            [apply(how, p) for p in points] for how in ("floor", "ceil")
        )
        upper, lower = (
            pixel(row, left) + (pixel(row, right) - pixel(row, left)) * (points[1] - left)
            for row in (top, bottom)
        )
        return sym.branch(
            is_inside, upper + (lower - upper) * (points[0] - top), extrapolation_value
        )

    return compute([images.shape[0], x.shape[1], *counts], element)
