"""Write the fixture for the current artifact format: `python tests/artifacts/make_fixture.py`.

Once a release has written a format, its fixture is never made again: it stands for users' files.
The model touches each part of the interface between a loader and old code: the pool, weights, a
symbolic and a data-dependent size, a failed check, a loop, a sequence, and a host operator.
A second has states: caches in blocks, and one that is replaced. It has code for two CPUs.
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

STREAM = """
<ir_version: 11, opset_import: ["" : 23]>
stream (float[1, 1, s, 8] x, float[1, 1, p, 8] past_k, float[1, 1, p, 8] past_v, float[1] h)
    => (float[] y, float[] present_k, float[] present_v, float[] hn)
<float one = {1}>
{
    y, present_k, present_v = Attention(x, x, x, "", past_k, past_v)
    hn = Add(h, one)
}
"""

if __name__ == "__main__":
    for text, suffix, state in (MODEL, "", False), (STREAM, "-stream", True):
        target = ["x86-64-v2", "x86-64-v3"] if state else "x86-64-v2"
        proto = onnx.parser.parse_model(text)
        model = onnxite.compile(proto, target=target, cache=False, state=state)
        model.save(Path(__file__).with_name(f"format-{FORMAT}{suffix}.oxt"))
