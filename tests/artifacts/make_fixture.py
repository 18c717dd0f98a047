"""Write the fixture for the current artifact format: `python tests/artifacts/make_fixture.py`.

Once a release has written a format, its fixture is never made again: it stands for users' files.
The model touches each part of the interface between a loader and old code: the pool, weights, a
symbolic and a data-dependent size, a failed check, a loop, a sequence, and a host operator.
"""

from pathlib import Path

import onnx.parser

import onnxite
from onnxite.runtime.artifact import FORMAT

MODEL = """
<ir_version: 10, opset_import: ["" : 21], metadata_props: ["purpose": "fixture"]>
fixture (float[n, 2] x, int64 trips, string[k] words)
    => (float[n, 2] y, int64[2, m] positive, seq(float) both, float[k] numbers)
<float[2, 2] w = {1, 2, 3, 4}, float zero = {0}>
{
    y = Loop(trips, "", x) <body = step (int64 i, bool go, float[] v) => (bool on, float[] u) {
        on = Identity(go)
        u = MatMul(v, w)
    }>
    above = Greater(x, zero)
    positive = NonZero(above)
    both = SequenceConstruct(x, y)
    numbers = Cast<to = 1>(words)
}
"""

if __name__ == "__main__":
    model = onnxite.compile(onnx.parser.parse_model(MODEL), target="x86-64-v2", cache=False)
    model.save(Path(__file__).with_name(f"format-{FORMAT}.oxt"))
