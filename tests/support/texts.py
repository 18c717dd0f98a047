"""Models in ONNX's text syntax."""

import onnx.parser

HEADER = '<ir_version: 10, opset_import: ["": 21, "example": 1]>\n'


def parsed(graph):
    return onnx.parser.parse_model(HEADER + graph)
