"""Modules of PyTorch by both of Onnxite's paths, beside eager PyTorch and Inductor.

python -m benchmarks.pytorch [--threads N]    # needs the `torch` extra, transformers, and C++
"""

import argparse
import statistics
import sys
import time

import torch
from torch import nn

import onnxite

_ROUNDS, _SECONDS, _TOLERANCE = 5, 0.3, 1e-4
_SETTLING_SECONDS = 0.25  # for which OpenMP's threads may spin after a turn


def _layer(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_layer(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_layer(width, width, 3, stride), nn.ReLU(inplace=True)),
            _layer(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if inputs == 4 * width else _layer(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet() -> tuple[nn.Module, list[torch.Tensor]]:
    """ResNet-50 as torchvision lays it out, with random weights."""
    layers, channels = [_layer(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            layers.append(_Bottleneck(channels, width, 2 if width > 64 and not block else 1))
            channels = 4 * width
    layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return nn.Sequential(*layers), [torch.randn(1, 3, 224, 224), torch.randn(2, 3, 160, 192)]


def bert() -> tuple[nn.Module, list[torch.Tensor]]:
    from transformers import BertModel

    inputs = [torch.randint(1000, 30000, shape) for shape in ((1, 128), (2, 24))]
    return BertModel.from_pretrained("google-bert/bert-base-uncased"), inputs


def _milliseconds(engines: dict[str, nn.Module], x: torch.Tensor) -> dict[str, float]:
    samples = {name: [] for name in engines}
    for _ in range(_ROUNDS):
        for name, engine in engines.items():
            time.sleep(_SETTLING_SECONDS)
            engine(x)
            end = time.perf_counter() + _SECONDS
            while (start := time.perf_counter()) < end:
                engine(x)
                samples[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def _error(got: object, want: object) -> float:
    got, want = (x if isinstance(x, torch.Tensor) else x[0] for x in (got, want))
    return float((got - want).abs().max() / want.abs().max())


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    threads, worst = parser.parse_args().threads, 0.0
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    print("| Model | Input | Path | ms | Over eager | Over Inductor | Error |")
    print("|---|---|---|--:|--:|--:|--:|")
    for make in (resnet, bert):
        module, inputs = make()
        module.eval()
        ours = {
            "`onnxite.compile`": onnxite.compile(
                module, example=inputs[0], dynamic=True, threads=threads
            ),
            "`torch.compile`": torch.compile(module, backend="onnxite"),
        }
        peers = {"eager": module, "Inductor": torch.compile(module, dynamic=False)}
        for x in inputs:
            errors = {name: _error(engine(x), module(x)) for name, engine in ours.items()}
            times = _milliseconds(ours | peers, x)
            for name, error in errors.items():
                ratios = " | ".join(f"{times[peer] / times[name]:.2f}x" for peer in peers)
                row = f"{make.__name__} | {list(x.shape)} | {name} | {times[name]:.3g} | {ratios}"
                print(f"| {row} | {error:.0e} |", flush=True)
            worst = max(worst, *errors.values())
    return 0 if worst <= _TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
