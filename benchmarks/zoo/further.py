"""More architectures, as a test of correctness. Nothing is tuned on them.

python -m benchmarks.zoo.further [NAME ...]
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers

from benchmarks.zoo import inputs
from benchmarks.zoo.catalog import minilm
from benchmarks.zoo.core import Entry, Feed, Hub, get_named, open_model, run
from benchmarks.zoo.exports import RESNET, Flat, decoder, export, pretrained, verified

Build = Callable[[Hub, Path], list[Feed]]
_TOKENS = {0: "batch", 1: "sequence"}


def _hidden(
    net: Any,
    path: Path,
    feeds: list[Feed],
    axes: dict[str, dict[int, str]],
    *outputs: str,
    **how: Any,
) -> list[Feed]:
    """Export a network that takes the feeds by keyword. The last feed is the sample."""
    names = outputs or ("last_hidden_state",)

    def forward(net: Any, *tensors: torch.Tensor) -> list[torch.Tensor]:
        result = net(**dict(zip(feeds[0], tensors, strict=True)))
        return [result[name] for name in names]

    module = Flat(net, forward)
    export(module, path, feeds[-1], names, axes, **how)
    return verified(module, path, feeds)


def _tokens(hub: Hub) -> list[Feed]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.repo, revision=hub.revision)
    batches = [inputs.prose(0, 3)], [inputs.prose(3, 2), inputs.prose(6, 1)]
    encoded = [tokenizer(texts, padding=True, return_tensors="np") for texts in batches]
    return [{name: batch[name] for name in ("input_ids", "attention_mask")} for batch in encoded]


def _whole(hub: Hub) -> Any:
    return pretrained(transformers.AutoModel, hub)


def text_encoder(hub: Hub, path: Path, **how: Any) -> list[Feed]:
    net, feeds = _whole(hub), _tokens(hub)
    net = net.get_encoder() if net.config.is_encoder_decoder else net
    return _hidden(net, path, feeds, dict.fromkeys(feeds[0], _TOKENS), **how)


def text_decoder(hub: Hub, path: Path, **how: Any) -> list[Feed]:
    """The decoder of an encoder-decoder, with cross-attention and no cache."""
    net, rng = _whole(hub).get_decoder(), np.random.default_rng(0)
    net.config.use_cache = False
    feeds: list[Feed] = [
        {
            "input_ids": rng.integers(0, 20000, (batch, length)),
            "encoder_hidden_states": rng.normal(0, 0.3, (batch, source, net.config.d_model)).astype(
                np.float32
            ),
        }
        for batch, length, source in ((1, 17, 50), (2, 5, 23))
    ]
    axes = {"input_ids": _TOKENS, "encoder_hidden_states": {0: "batch", 1: "source"}}
    return _hidden(net, path, feeds, axes, **how)


def whisper_encoder(hub: Hub, path: Path, **how: Any) -> list[Feed]:
    extractor = transformers.WhisperFeatureExtractor()
    sounds = [[inputs.voice(k, 48000, 16000) for k in range(batch)] for batch in (1, 2)]
    feeds = [dict(extractor(sound, sampling_rate=16000, return_tensors="np")) for sound in sounds]
    return _hidden(_whole(hub).get_encoder(), path, feeds, {"input_features": {0: "batch"}}, **how)


def wav2vec2(hub: Hub, path: Path, **how: Any) -> list[Feed]:
    feeds = [
        {"input_values": np.stack([inputs.voice(k, samples, 16000) * 8 for k in range(batch)])}
        for batch, samples in ((1, 24000), (2, 9001))
    ]
    net = pretrained(transformers.AutoModelForCTC, hub)
    return _hidden(net, path, feeds, {"input_values": _TOKENS}, "logits", **how)


def _pictures(*shapes: tuple[int, int, int]) -> list[Feed]:
    scaled = (inputs.imagenet_scaled(inputs.pictures(k, *s)) for k, s in enumerate(shapes))
    return [{"pixel_values": pixels} for pixels in scaled]


_PICTURE = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}


def dinov2(hub: Hub, path: Path, **how: Any) -> list[Feed]:
    return _hidden(_whole(hub), path, _pictures((1, 224, 224), (2, 112, 154)), _PICTURE, **how)


def detr(hub: Hub, path: Path, **how: Any) -> list[Feed]:
    """Its own backbone needs `timm`, so the zoo's ResNet-50 stands in. It detects nothing real."""
    backbone = pretrained(transformers.ResNetBackbone, RESNET, out_features=["stage4"])
    config = transformers.DetrConfig.from_pretrained(hub.repo, revision=hub.revision)
    config.backbone_config = backbone.config
    net = pretrained(transformers.DetrForObjectDetection, hub, config=config)
    net.model.backbone.model.load_state_dict(backbone.state_dict())
    feeds = _pictures((1, 256, 320), (2, 161, 130))
    return _hidden(net, path, feeds, _PICTURE, "logits", "pred_boxes", **how)


