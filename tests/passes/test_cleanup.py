"""What nothing reads is not computed."""

import onnx.parser

import onnxite
from onnxite.api import recipe_of
from onnxite.driver.compiler import stage_text

BRANCHES = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
g (bool c, float[n] x) => (float[n] y, int64[1] size) {
    y, z = If(c) <
        then_branch = t () => (float[] a, float[] b) { a = Neg(x)  b = Erf(x) },
        else_branch = e () => (float[] p, float[] q) {
            p = Abs(x)  r = Erf(x)  q = Concat<axis = 0>(r, r) }>
    size = Shape(z)
}""")


def test_of_a_branchs_unread_result_only_the_size_is_kept():
    recipe, model = recipe_of(BRANCHES), onnxite.compile(BRANCHES)
    assert "erf" not in stage_text(recipe.graph(), recipe.options, "optimized")
    assert [x.tolist() for x in model(True, [1, -2])] == [[-1, 2], [2]]
    assert [x.tolist() for x in model(False, [1, -2])] == [[1, 2], [4]]
