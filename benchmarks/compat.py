"""Run packages written for ONNX Runtime, first on it and then on Onnxite alone: `make compat`.

python benchmarks/compat.py record FOLDER    # with ONNX Runtime installed
python benchmarks/compat.py check FOLDER     # with it uninstalled
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from onnxite.tools.compare import difference

Results = dict[str, np.ndarray]

SENTENCE = "The quick brown fox jumps over the lazy dog."
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOLERANCE = 1e-3  # of floats, as `onnxite verify` measures; text and integers must be equal


def rapidocr(folder: Path) -> Results:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    picture = Image.new("RGB", (900, 200), "white")
    text = f"{SENTENCE}\nInvoice 2048: total 317.50"
    ImageDraw.Draw(picture).text((20, 30), text, "black", ImageFont.load_default(36), spacing=40)
    lines, _ = RapidOCR()(np.array(picture))
    boxes, texts, scores = map(np.array, zip(*lines, strict=True))
    return {"boxes": boxes, "text": texts, "scores": scores}


def piper(folder: Path) -> Results:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    repository, file = VOICE
    voice = PiperVoice.load(*(hf_hub_download(repository, f) for f in (file, f"{file}.json")))
    (chunk,) = voice.synthesize(SENTENCE, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return {"audio": chunk.audio_float_array, "rate": np.array(chunk.sample_rate)}


def faster_whisper(folder: Path) -> Results:
    """Its voice detection, on the sentence that Piper spoke on ONNX Runtime, twice."""
    from faster_whisper.vad import get_speech_timestamps, get_vad_model

    spoken = np.load(folder / "piper.npz")
    times = np.arange(0, len(spoken["audio"]), spoken["rate"] / 16000)
    speech, pause = np.interp(times, np.arange(len(spoken["audio"])), spoken["audio"]), [0] * 48000
    audio = np.concatenate([pause, speech, pause, speech]).astype(np.float32)
    spans = [(span["start"], span["end"]) for span in get_speech_timestamps(audio)]
    return {"spans": np.array(spans), "speech": get_vad_model()(audio[: len(audio) // 512 * 512])}


def fastembed(folder: Path) -> Results:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(
        name, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=name), dim=384
    )
    model = TextEmbedding(name, cache_dir=str(folder / "fastembed"))
    return {"embeddings": np.array(list(model.embed([SENTENCE, "Hello.", "A third, longer one"])))}


PACKAGES: list[Callable[[Path], Results]] = [rapidocr, piper, faster_whisper, fastembed]


def compare(got: np.ndarray, want: np.ndarray) -> tuple[bool, str]:
    if got.shape != want.shape or not want.size:
        return False, f"shape {got.shape}, against {want.shape}"
    if want.dtype.kind != "f":
        return np.array_equal(got, want), str(got.tolist())
    found = difference(got, want, TOLERANCE)
    return found.matches, f"error {found.error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=["record", "check"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.step == "check":
        if importlib.util.find_spec("onnxruntime"):
            parser.error("uninstall ONNX Runtime first")
        import onnxite.ort

        onnxite.ort.install()
    failures = 0
    for package in PACKAGES:
        start, file = time.perf_counter(), args.folder / f"{package.__name__}.npz"
        results = package(args.folder)
        print(f"{package.__name__} ({args.step}): {time.perf_counter() - start:.1f} s", flush=True)
        if args.step == "record":
            np.savez(file, **results)
            continue
        for name, want in np.load(file).items():
            agrees, detail = compare(results[name], want)
            failures += not agrees
            print(f"  {name}: {'same' if agrees else 'DIFFERS'}, {detail}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
