"""A two-stage detector as one compiled model: it proposes bright squares, then names their colours.

Neither the picture's size nor the number of detections is known until it runs.
"""

import numpy as np
import onnx

import onnxite

COLOURS = ("red", "green", "blue")

DETECTOR = """
<ir_version: 10, opset_import: ["" : 21]>
detect (float[1, 3, height, width] picture, float threshold)
    => (float[n, 4] boxes, float[n, 3] colours, int64 count)
<
    int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 most = {20},
    int64[3] flat = {1, 1, -1}, int64[1] first = {0}, int64[1] last = {1},
    float origin = {0}, float overlap = {0.1}, float stride = {4}, float sharpness = {8},
    float[4] anchor = {-4, -4, 7, 7}
>
{
    # Features at a quarter of the resolution. The padding covers a ragged last row and column.
    features = AveragePool <kernel_shape = [4, 4], strides = [4, 4], pads = [0, 0, 3, 3]> (picture)

    # Stage one: score each cell by how bright it and its surroundings are.
    red, green, blue = Split <axis = 1, num_outputs = 3> (features)
    bright = Max(red, green, blue)
    near = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (bright)
    objectness = Mean(bright, near)
    scores = Reshape(objectness, flat)

    # One box for each cell, as (x1, y1, x2, y2), kept inside the picture.
    cells = Size(objectness)
    cell = Range(zero, cells, one)
    columns = Shape <start = 3> (features)
    column = Mod(cell, columns)
    row = Div(cell, columns)
    x = Unsqueeze(column, last)
    y = Unsqueeze(row, last)
    grid = Concat <axis = 1> (x, y, x, y)
    real_grid = Cast <to = 1> (grid)
    places = Mul(real_grid, stride)
    anchors = Sum(places, anchor)
    w = Shape <start = 3> (picture)
    h = Shape <start = 2, end = 3> (picture)
    extent = Concat <axis = 0> (w, h, w, h)
    edge = Cast <to = 1> (extent)
    not_before = Max(anchors, origin)
    proposals = Min(not_before, edge)
    batch = Unsqueeze(proposals, first)
    selected = NonMaxSuppression(batch, scores, most, overlap, threshold)
    kept = Gather <axis = 1> (selected, two)
    boxes = Gather(proposals, kept)
    count = Size(kept)

    # Stage two: pool the features under each box, and classify them.
    image_index = Gather <axis = 1> (selected, first)
    real_index = Cast <to = 1> (image_index)
    regions = Concat <axis = 1> (real_index, boxes)
    pooled = MaxRoiPool <pooled_shape = [2, 2], spatial_scale = 0.25> (features, regions)
    summary = GlobalAveragePool(pooled)
    evidence = Flatten(summary)
    logits = Mul(evidence, sharpness)
    colours = Softmax(logits)
}
"""


def detector():
    return onnx.parser.parse_model(DETECTOR)


def scene(height, width, squares):
    """Dim noise, with a 12-pixel square at each (x, y, colour)."""
    picture = np.random.default_rng(0).uniform(0, 0.2, (1, 3, height, width)).astype(np.float32)
    for x, y, colour in squares:
        picture[0, COLOURS.index(colour), y : y + 12, x : x + 12] += 0.8
    return {"picture": picture, "threshold": np.array(0.7, np.float32)}


def main():
    model = onnxite.compile(detector())
    print(*model.outputs, sep="\n")
    for feed in (
        scene(64, 96, [(8, 12, "red"), (60, 40, "blue")]),
        scene(121, 75, [(40, 8, "green"), (4, 64, "green"), (52, 100, "red")]),
        scene(32, 32, []),
    ):
        boxes, colours, count = model(**feed)
        print(f"\n{count} found in a picture of {feed['picture'].shape[2:]}")
        for box, chances in zip(boxes, colours, strict=True):
            print(f"  {COLOURS[chances.argmax()]:<6}{chances.max():.2f} at {box.tolist()}")


if __name__ == "__main__":
    main()
