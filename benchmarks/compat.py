"""Run packages written for ONNX Runtime, first on it and then on Onnxite alone: `make compat`.

python benchmarks/compat.py record FOLDER    # with ONNX Runtime installed
python benchmarks/compat.py beside FOLDER    # on Onnxite, with it still installed
python benchmarks/compat.py check FOLDER     # on Onnxite, with it uninstalled
"""

from __future__ import annotations

import argparse
import importlib.util
import inspect
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.tools.compare import difference

Results = dict[str, np.ndarray]

SENTENCE = "The quick brown fox jumps over the lazy dog."
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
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


def _optimum(task: str, name: str, folder: Path, use: Callable[[Any, Any], Any]) -> Results:
    """The first step exports the model. Each runs it with IO binding and without."""
    import optimum.onnxruntime
    from transformers import AutoTokenizer

    kind, home = getattr(optimum.onnxruntime, f"ORTModelFor{task}"), folder / task
    if not home.exists():
        kind.from_pretrained(name, export=True).save_pretrained(home)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "left" if task == "CausalLM" else "right"
    texts = [f"translate English to German: {SENTENCE}", "It was a fine"]
    feeds = tokenizer(texts, padding=True, return_tensors="pt")
    models = {"plain": False, "bound": True}
    return {
        way: use(kind.from_pretrained(home, use_io_binding=binds), feeds).numpy()
        for way, binds in models.items()
    }


def _first_output(model: Any, feeds: Any) -> Any:
    return model(**feeds)[0]


def _generated(model: Any, feeds: Any) -> Any:
    return model.generate(**feeds, max_new_tokens=12, do_sample=False)


def optimum_features(folder: Path) -> Results:
    return _optimum("FeatureExtraction", ENCODER, folder, _first_output)


def optimum_classes(folder: Path) -> Results:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return _optimum("SequenceClassification", name, folder, _first_output)


def optimum_causal(folder: Path) -> Results:
    return _optimum("CausalLM", "distilbert/distilgpt2", folder, _generated)


def optimum_translation(folder: Path) -> Results:
    return _optimum("Seq2SeqLM", "google-t5/t5-small", folder, _generated)


def sentence_transformers(folder: Path) -> Results:
    from sentence_transformers import SentenceTransformer

    if not (home := folder / "sentences").exists():
        SentenceTransformer(ENCODER, backend="onnx").save_pretrained(str(home))
    return {"embeddings": SentenceTransformer(str(home), backend="onnx").encode([SENTENCE, "Hi."])}


def magika(folder: Path) -> Results:
    from magika import Magika

    page = f"<html><body>{f'<p>{SENTENCE}</p>' * 20}</body></html>"
    found = [Magika().identify_bytes(x.encode()) for x in (page, inspect.getsource(argparse))]
    labels, scores = zip(*((str(x.output.label), x.score) for x in found), strict=True)
    return {"labels": np.array(labels), "scores": np.array(scores)}


def chromadb(folder: Path) -> Results:
    """Its default embedding, with the files taken from the hub, and not from its own bucket."""
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2
    from huggingface_hub import hf_hub_download

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = folder / "chroma"
    (home := folder / "chroma" / "onnx").mkdir(parents=True, exist_ok=True)
    tokens = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"
    for file in ("onnx/model.onnx", "config.json", *tokens):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), home / Path(file).name)
    return {"embeddings": np.array(ONNXMiniLM_L6_V2()([SENTENCE, "Hello."]))}


def pymupdf4llm(folder: Path) -> Results:
    """Its analysis of a page's layout."""
    import pymupdf
    import pymupdf4llm

    rows = "".join(f"<tr><td>Item {i}</td><td>{i * 17}</td></tr>" for i in range(5))
    text = f"<h1>Report</h1><p>{SENTENCE * 6}</p><h2>Costs</h2><table border=1>{rows}</table>"
    page = (document := pymupdf.open()).new_page()
    page.insert_htmlbox(pymupdf.Rect(60, 60, 540, 780), text)
    return {"markdown": np.array([pymupdf4llm.to_markdown(document, use_ocr=False)])}


PACKAGES: list[Callable[[Path], Results]] = [
    *(rapidocr, piper, faster_whisper, fastembed, magika, chromadb, pymupdf4llm),
    *(
        optimum_features,
        optimum_classes,
        optimum_causal,
        optimum_translation,
        sentence_transformers,
    ),
]


def compare(got: np.ndarray, want: np.ndarray) -> tuple[bool, str]:
    if got.shape != want.shape or not want.size:
        return False, f"shape {got.shape}, against {want.shape}"
    if want.dtype.kind != "f":
        return np.array_equal(got, want), str(got.tolist())[:200]
    found = difference(got, want, TOLERANCE)
    return found.matches, f"error {found.error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=["record", "beside", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only these packages")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["ANONYMIZED_TELEMETRY"] = "False"  # Chroma's
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.step != "record":
        if args.step == "check" and importlib.util.find_spec("onnxruntime"):
            parser.error("uninstall ONNX Runtime first")
        import onnxite.ort

        onnxite.ort.install()
    failures = 0
    for package in [x for x in PACKAGES if x.__name__ in args.names or not args.names]:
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
