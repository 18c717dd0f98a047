"""Resize and GridSample."""

import numpy as np
import pytest

from onnxite.frontend.importer import import_model
from support import assert_matches, outputs_of, random, run_reference
from support.arrays import floats, ints
from support.nodes import check_feeds, node_model

MAPS = [{"x": random(1, 2, h, w)} for h, w in [(5, 7), (2, 33), (9, 10)]]
BY_SCALES, BY_SIZES = ["x", "", "scales"], ["x", "", "", "sizes"]


@pytest.mark.parametrize(
    "options", [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}]
)
def test_nearest_by_a_whole_factor_is_plain_addressing(options):
    model = node_model(
        "Resize", MAPS[0], {"scales": floats(1, 1, 2, 3)}, order=BY_SCALES, **options
    )
    (node,) = import_model(model).body.nodes
    n, c, h, w = node.axes
    assert node.output.type == "f32[x0, x1, 2*x2, 3*x3]"
    assert node.body.args == (n, c, h // 2, w // 3)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("scales", [(0.5, 1.5), (2, 0.7), (0.6, 1.3)])
def test_nearest(rounding, scales):
    check_feeds(
        "Resize", MAPS, {"scales": floats(1, 1, *scales)}, order=BY_SCALES, nearest_mode=rounding
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "antialias": 1, "keep_aspect_ratio_policy": "not_smaller"},
        {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
)
def test_interpolation_to_sizes_that_arrive_at_run_time(options):
    feeds = [{**feed, "sizes": sizes} for feed in MAPS for sizes in (ints(3, 17), ints(1, 4))]
    check_feeds("Resize", feeds, order=BY_SIZES, axes=[2, 3], **options)


def test_nan_does_not_cross_an_axis_that_turns_out_unchanged():
    feed = {"x": floats([1, 3], [np.nan, np.nan]), "scales": floats(1, 2)}
    (got,) = outputs_of(node_model("Resize", feed, order=BY_SCALES, mode="linear"), feed)
    assert_matches(got[0], floats(1, 1.5, 2.5, 3))


def test_cubic_overshoot_of_integers_saturates():
    feed, scales = {"x": np.array([[0, 0, 255, 255]], np.uint8)}, {"scales": floats(1, 2)}
    check_feeds("Resize", [feed], scales, order=BY_SCALES, mode="cubic", judge=run_reference)


@pytest.mark.parametrize(("op", "opset", "scale"), [("Upsample", 9, 1.5), ("Resize", 10, 0.6)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_older_forms(op, opset, scale, mode):
    check_feeds(op, MAPS, {"scales": floats(1, 1, 2, scale)}, opset=opset, mode=mode)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("nearest", 0), ("linear", 1), ("linear", 0)])
def test_grid_sample_far_outside_the_map(mode, corners, padding):
    feeds = [{**feed, "grid": 3 * random(1, 3, 9, 2)} for feed in MAPS]
    check_feeds("GridSample", feeds, mode=mode, padding_mode=padding, align_corners=corners)


def test_grid_sample_pads_at_infinite_coordinates():
    feed = {"x": random(1, 1, 2, 2), "grid": floats([[[np.inf, 0], [0, -1e30]]])}
    assert outputs_of(node_model("GridSample", feed), feed)[0].tolist() == [[[[0, 0]]]]
