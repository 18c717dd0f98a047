"""MaxRoiPool, NonMaxSuppression and AveragePool: their types, their code and their import."""

import numpy as np
import pytest

import onnxite
from examples import detect
from onnxite import ops
from support import assert_agrees, assert_matches, compiled, random
from support.nodes import Fixed, check, model_and_feed


def shape_of(function, **types):
    return compiled(function, **types).outputs[0].shape


def roi_pool(x, rois):
    return ops.roi_pool(x, rois, (2, 3), 0.5)


def inception_tail(x):
    return ops.average_pool(x, (7, 7), pads=(0, 0, 1, 1))


def regions(count):
    rng = np.random.default_rng(count)
    return np.float32(np.c_[rng.integers(0, 2, count), rng.uniform(-8, 25, (count, 4))])


def candidates(batches, classes, boxes):
    rng = np.random.default_rng(boxes)
    scores = rng.integers(0, 9, (batches, classes, boxes)) / 8  # with many ties
    return np.float32(rng.uniform(1, 9, (batches, boxes, 4))), np.float32(scores)


def test_roi_pool_types():
    assert shape_of(roi_pool, x="f32[2, 5, 8, 9]", rois="f32[7, 5]") == (7, 5, 2, 3)
    assert shape_of(roi_pool, x="f32[n, c, h, w]", rois="f32[r, 5]") == ("r", "c", 2, 3)
    with pytest.raises(onnxite.OnnxiteError, match=r"expected \[regions, 5\]"):
        onnxite.trace(roi_pool, x="f32[2, 5, 8, 9]", rois="f32[7, 4]")


def test_roi_pool_tells_an_empty_bin_from_one_of_minus_infinity():
    model = compiled(lambda x, r: ops.roi_pool(x, r, (1, 2)), x="f32[1, 1, 2, 2]", r="f32[1, 5]")
    y = model(np.full((1, 1, 2, 2), -np.inf, np.float32), np.float32([[0, 0, 0, 3, 1]]))
    assert y.ravel().tolist() == [-np.inf, 0]


@pytest.mark.parametrize("image", [-1, 2, np.nan])
def test_roi_pool_refuses_a_batch_index_out_of_range(image):
    model = compiled(roi_pool, x="f32[2, 1, 4, 4]", rois="f32[1, 5]")
    with pytest.raises(onnxite.OnnxiteError, match="batch index is out of range"):
        model(random(2, 1, 4, 4), np.float32([[image, 0, 0, 1, 1]]))


def test_roi_pool_stays_on_the_map_for_absurd_corners():
    model = compiled(roi_pool, x="f32[1, 1, 4, 4]", rois="f32[2, 5]")
    rois = np.float32([[0, -1e30, np.nan, np.inf, 3], [0, 1e30, 1e30, -np.inf, 0]])
    x = random(1, 1, 4, 4)
    assert np.isin(model(x, rois), [0, *x.flat]).all()


def test_roi_pool_import():
    attributes = {"pooled_shape": [3, 2], "spatial_scale": 0.4}
    check(
        "MaxRoiPool", random(2, 9, 7, 8), regions(30), rtol=0, atol=0, **attributes, symbolic=True
    )


def test_nms_gives_a_number_of_rows_known_only_at_run_time():
    for boxes, scores in (("f32[1, 6, 4]", "f32[1, 2, 6]"), ("f32[b, k, 4]", "f32[b, c, k]")):
        model = compiled(lambda b, s: ops.non_max_suppression(b, s, 3), b=boxes, s=scores)
        (rows, columns), dtype = model.outputs[0].shape, model.outputs[0].dtype
        assert (type(rows), columns, dtype) == (str, 3, np.int64)


def test_nms_refuses_boxes_and_scores_that_differ_in_number():
    with pytest.raises(onnxite.OnnxiteError, match="numbers of boxes differ"):
        onnxite.trace(
            lambda b, s: ops.non_max_suppression(b, s, 3), b="f32[1, 6, 4]", s="f32[1, 2, 5]"
        )


def test_a_suppressed_box_suppresses_no_other():
    def select(boxes, scores):
        rows = ops.non_max_suppression(boxes, scores, 9, 0.2)
        return rows, ops.size(rows)

    model = compiled(select, boxes="f32[1, k, 4]", scores="f32[1, 1, k]")
    chain = np.float32([[[0, 0, 1, 2], [0, 1, 1, 3], [0, 2, 1, 4]]])
    rows, size = model(chain, np.float32([[[3, 2, 1]]]))
    assert (rows.tolist(), size) == ([[0, 0, 0], [0, 0, 2]], 6)
    assert model(chain[:, :0], random(1, 1, 0))[0].shape == (0, 3)


@pytest.mark.parametrize(("operand", "centred"), [(Fixed, 0), (np.asarray, 1)])
def test_nms_import(operand, centred):
    options = np.array([2**63 - 1]), np.float32([0.3]), np.float32([0.25])
    operands = *candidates(2, 3, 70), *map(operand, options)
    check("NonMaxSuppression", *operands, center_point_box=centred, symbolic=operand is not Fixed)


def test_average_pool_types():
    assert shape_of(inception_tail, x="f32[1, 8, 6, 6]") == (1, 8, 1, 1)
    assert shape_of(inception_tail, x="f32[n, 8, h, 7]") == ("n", 8, "h - 5", 2)
    with pytest.raises(onnxite.OnnxiteError, match="2-D window does not fit"):
        onnxite.trace(inception_tail, x="f32[1, 8, 6]")


@pytest.mark.parametrize("shape", ["f32[1, 9, 6, 6]", "f32[n, c, h, w]"])
def test_average_pool_divides_by_what_the_window_covers(shape):
    x = random(1, 9, 6, 6)
    assert_matches(compiled(inception_tail, x=shape)(x), x.mean((2, 3), keepdims=True))


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_average_pool_import_at_every_remainder(count_include_pad):
    attributes = {"kernel_shape": [3], "strides": [3], "pads": [2, 1], "dilations": [2]}
    options = {"ceil_mode": 1, "count_include_pad": count_include_pad, "symbolic": True}
    model, _ = model_and_feed("AveragePool", [random(1, 2, 5)], **attributes, **options)
    assert_agrees(model, *[{"in0_": random(2, 3, n)} for n in range(3, 20)])


def test_the_example_detector_agrees_with_onnx_runtime():
    scenes = detect.scene(121, 75, [(40, 8, "green"), (52, 100, "red")]), detect.scene(32, 32, [])
    assert_agrees(detect.detector(), *scenes, scenes[0] | {"threshold": np.array(0, np.float32)})


def test_the_example_detector_finds_the_squares(capsys):
    detect.main()
    printed = capsys.readouterr().out
    assert [printed.count(colour + " ") for colour in detect.COLOURS] == [2, 2, 1]
    assert "[8.0, 12.0, 19.0, 23.0]" in printed
