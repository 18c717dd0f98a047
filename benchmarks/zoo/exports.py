"""Models exported from PyTorch. Imported only when one of them is built."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.zoo import inputs
from benchmarks.zoo.core import SMOLLM, Feed, Hub, ZooError, deviation, open_model

Axes = Mapping[str, Mapping[int, str]]
Forward = Callable[..., Sequence[torch.Tensor]]

RESNET = Hub("microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19")
VIT = Hub("google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3")
DISTILBERT = Hub(
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "714eb0fa89d2f80546fda750413ed43d93601a13",
)


class Flat(torch.nn.Module):
    """Gives a network the plain tensors-in, tensors-out form the exporters want."""

    def __init__(self, net: torch.nn.Module, forward: Forward) -> None:
        super().__init__()
        self.net = net
        self._forward = forward
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._forward(self.net, *tensors))


def pretrained(loader: Any, hub: Hub, **options: Any) -> Any:
    return loader.from_pretrained(hub.repo, revision=hub.revision, dtype=torch.float32, **options)


def _tensors(feed: Feed) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(array) for array in feed.values())


def export(
    module: Flat,
    path: Path,
    sample: Feed,
    outputs: Sequence[str],
    axes: Axes,
    *,
    opset: int,
    dynamo: bool,
) -> None:
    """Export with either exporter. No dynamic axis of `sample` may be 0 or 1."""
    options: dict[str, Any]
    if dynamo:
        shapes = tuple(dict(axes.get(name, {})) for name in sample)
        options = {"dynamic_shapes": (shapes,), "external_data": False}
    else:
        options = {"dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            module,
            _tensors(sample),
            str(path),
            input_names=list(sample),
            output_names=list(outputs),
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **options,
        )


def verified(module: Flat, path: Path, feeds: list[Feed]) -> list[Feed]:
    """Refuse an export that disagrees with PyTorch, as one with a frozen shape does."""
    runtime = open_model(path)
    for k, feed in enumerate(feeds):
        with torch.no_grad():
            expected = [tensor.numpy() for tensor in module(*_tensors(feed))]
        error = deviation(expected, runtime.run(None, feed))
        if not error < 1e-3:
            raise ZooError(f"data set {k} differs from PyTorch by {error:.1e}")
    return feeds


def _classifier(net: Any, path: Path, *, opset: int, dynamo: bool) -> list[Feed]:
    module = Flat(net, lambda net, pixels: [net(pixel_values=pixels).logits])
    feeds = [
        {"pixel_values": inputs.imagenet_scaled(inputs.pictures(k, batch, 224, 224))}
        for k, batch in enumerate((1, 4, 3))
    ]
    axes = {"pixel_values": {0: "batch"}, "logits": {0: "batch"}}
    export(module, path, feeds[2], ["logits"], axes, opset=opset, dynamo=dynamo)
    return verified(module, path, feeds)


def resnet50(path: Path) -> list[Feed]:
    net = pretrained(transformers.ResNetForImageClassification, RESNET)
    return _classifier(net, path, opset=17, dynamo=False)


def mobilenetv2(path: Path) -> list[Feed]:
    """Random weights, with batch-norm statistics measured on seeded pictures."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    net = transformers.MobileNetV2ForImageClassification(config)
    rng = np.random.default_rng(0)

    def fill(tensor: torch.Tensor, mean: float, spread: float) -> None:
        tensor.copy_(torch.from_numpy(rng.normal(mean, spread, tuple(tensor.shape))))

    with torch.no_grad():
        for layer in net.modules():
            if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear)):
                fill(layer.weight, 0, (2 / layer.weight[0].numel()) ** 0.5)
                if layer.bias is not None:
                    fill(layer.bias, 0, 0.1)
            elif isinstance(layer, torch.nn.BatchNorm2d):
                # A positive shift leaves most units active, which keeps this
                # untrained stack from magnifying rounding errors.
                fill(layer.weight, 1, 0.1)
                fill(layer.bias, 1, 0.3)
                layer.momentum = 1.0
        images = inputs.imagenet_scaled(inputs.pictures(100, 16, 224, 224))
        net.train()(torch.from_numpy(images))
    return _classifier(net, path, opset=13, dynamo=False)


def vit_base(path: Path) -> list[Feed]:
    net = pretrained(transformers.ViTForImageClassification, VIT)
    return _classifier(net, path, opset=20, dynamo=True)


def distilbert(path: Path) -> list[Feed]:
    net = pretrained(transformers.DistilBertForSequenceClassification, DISTILBERT)
    module = Flat(net, lambda net, ids, mask: [net(ids, attention_mask=mask).logits])
    feeds = [  # MiniLM has the same uncased BERT vocabulary
        inputs.encoder_tokens(inputs.MINILM, lengths, start=6)
        for lengths in ([128], [11], [45, 17, 30])
    ]
    axes = {name: {0: "batch", 1: "sequence"} for name in feeds[0]}
    export(module, path, feeds[2], ["logits"], axes, opset=23, dynamo=True)
    return verified(module, path, feeds)


def _decode(
    net: Any,
    ids: torch.Tensor,
    mask: torch.Tensor,
    positions: torch.Tensor,
    *past: torch.Tensor,
) -> list[torch.Tensor]:
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    result = net(
        input_ids=ids,
        attention_mask=mask,
        position_ids=positions,
        past_key_values=cache,
        use_cache=True,
    )
    present = [t for layer in cache.layers for t in (layer.keys, layer.values)]
    return [result.logits, *present]


def decoder(hub: Hub, path: Path, *, opset: int, dynamo: bool) -> list[Feed]:
    """A causal language model as one graph that serves both prefill and decode."""
    net = pretrained(transformers.AutoModelForCausalLM, hub, attn_implementation="eager")
    config = net.config
    layers = config.num_hidden_layers
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads
    past = inputs.cache_names("past_key_values", layers)
    present = inputs.cache_names("present", layers)
    sample: Feed = {
        "input_ids": np.ones((2, 5), np.int64),
        "attention_mask": np.ones((2, 12), np.int64),
        "position_ids": np.tile(np.arange(7, 12, dtype=np.int64), (2, 1)),
        **{name: np.zeros((2, heads, 7, head_size), np.float32) for name in past},
    }
    axes = {
        "input_ids": {0: "batch", 1: "sequence"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "sequence"},
        "logits": {0: "batch", 1: "sequence"},
        **{name: {0: "batch", 2: "past"} for name in past},
        **{name: {0: "batch", 2: "total"} for name in present},
    }
    module = Flat(net, _decode)
    export(module, path, sample, ["logits", *present], axes, opset=opset, dynamo=dynamo)
    feeds = inputs.decoder_feeds(path, hub, layers, heads, head_size)
    return verified(module, path, feeds)


def smollm2(path: Path) -> list[Feed]:
    return decoder(SMOLLM, path, opset=18, dynamo=True)
