"""Zoo models put through ONNX Runtime's own quantizers."""

from __future__ import annotations

import logging
from pathlib import Path

import onnx

from benchmarks.zoo import inputs
from benchmarks.zoo.core import Feed, read_tensors

_CALIBRATION_PICTURES = 16


def _feeds(source: Path) -> list[Feed]:
    return [read_tensors(folder, "input") for folder in sorted(source.glob("test_data_set_*"))]


def calibration_pictures(source: Path) -> list[Feed]:
    """For an ImageNet classifier. None of them is in its data sets."""
    (name,) = _feeds(source)[0]
    pictures = inputs.imagenet_scaled(inputs.pictures(100, _CALIBRATION_PICTURES, 224, 224))
    return [{name: picture[None]} for picture in pictures]


def static_int8(source: Path, path: Path) -> list[Feed]:
    """An ImageNet classifier in QDQ form, with int8 weights by channel.

    Activations are uint8: with int8 ones, ONNX Runtime is much slower on x86.
    """
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    batches = iter(calibration_pictures(source))

    class Pictures(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Feed | None:
            return next(batches, None)

    quantize_static(
        source / "model.onnx", path, Pictures(), per_channel=True, activation_type=QuantType.QUInt8
    )
    return _feeds(source)


def dynamic_int8(source: Path, path: Path) -> None:
    """With the quantizer's defaults."""
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source / "model.onnx")
    del model.graph.value_info[:]  # the quantizer transposes Gemm's weights, and not their types
    # It takes ONNX's Attention for ONNX Runtime's own, and writes an invalid node.
    attention = [node.name for node in model.graph.node if node.op_type == "Attention"]
    quantize_dynamic(model, path, nodes_to_exclude=attention)


def four_bit_weights(source: Path, path: Path) -> list[Feed]:
    """MatMulNBits with the defaults of the quantizer's command line: symmetric blocks of 32."""
    from onnxruntime.quantization import matmul_nbits_quantizer

    matmul_nbits_quantizer.logger.setLevel(logging.WARNING)
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        onnx.load(source / "model.onnx"), block_size=32, is_symmetric=True
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return _feeds(source)
