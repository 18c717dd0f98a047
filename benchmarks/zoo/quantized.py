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


def static_int8(source: Path, path: Path) -> list[Feed]:
    """An ImageNet classifier in QDQ form, with int8 weights by channel.

    Activations are uint8: with int8 ones, ONNX Runtime is much slower on x86.
    """
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    feeds = _feeds(source)
    (name,) = feeds[0]
    pictures = inputs.imagenet_scaled(inputs.pictures(100, _CALIBRATION_PICTURES, 224, 224))
    batches = ({name: picture[None]} for picture in pictures)

    class Pictures(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Feed | None:
            return next(batches, None)

    quantize_static(
        source / "model.onnx", path, Pictures(), per_channel=True, activation_type=QuantType.QUInt8
    )
    return feeds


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