def kokoro(hub: Hub, path: Path) -> list[Feed]:
    """Cut where it takes the angles of a spectrum: rounding flips some by a whole turn, so ONNX
    Runtime itself is 0.6 from its own optimized run. The spectrum becomes an input, and the phase
    that it was made from an output.
    """
    scope = "/decoder/decoder/generator/"
    spectrum, phase = f"{scope}Concat_3_output_0", f"{scope}m_source/l_sin_gen/Resize_1_output_0"
    rng = np.random.default_rng(0)
    feeds: list[Feed] = [
        {
            "input_ids": np.array([[0, *rng.integers(43, 68, length), 0]]),
            "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
            "speed": np.array([speed], np.float32),
        }
        for length, speed in ((12, 1.0), (5, 1.2))
    ]
    model = onnx.load(hub.file("onnx/model.onnx"))
    declare = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    model.graph.output.extend(declare(name, shape=None) for name in (phase, spectrum))
    onnx.save(model, path)
    runtime = open_model(path)
    feeds = [feed | {"spectrum": run(runtime, feed)[spectrum]} for feed in feeds]
    model.graph.output.pop()
    model.graph.input.append(declare("spectrum", shape=[1, "bins", "frames"]))
    for node in model.graph.node:
        node.input[:] = ["spectrum" if name == spectrum else name for name in node.input]
    onnx.save(model, path)
    return feeds


def fused_minilm(path: Path, *, multi_head: bool) -> list[Feed]:
    """As ONNX Runtime's transformer optimizer rewrites it, with `com.microsoft` operators."""
    from onnxruntime.transformers import fusion_options, optimizer

    feeds = minilm("onnx/model.onnx", path)
    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    fused = optimizer.optimize_model(str(path), "bert", 12, 384, options, opt_level=0)
    fused.save_model_to_file(str(path))
    return feeds


def _entry(
    name: str, repo: str, licence: str, build: Callable[..., list[Feed]], **how: Any
) -> Entry:
    return Entry(name, repo, licence, partial(build, Hub(repo, "main"), **how))


_APACHE, _T5, _WHISPER = "Apache-2.0", "google-t5/t5-small", "openai/whisper-tiny"
ENTRIES = (
    _entry("t5-encoder", _T5, _APACHE, text_encoder, opset=14, dynamo=False),
    _entry("t5-decoder", _T5, _APACHE, text_decoder, opset=18, dynamo=True),
    _entry("whisper-encoder", _WHISPER, _APACHE, whisper_encoder, opset=17, dynamo=False),
    _entry("whisper-decoder", _WHISPER, _APACHE, text_decoder, opset=23, dynamo=True),
    _entry("distilgpt2", "distilbert/distilgpt2", _APACHE, decoder, opset=18, dynamo=True),
    _entry("dinov2", "facebook/dinov2-small", _APACHE, dinov2, opset=17, dynamo=False),
    _entry("wav2vec2", "facebook/wav2vec2-base-960h", _APACHE, wav2vec2, opset=14, dynamo=False),
    _entry(
        "mpnet",
        "sentence-transformers/all-mpnet-base-v2",
        _APACHE,
        text_encoder,
        opset=14,
        dynamo=False,
    ),
    _entry("roberta", "FacebookAI/roberta-base", "MIT", text_encoder, opset=14, dynamo=False),
    _entry("flan-t5-encoder", "google/flan-t5-small", _APACHE, text_encoder, opset=23, dynamo=True),
    _entry("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", _APACHE, kokoro),
    _entry("detr", "facebook/detr-resnet-50", _APACHE, detr, opset=17, dynamo=False),
    Entry("minilm-attention", inputs.MINILM.repo, _APACHE, partial(fused_minilm, multi_head=False)),
    Entry("minilm-multi-head", inputs.MINILM.repo, _APACHE, partial(fused_minilm, multi_head=True)),
)


if __name__ == "__main__":
    get_named(ENTRIES, "python -m benchmarks.zoo.further", "~/.cache/onnx-more")
