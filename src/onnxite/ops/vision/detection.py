"""Operators of object detectors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float32, int64
from onnxite.graph import Tensor, Writable, bind, compute, handwritten, require, same
from onnxite.loops import Builder
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Number, require_all, scalar, widened
from onnxite.symbolic import Dim, Expr, as_index

_FARTHEST_CORNER = 2.0**30


@onnx_op("MaxRoiPool")
@widened
def roi_pool(
    x: Tensor, rois: Tensor, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """The maximum over each bin of each region, as in Fast R-CNN. An empty bin gives 0.

    x is [batch, channels, height, width]; each row of rois is (batch index, x1, y1, x2, y2).
    """
    require(x.rank == 4, "expected [batch, channels, height, width]", x)
    require(rois.rank == 2 and sym.equal(rois.shape[1], 5), "expected [regions, 5]", rois)
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, f"pooled_shape is {pooled_shape}")
    images = compute(rois.shape[:1], lambda r: rois[r, 0])
    inside = lambda n: (n > -1) & (n < sym.cast(x.shape[0], n.dtype))
    require_all(images, inside, "a region's batch index is out of range", x)

    def corner(r: Expr, column: int) -> Expr:
        scaled = sym.cast(rois[r, column], float32) * spatial_scale
        scaled = sym.clamp(
            sym.select(sym.is_nan(scaled), 0, scaled), -_FARTHEST_CORNER, _FARTHEST_CORNER
        )
        whole = sym.apply("trunc", scaled)
        return as_index(sym.cast(whole + sym.apply("trunc", (scaled - whole) * 2), int64))

    def edges(axis: int) -> Tensor:
        """[region, bin, start or stop] along the height (axis 0) or the width."""

        def edge(r: Expr, cell: Expr, is_stop: Expr) -> Expr:
            first, last = corner(r, 2 - axis), corner(r, 4 - axis)
            width = sym.cast(sym.maximum(last - first + 1, 1), float32) / pooled_shape[axis]
            offset = sym.cast(cell + is_stop, float32) * width
            rounded = sym.select(is_stop > 0, sym.apply("ceil", offset), sym.apply("floor", offset))
            return sym.clamp(first + as_index(sym.cast(rounded, int64)), 0, x.shape[2 + axis])

        return compute((rois.shape[0], pooled_shape[axis], 2), edge)

    rows, columns = edges(0), edges(1)

    def element(r: Expr, c: Expr, i: Expr, j: Expr) -> Expr:
        top, left = as_index(rows[r, i, 0]), as_index(columns[r, j, 0])
        height, width = as_index(rows[r, i, 1]) - top, as_index(columns[r, j, 1]) - left
        image = sym.cast(images[r], int64)
        largest = sym.reduce("max", (height, width), lambda h, w: x[image, c, top + h, left + w])
        return sym.select((height > 0) & (width > 0), largest, 0)

    return compute((rois.shape[0], x.shape[1], *pooled_shape), element)


def _corners(boxes: Tensor, centred: bool) -> Tensor:
    """[batch, 4, box]: the low corner's two coordinates, then the high one's."""

    def element(n: Expr, part: Expr, i: Expr) -> Expr:
        a, b = boxes[n, i, part % 2], boxes[n, i, part % 2 + 2]
        low, high = (a - b / 2, a + b / 2) if centred else (sym.minimum(a, b), sym.maximum(a, b))
        return sym.select(part < 2, low, high)

    return compute((boxes.shape[0], 4, boxes.shape[1]), element)


def _overlaps(a: Sequence[Expr], b: Sequence[Expr], threshold: Expr) -> Expr:
    """Whether intersection over union exceeds the threshold. A box with no area overlaps none."""
    height, width = (sym.minimum(a[i + 2], b[i + 2]) - sym.maximum(a[i], b[i]) for i in range(2))
    shared = height * width
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return (height > 0) & (width > 0) & (union > 0) & (shared / union > threshold)


def _select_greedily(
    corners: Tensor, scores: Tensor, limit: Dim, iou: Expr, floor: Expr | None
) -> tuple[Tensor, Tensor]:
    """For each pair of batch and class: the boxes kept, best first, and how many they are."""
    batches, classes, boxes = scores.shape

    def write(
        b: Builder, task: Expr, kept: Writable, counts: Writable, heap: Writable, edges: Writable
    ) -> None:
        n, c = task // classes, task % classes
        size, count = b.variable(0, "size"), b.variable(0, "count")

        def precedes(i: Expr, j: Expr) -> Expr:
            first, second = scores[n, c, i], scores[n, c, j]
            return (first > second) | (sym.equal(first, second) & (i < j))

        def sink(start: Dim) -> None:
            at, box = b.variable(0, "at"), b.let(heap[task, start])
            b.assign(at, start)
            with b.forever():
                left = b.let(2 * at + 1)
                b.break_if(left >= size)
                right = b.let(sym.minimum(left + 1, size - 1))
                child = b.let_index(
                    sym.select(precedes(heap[task, right], heap[task, left]), right, left)
                )
                b.break_if(precedes(box, heap[task, child]))
                heap[task, at] = heap[task, child]
                b.assign(at, child)
            heap[task, at] = box

        with b.loop(boxes) as i:
            score = scores[n, c, i]
            with b.when(~sym.is_nan(score) if floor is None else score > floor):
                heap[task, size] = i
                b.assign(size, size + 1)
        parents = b.let(size // 2)
        with b.loop(parents) as i:
            sink(parents - 1 - i)
        with b.forever():
            b.break_if((size <= 0) | (count >= limit))
            best = b.let(heap[task, 0])
            b.assign(size, size - 1)
            heap[task, 0] = heap[task, size]
            sink(0)
            box = [b.let(corners[n, part, best]) for part in range(4)]
            clash = lambda k: _overlaps(box, [edges[task, part, k] for part in range(4)], iou)
            with b.when(~sym.reduce("max", [b.let(count)], clash)):
                kept[task, count] = best
                for part in range(4):
                    edges[task, part, count] = box[part]
                b.assign(count, count + 1)
        counts[task] = count

    tasks = batches * classes
    outputs = [
        (int64, (tasks, limit)),
        (int64, (tasks,)),
        (int64, (tasks, boxes)),
        (corners.dtype, (tasks, 4, limit)),
    ]
    kept, counts, _, _ = handwritten(write, outputs, tasks=tasks, work=boxes * 32)
    return kept, counts


@onnx_op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Number | None = None,
    iou_threshold: Number | None = None,
    score_threshold: Number | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    """Rows of (batch, class, box) for the boxes that no better one overlaps; int64 [n, 3].

    boxes is [batch, box, 4] and scores is [batch, class, box]. A score equal to `score_threshold`
    is dropped, and equal scores go lowest index first.
    """
    require(boxes.rank == 3 and sym.equal(boxes.shape[2], 4), "expected [batch, box, 4]", boxes)
    require(scores.rank == 3, "expected [batch, class, box]", scores)
    same(boxes.shape[0], scores.shape[0], "the batch sizes differ", boxes, scores)
    same(boxes.shape[1], scores.shape[2], "the numbers of boxes differ", boxes, scores)
    most = as_index(0 if max_output_boxes_per_class is None else scalar(max_output_boxes_per_class))
    limit = bind(sym.clamp(most, 0, scores.shape[2]))
    iou = scalar(0.0 if iou_threshold is None else iou_threshold, boxes.dtype)
    require((iou >= 0) & (iou <= 1), "iou_threshold must be between 0 and 1")
    floor = None if score_threshold is None else scalar(score_threshold, scores.dtype)
    kept, counts = _select_greedily(_corners(boxes, center_point_box), scores, limit, iou, floor)
    classes = scores.shape[1]

    def write(b: Builder, _: Expr, rows: Writable) -> None:
        row = b.variable(0, "row")
        with b.loop(counts.shape[0]) as task, b.loop(counts[task]) as k:
            for column, value in enumerate((task // classes, task % classes, kept[task, k])):
                rows[row, column] = value
            b.assign(row, row + 1)

    total = bind(sym.reduce("add", counts.shape, lambda task: counts[task]))
    return handwritten(write, [(int64, (total, 3))])[0]
